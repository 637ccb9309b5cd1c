"""Real processes, ended by real signals, then resumed and compared bit for bit with an unbroken run."""

import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest
from conftest import ROOT, assert_same_run, brief, checkpoint, metrics, own, same, weights

import data

pytestmark = pytest.mark.usefixtures("work")

# Children of a fork server are processes of their own that need not import torch again.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["torch", "torch._dynamo", "scipy.fft", "scipy.sparse", "pytest"])


def child(script, argv, where, step, number):
    """Run the script, with a signal during that step, or just before a file ending in `where` is put in place."""
    watch, replace = data.Run.watch, Path.replace

    def watch_and_signal(run, losses):
        if (run.phase, run.progress["phases"][run.phase]["done"]) == (where, step):
            os.kill(os.getpid(), number)
        watch(run, losses)

    def signal_and_replace(partial, path):
        if where and path.name.endswith(where):
            os.kill(os.getpid(), number)
        return replace(partial, path)

    data.Run.watch, Path.replace, sys.argv = watch_and_signal, signal_and_replace, [f"{script}.py", *argv]
    runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")


def launch(script, flags, out, where=None, step=None, number=None):
    argv = brief(script, *flags, "--out", out, "--data_dir", f"{out}-data")
    process = processes.Process(target=child, args=(script, argv, where, step, number), daemon=True)
    process.start()
    process.join()
    return process.exitcode


def each_signal(phase):
    return [(phase, 1, SIGTERM), (phase, 3, SIGKILL), (phase, 4, SIGINT)]


WRITING = [("checkpoint.pt", None, SIGKILL)]
ENDING = [("adapt", 5, SIGTERM), ("model.pt", None, SIGKILL), ("result.json", None, SIGKILL)]
AUDIO = [
    (".rows", None, SIGKILL),
    *each_signal("source"),
    *WRITING,
    ("critic warm-up", 20, SIGINT),
    ("critic warm-up", 25, SIGKILL),
    *each_signal("adapt"),
    *ENDING,
]


@pytest.mark.parametrize(
    ("script", "flags", "stops"),
    [
        ("wgan_asc", "--pretrain_steps 5 --batch_size 2", AUDIO),
        ("wgan_asc", "--pretrain_steps 5 --recipe plus", AUDIO),
        ("wgan_asc", "--method audasc --net fast", each_signal("adapt")),
        ("gada", "--pretrain_steps 4", [*each_signal("generator"), *each_signal("adapt"), *ENDING[::2]]),
        ("gada", "--recipe plus", [*each_signal("adapt"), *WRITING, *ENDING]),
        ("dirtt", "--interval 2", [*each_signal("adapt"), *ENDING[::2]]),
    ],
    ids=["wgan", "wgan plus", "audasc", "gada", "gada plus", "dirtt"],
)
def test_a_run_stopped_in_every_phase_ends_as_an_unbroken_one(script, flags, stops, folders, trained):
    inputs = ["--init", trained("gada")] if script == "dirtt" else own(folders[script])
    flags = [*inputs, *flags.split(), "--steps", 5, "--eval_every", 3]
    for where, step, number in stops:
        every_step = number == SIGKILL and step == 3
        status = launch(script, [*flags, "--save_every", 0 if every_step else 1000], "run", where, step, number)
        assert status == (-number if number == SIGKILL else 128 + number), (where, step)
        assert not Path("run/result.json").exists()
        if step and (number != SIGKILL or every_step):  # the two gentle signals save first
            assert checkpoint("run")["phases"][where]["done"] == step - every_step
    assert launch(script, flags, "run") == launch(script, flags, "unbroken") == 0
    assert_same_run("run", "unbroken")
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize(("script", "number"), [("wgan_asc", SIGKILL), ("gada", SIGINT), ("dirtt", SIGTERM)])
def test_the_command_holds_its_folder_and_survives_a_signal_from_outside(script, number, folders, trained):
    inputs = ["--init", trained("wgan_asc", "plus")] if script == "dirtt" else own(folders[script])
    flags = brief(script, *inputs, *["--net", "fast"] * (script == "wgan_asc"))
    main = importlib.import_module(script).main
    endless = [*flags, "--out", "run", "--steps", "100000", "--eval_every", "1", "--save_every", "0"]
    with open("log", "w") as log:
        process = subprocess.Popen([sys.executable, ROOT / f"{script}.py", *endless], stdout=log, stderr=log)
    try:
        while not (Path("run/metrics.jsonl").exists() and sum(row["phase"] == "adapt" for row in metrics("run")) >= 2):
            assert process.poll() is None, Path("log").read_text()
            time.sleep(0.02)
        process.send_signal(SIGSTOP)
        with pytest.raises(data.InputError, match="another process is using run"):
            main(endless)
        process.send_signal(number)
        process.send_signal(SIGCONT)
        assert process.wait() == (-number if number == SIGKILL else 128 + number)
    finally:
        process.kill()
    assert "Traceback" not in Path("log").read_text()
    assert ("The same command resumes" in Path("log").read_text()) == (number != SIGKILL)

    steps = str(checkpoint("run")["phases"]["adapt"]["done"] + 1)
    for out in ("run", "unbroken"):
        main([*flags, "--steps", steps, "--out", out, "--data_dir", f"{out}-data"])
    assert same(weights("run"), weights("unbroken"))
