"""report.py, on result files with known figures and the scripts' real settings."""

import csv

import pytest

import data
import gada
import report
import wgan_asc


def write(root, script, flags, accuracy, **more):
    args = script.parse_args(flags.split())
    content = {
        "script": f"{script.__name__}.py", "kind": "image" if script is gada else "audio", "task": args.task,
        "variant": args.variant, "settings": data.settings_of(args), "source_accuracy": 0.9,
        "target_accuracy": accuracy, "confidence": 0.8, "class_shares": [0.25, 0.75], "collapsed": False,
        "steps": args.steps, "hardware": "cpu",
    } | more  # fmt: skip
    folder = root / args.task / content["variant"] / f"seed{args.seed}"
    folder.mkdir(parents=True)
    data.save(folder / "result.json", content)
    return content


def tables(root):
    """The Markdown's rows as lists of cells."""
    report.main([str(root), "--out", str(root / "out")])
    lines = (root / "out" / "tables.md").read_text().splitlines()
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines if line.startswith("|")]


def test_only_seeds_are_averaged(tmp_path):
    for flags, accuracy in {"40": 0.7, "40 --seed 1": 0.8, "90": 0.95, "40 --precision fp32": 0.6}.items():
        write(tmp_path, gada, f"--task mnist-mnistm --steps {flags}", accuracy)
    write(tmp_path, gada, "--task mnist-mnistm --steps 40 --method source", 0.5)
    rows = tables(tmp_path)
    assert ["GADA", "40", "not run", "not run", "75.0 ± 7.1 (2)", *["not run"] * 3] in rows
    assert ["GADA", "90", "not run", "not run", "95.0 (1)", *["not run"] * 3] in rows
    assert ["GADA (--precision fp32)", "40", "90.0 (1)", "50.0 (1)", "90.0 (1)", "60.0 (1)"] in rows
    assert ["GADA + DIRT-T (quoted)", "", "90.0", "99.6", "99.2", "96.7", "–", "76.5"] in rows


def test_a_refinement_that_was_not_run_follows_its_first_stage(tmp_path):
    write(tmp_path, gada, "--task mnist-mnistm --steps 40", 0.7)
    names = [row[0] for row in tables(tmp_path)]
    assert names[2:8] == ["Source only", "DANN", "VADA", "VADA + DIRT-T", "GADA", "GADA + DIRT-T"]


def test_folds_are_averaged_through_dirtt(tmp_path):
    for fold, before in ((1, 0.2), (5, 0.4)):
        more = {"target_accuracy_before": before, "source_accuracy_before": 1, "device_accuracy": {"a": 1, "b": 0.5}}
        flags = f"--task esc10 --fold {fold} --pretrain_steps 7 --steps 9"
        parent = write(tmp_path, wgan_asc, flags, 0.6, **more)
        variant = parent["variant"] + "+dirtt"
        settings = {"seed": 0, "steps": 9, "method": variant, "first_stage": parent["settings"]}
        more |= {"script": "dirtt.py", "variant": variant, "settings": settings, "target_accuracy_before": 0.6}
        data.save(tmp_path / "esc10" / parent["variant"] / "result.json", parent | more | {"target_accuracy": 0.7})
    rows = {row[0]: row for row in tables(tmp_path)}
    assert [rows["Wasserstein"][i] for i in (1, 3, 5, 6)] == [
        "7 + 9",
        "30.0 ± 14.1 (2)",
        "60.0 ± 0.0 (2)",
        "50.0 ± 0.0 (2)",
    ]
    assert [rows["Wasserstein + DIRT-T"][i] for i in (1, 3, 5)] == ["7 + 9 + 9", "30.0 ± 14.1 (2)", "70.0 ± 0.0 (2)"]
    assert "simulated" in (tmp_path / "out" / "tables.md").read_text()


def test_ablation_ticks_follow_the_settings(tmp_path):
    write(tmp_path, gada, "--task mnist-mnistm --steps 4 --no-entropy --no-vat", 0.61)
    write(tmp_path, gada, "--task mnist-mnistm --steps 4 --lambda_u 0", 0.62)
    rows = [row[:5] + row[-3:] for row in tables(tmp_path) if row[0] == "✓"]
    assert ["✓", "✓", "", "", "✓", "78.7", "not run", "61.0 (1)"] in rows
    assert ["✓", "✓", "✓", "✓", "", "70.6", "not run", "62.0 (1)"] in rows


def test_a_cell_gives_the_reason_why_it_is_empty(tmp_path):
    write(tmp_path, gada, "--task mnist-mnistm", 0.5)
    for place, reason in {
        "mnist-svhn/gada/seed0": "no data: no SVHN",
        "mnist-mnistm/gada/seed1": "failed: nan",
    }.items():
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "not_run.txt").write_text(f"image\n{reason}\n")
    assert ["GADA", "200,000", "no data [1]", "not run", "50.0 (1), 1 failed [2]", *["not run"] * 3] in tables(tmp_path)
    assert "[1] no SVHN [2] nan" in (tmp_path / "out" / "tables.md").read_text()


def test_own_data_is_label_free_and_stays_text(tmp_path):
    write(tmp_path, wgan_asc, "--source a --target b", None, agreement=0.4, device_accuracy={"x|<b>&%": 0.5})
    header, _, row = tables(tmp_path)
    assert "Target" not in header and r"Device x\|\<b\>\&%" in header
    assert row[-4:] == ["80.0 (1)", "40.0 (1)", "75.0 (1)", "0 of 1"]
    assert r"x\textbar{}\textless{}b\textgreater{}\&\%" in (tmp_path / "out" / "tables.tex").read_text()
    lines = csv.DictReader((tmp_path / "out" / "tables.csv").read_text().splitlines())
    assert {line["column"]: line["mean"] for line in lines}["Agreement"] == "40.0"


def test_no_runs_is_an_error(tmp_path):
    with pytest.raises(data.InputError, match="no finished run"):
        report.main([str(tmp_path)])
