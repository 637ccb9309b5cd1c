"""From a user's folders to a task: mess changes nothing, and mistakes are named before training."""

import importlib
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from conftest import CLASSES, KIND, ROOT, brief, make_folders, metrics, own, result, sound, train, write

import data

pytestmark = pytest.mark.usefixtures("work")
HERE = Path()


def load(script, *flags):
    args = importlib.import_module(script).parse_args(list(map(str, flags or own(HERE))))
    return data.load_task(args, KIND[script])


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Run a script as `python` would, expect it to fail before it makes a run, and return what it says."""

    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [f"{script}.py", *brief(script, *flags)])
        with pytest.raises(SystemExit) as stop:  # any other exception would be a traceback
            runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")
        assert stop.value.code
        assert not Path("runs").exists()
        message = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.splitlines()[-1]
        assert "error: " in message and len(message) < 500
        return message

    return run


@pytest.mark.parametrize("script", KIND)
def test_ordinary_mess_changes_nothing(script):
    make_folders(HERE, KIND[script])
    clean = load(script)
    for path in [*HERE.glob("*/*/*.wav"), *HERE.glob("*/*/*.png")]:
        path.rename(path.with_name(f"{path.stem} \u9332\u97f3 (c\u00f3pia){path.suffix.upper()}"))
    for folder in ("source", "source/bell", "target", "target/phone", "test"):
        for name in (".DS_Store", "._0.wav", "._0.png", "Thumbs.db", "notes.txt", "README", "__MACOSX/bell/0.wav"):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(b"\0\5\x16\7 not media")
        write(f"{folder}/.ipynb_checkpoints/0-checkpoint.{'png' if script == 'gada' else 'wav'}")
    messy = load(script)
    assert (messy.name, messy.classes, messy.fingerprints) == (clean.name, CLASSES, clean.fingerprints)


def test_lists_give_the_same_task_as_folders():
    make_folders(HERE, "audio")
    Path("lists").mkdir()
    for name in ("source", "target", "test"):
        rows = [f"../{path},{path.parent.name}\n" for path in Path(name).rglob("*.wav")]
        Path("lists", name).write_text("".join(rows))
    assert load("wgan_asc", *own(Path("lists"))).fingerprints == load("wgan_asc").fingerprints


def test_files_at_any_depth_through_links_and_without_a_suffix():
    make_folders(HERE, "audio")
    write("target/phone/2024/march/late.flac")
    write("elsewhere/take.wav").rename("elsewhere/take")
    Path("target/watch").symlink_to("../elsewhere")
    Path("target/phone/loop").symlink_to("..")
    assert load("wgan_asc").target.devices.tolist() == ["phone"] * 11 + ["tablet"] * 10 + ["watch"]


def test_folders_inside_a_lone_device_are_not_devices():
    make_folders(HERE, "audio")
    Path("one").mkdir()
    Path("target").rename("one/pixel")
    assert set(load("wgan_asc", "--source", "source", "--target", "one").target.devices) == {"pixel"}


def test_scoring_on_source_files_is_pointed_out(capsys):
    make_folders(HERE, "image")
    load("gada")
    assert "also in --source" not in capsys.readouterr().err
    load("gada", "--source", "source", "--target", "target", "--target_test", "source")
    assert "12 file(s) of --target_test are also in --source" in capsys.readouterr().err


@pytest.mark.parametrize("rearranged", [False, True])
def test_a_finished_runs_predictions_follow_moved_files(rearranged):
    make_folders(HERE, "audio")
    table = train("wgan_asc", *own(HERE), "--method", "source") / "predictions.csv"
    if rearranged:
        table.write_bytes(b"".join(reversed(table.read_bytes().splitlines(True))))
    before = table.read_bytes()
    Path("target").rename("moved")
    train("wgan_asc", *own(HERE), "--target", "moved", "--method", "source")
    assert table.read_bytes() == (before if rearranged else before.replace(b"target", b"moved"))


def test_class_folders_in_the_target_are_not_devices():
    make_folders(HERE, "audio")
    task = load("wgan_asc", "--source", "source", "--target", "test")
    assert (set(task.target.devices), set(task.target.labels.tolist())) == ({""}, {-1})


def test_test_devices_come_from_folders_inside_it_and_not_above(work):
    root = make_folders(work / "phone" / "study", "audio")
    write(root / "test" / "bell" / "tablet" / "9.wav")
    assert load("wgan_asc", *own(root)).target_test.devices.tolist() == ["", "", "tablet", "", "", "", ""]


def test_accents_match_however_they_are_composed():
    make_folders(HERE, "image")
    Path("source/bell").rename("source/caf\u00e9")
    Path("test/bell").rename("test/cafe\u0301")
    assert load("gada").target_test.labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8():
    make_folders(HERE, "audio")
    for old, new in ((b"source/bell", b"source/caf\xe9"), (b"target/phone", b"target/t\xe9l")):
        os.rename(old, new)
    run = train("wgan_asc", *own(HERE)[:4], "--method", "source")
    assert result(run)["classes"][0].encode().startswith(b"caf")
    assert b"target/t\xe9l/0.wav," in (run / "predictions.csv").read_bytes()


@pytest.mark.parametrize(("seconds", "frames"), [(0.1, 187), (5, 216), (25, 431)])
def test_the_window_follows_the_sources_usual_length(seconds, frames):
    for label in range(2):
        soundfile.write(write(f"source/{label}/a.wav"), sound(label, 0, seconds), 44100)
    task = load("wgan_asc", "--source", "source", "--target", write("target/a.wav").parent)
    assert task.source.frames == task.target.frames == frames
    assert task.source.lengths.tolist() == [int(seconds * 44100) // 1024 + 1] * 2


def test_the_summary_counts_each_class_and_domain(folders, capsys):
    train("wgan_asc", *own(folders["wgan_asc"]), "--method", "source")
    out = capsys.readouterr().out
    assert all(re.search(rf"^{name} +3 +1 +2$", out, re.M) for name in CLASSES)
    assert "target: 20 unlabelled (device phone: 10, device tablet: 10)" in out


@pytest.mark.parametrize(("script", "suffix"), [("wgan_asc", "wav"), ("gada", "png")])
def test_one_file_for_each_of_many_classes_trains(script, suffix):
    for label in range(12):
        write(f"source/{label}/only.{suffix}", label % 3, label)
    run = train(script, "--source", "source", "--target", write(f"target/a.{suffix}").parent)
    assert result(run)["source_accuracy"] is result(run)["target_accuracy"] is None
    assert len(result(run)["class_shares"]) == len(metrics(run)[-1]["class_shares"]) == 12


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_a_silent_target_trains(recipe):
    make_folders(HERE, "audio")
    for path in Path("target").rglob("*.wav"):
        soundfile.write(path, np.zeros(100), 8000)
    run = train("wgan_asc", *own(HERE), "--recipe", recipe)
    assert max(result(run)["class_shares"]) == 1
    assert data.all_finite(data.load(run / "model.pt"))


def test_training_reads_features_from_the_mapped_cache_without_a_copy(folders):
    task = load("wgan_asc", *own(folders["wgan_asc"]))
    sampler = data.Sampler(task.target, torch.device("cpu"))
    for path in Path("datasets/cache").glob("*.rows"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert not sampler.draw(8)[0].any()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: os.mkdir("source/flute"), ["--source", "flute", "no audio files"]),
        (lambda: write("test/flute/0.wav"), ["--target_test", "not in the source", "flute"]),
        (lambda: write("source/loose.wav"), ["one folder for each class", "loose.wav"]),
        (lambda: [shutil.rmtree(f"source/{name}") for name in CLASSES[1:]], ["one class", "bell"]),
        (lambda: shutil.rmtree("target"), ["--target", "target does not exist"]),
        (lambda: [path.unlink() for path in Path("target").rglob("*.wav")], ["--target", "no audio files"]),
        (lambda: Path("target/gone.wav").symlink_to("nowhere.wav"), ["gone.wav"]),
        (lambda: Path("datasets").touch(), ["datasets"]),
    ],
    ids=["empty class", "unknown class", "loose file", "one class", "missing", "empty", "dead link", "data_dir a file"],
)
def test_a_mistake_in_the_folders_is_named(mistake, words, refusal):
    make_folders(HERE, "audio")
    mistake()
    message = refusal("wgan_asc", *own(HERE))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(("script", "other"), [("gada", "wgan_asc"), ("wgan_asc", "gada")])
def test_files_for_the_other_script_point_to_it(script, other, refusal):
    make_folders(HERE, KIND[other])
    assert f"which are for {other}.py" in refusal(script, *own(HERE))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *(("wgan_asc", flags) for flags in ("--lr 0", "--lr nan", "--clip -1", "--n_critic 0", "--fold 6", "--fold 2")),
        *(("wgan_asc", flags) for flags in ("--smoothing 2", "--released", "--method audasc --recipe plus")),
        *(("gada", flags) for flags in ("--steps 0", "--steps 1.5", "--batch_size 1", "--lambda_u -1", "--radius inf")),
        *(("gada", flags) for flags in ("--seed -1", "--task demo", "--validate", "--device abacus", "--step 5")),
    ],
)
def test_a_bad_flag_is_named(script, flags, folders, refusal):
    assert flags.split()[0] in refusal(script, *own(folders[script]), *flags.split())


def test_a_source_needs_a_target(refusal):
    assert "--target" in refusal("gada", "--source", "source")


def test_dirtt_names_what_is_wrong_with_its_parent(refusal, trained):
    assert "nowhere is not a finished run" in refusal("dirtt", "--init", "nowhere")
    assert "--interval" in refusal("dirtt", "--init", trained("gada"), "--interval", 0)
    train("wgan_asc", *own(make_folders(HERE, "audio")), "--method", "source")
    write("target/phone/new.wav")
    assert re.search("target have changed since run", refusal("dirtt", "--init", "run"))
