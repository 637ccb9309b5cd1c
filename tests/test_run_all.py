"""run_all.sh, with a stand-in for Python that trains and downloads nothing."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

import gada
import wgan_asc

SCRIPT = Path(__file__).parents[1] / "run_all.sh"
STUB = r"""#!/usr/bin/env bash
[ "$1" = -c ] && { echo 2; exit; }
echo "${1##*/} gpu=$CUDA_VISIBLE_DEVICES ${*:2}" >>calls
case $1 in *report.py | *plot.py) exit ;; esac
[[ -n $BREAK && "$*" == *"$BREAK"* ]] && { echo "error: $WHY" >&2; exit 1; }
touch "${!#}/result.json"
"""


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / 'it\'s a "$place"'
    folder.mkdir()
    (folder / "python").write_text(STUB)
    (folder / "python").chmod(0o755)
    return folder


def run(home, *flags, **variables):
    environment = os.environ | {"PYTHON": "./python"} | variables
    return subprocess.run(["bash", SCRIPT, *flags], cwd=home, env=environment, capture_output=True, text=True)


def trained(home):
    calls = (home / "calls").read_text().splitlines()
    (home / "calls").unlink()
    return [call for call in calls if not call.startswith(("report", "plot"))]


@pytest.mark.parametrize("budget", ["smoke", "short", "paper"])
def test_listed_commands_parse_and_use_the_scripts_own_folders(home, budget):
    lines = run(home, "--budget", budget, "--list").stdout.splitlines()
    assert len(set(lines)) == len(lines) > 10
    assert not any("cifar-stl" in line and "dirtt.py" in line for line in lines)
    for line in lines:
        _, script, *flags = shlex.split(line.split(" && ")[0])
        args = {"gada": gada, "wgan_asc": wgan_asc}[Path(script).stem].parse_args(flags)
        out = args.out.replace("-image/seed", "/seed").replace("-audio/seed", "/seed")
        assert out == str(home / "runs" / args.task / args.variant / f"seed{args.seed}")
    assert not (home / "runs").exists()


def test_jobs_share_the_gpus_and_finished_runs_are_skipped(home):
    assert run(home, "--budget", "smoke", "--jobs", "2", CUDA_VISIBLE_DEVICES="4,7").returncode == 0
    calls = trained(home)
    assert len(calls) == len(list(home.rglob("result.json")))
    assert {call.split()[1] for call in calls} == {"gpu=4", "gpu=7"}
    assert all("wgan_asc" in call and "--method source" in call for call in calls[:2])
    assert run(home, "--budget", "smoke").returncode == 0
    assert trained(home) == []


@pytest.mark.parametrize(("why", "word", "status"), [("x is missing from y", "no data", 0), ("nan", "failed", 1)])
def test_a_broken_job_is_marked_and_the_rest_goes_on(home, why, word, status):
    flags = "--budget", "smoke", "--only", "/(vada|gada)-steps2/"
    assert run(home, *flags, BREAK="--method vada", WHY=why).returncode == status
    assert [path.read_text() for path in home.rglob("not_run.txt")] == [f"image\n{word}: {why}\n"] * 2
    assert len(list(home.rglob("result.json"))) == 2
    assert run(home, *flags).returncode == 0
    assert not list(home.rglob("not_run.txt"))


@pytest.mark.parametrize("flags", ["--budget big", "--jobs 0", "--source x", "--out", "--budget smoke --results"])
def test_bad_flags(home, flags):
    finished = run(home, *flags.split())
    assert finished.returncode == 1 and finished.stderr.startswith("error: ")
