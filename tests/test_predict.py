"""predict.py, and model.pt in one's own code."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from conftest import CLASSES, RECIPES, ROOT, command, make_folders, own, result, sound, train, write

import data
import models
import predict

pytestmark = pytest.mark.usefixtures("work")


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def predictions(*words):
    predict.main([*map(str, words), "--device", "cpu", "--out", "out.csv"])
    return rows("out.csv")


def probabilities(table):
    return np.array([[float(row[name]) for name in CLASSES] for row in table])


def assert_alike(table, other):
    assert [(row["path"], row["label"]) for row in table] == [(row["path"], row["label"]) for row in other]
    np.testing.assert_allclose(probabilities(table), probabilities(other), atol=1e-5)


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_the_answers_are_those_of_training(script, recipe, trained, folders):
    run = trained(script, recipe)
    assert_alike(predictions(run, folders[script] / "target"), rows(run / "predictions.csv"))
    tested = predictions(run / "model.pt", folders[script] / "test")
    assert np.mean([Path(row["path"]).parent.name == row["label"] for row in tested]) == result(run)["target_accuracy"]


def test_the_answers_are_those_of_dirtt(trained, folders):
    run = train("dirtt", "--init", trained("wgan_asc", "plus"))
    assert_alike(predictions(run, folders["wgan_asc"] / "target"), rows(run / "predictions.csv"))


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_a_file_gets_the_same_answer_alone_in_a_list_and_in_ones_own_code(script, recipe, trained):
    run = trained(script, recipe)
    expected = rows(run / "predictions.csv")[13:14]
    Path("list.txt").write_text(expected[0]["path"])
    assert_alike(predictions(run, expected[0]["path"], "list.txt"), expected * 2)

    saved = torch.load(run / "model.pt", weights_only=True)
    kind, frames = saved["preprocessing"]["kind"], saved["preprocessing"]["frames"]
    output = models.infer(models.restore(saved), data.join([data.read_file(expected[0]["path"], kind)], frames))
    np.testing.assert_allclose(output["probabilities"], probabilities(expected), atol=1e-5)


def test_the_command_writes_only_the_csv_to_standard_output(trained, folders):
    Path("broken.png").write_text("no image")
    done = command(ROOT / "predict.py", trained("gada"), "broken.png", folders["gada"] / "target")
    table = list(csv.DictReader(io.StringIO(done.stdout)))
    assert (list(table[0]), len(table)) == (["path", "label", "confidence", *CLASSES], 20)
    assert all(row["confidence"] == row[row["label"]] == max(row[name] for name in CLASSES) for row in table)
    np.testing.assert_allclose(probabilities(table).sum(1), 1, atol=1e-5)
    assert done.returncode == 1 and "broken.png" in done.stderr and "Traceback" not in done.stderr


def test_a_long_recording_is_the_mean_of_all_its_windows(trained):
    samples = np.concatenate([sound(label, 0, 5)[: 187 * 1024] for label in range(3)])[:-1]
    soundfile.write("long.wav", samples, 44100)
    net = models.restore(data.load(trained("wgan_asc") / "model.pt"))
    each = net(net.prepare(torch.from_numpy(data.read_file("long.wav", "audio")).view(3, 187, 64))).softmax(1).detach()
    assert (each[0] - each.mean(0)).abs().max() > 1e-4
    np.testing.assert_allclose(probabilities(predictions(trained("wgan_asc"), "long.wav"))[0], each.mean(0), atol=1e-5)


@pytest.mark.parametrize(("room", "expected"), [(1 << 25, [128, 128, 14]), (90 * 3072, [90] * 3)])
def test_many_files_are_streamed_in_order(room, expected, trained, monkeypatch):
    run = trained("gada", "plus")
    monkeypatch.setattr(predict, "BATCH_BYTES", room)
    files, sizes, infer = [write(f"new/{n:03}.png", n % 3) for n in range(270)], [], models.infer
    monkeypatch.setattr(models, "infer", lambda net, examples: sizes.append(len(examples)) or infer(net, examples))
    table = predictions(run, "new")
    assert [row["path"] for row in table] == list(map(str, files))
    assert sizes == expected
    np.testing.assert_allclose(probabilities(table), np.tile(probabilities(table[:3]), (90, 1)), atol=1e-5)


@pytest.mark.parametrize(
    "flags", [["--method", "bands"], ["--method", "bands", "--shift_bands"]], ids=["scale", "shift"]
)
def test_band_matching_knows_its_devices_and_measures_a_new_one(flags, capsys):
    make_folders(Path(), "audio")
    run = train("wgan_asc", *own(Path()), *flags, "--net", "fast", "--pretrain_steps", 60, "--pretrain_lr", 3e-3)
    for device in ("phone", "watch"):
        for n in range(21):
            write(f"{device}/{n:02}.wav", n % 3, 500 + n, device)

    def accuracy(*words):
        return np.mean([row["label"] == CLASSES[int(Path(row["path"]).stem) % 3] for row in predictions(run, *words)])

    assert_alike(predictions(run, "phone"), predictions(run, "phone", "--no-new_devices"))
    assert accuracy("phone") > 0.9 and "new device" not in capsys.readouterr().err
    assert accuracy("watch", "--no-new_devices") < 0.7 and "new device" not in capsys.readouterr().err
    assert accuracy("watch") > 0.9 and "watch: a new device" in capsys.readouterr().err
    Path("watch/notes.txt").write_text("recorded on Tuesday")
    assert_alike(predictions(run, *sorted(Path("watch").iterdir())), predictions(run, "watch"))
    assert_alike(predictions(run, "watch", "phone")[21:], predictions(run, "phone"))


def test_names_survive_the_csv_and_never_become_formulas():
    classes, files = ["=1+1", "-5", "@home"], ["+a.wav", "-b.wav", "\t=c.wav", 'd, "\u96e8"\n.wav']
    text = data.predictions_csv(classes, files, torch.eye(3)[[0, 1, 2, 0]], header=True).decode()
    header, *table = csv.reader(io.StringIO(text))
    assert header[3:] == ["'=1+1", "-5", "'@home"] == [row[1] for row in table[:3]]
    assert [row[0] for row in table] == ["'+a.wav", "'-b.wav", "'\t=c.wav", files[3]]


def test_out_replaces_only_earlier_predictions(trained):
    words = [str(trained("gada")), str(write("a.png")), "--out"]
    Path("labels.csv").write_text("a.png,bell\n")
    os.mkfifo("pipe")
    for out in ("labels.csv", "pipe", "."):
        with pytest.raises(data.InputError, match="--out"):
            predict.main([*words, out])
    assert Path("labels.csv").read_text() == "a.png,bell\n" and Path("pipe").is_fifo()
    for _ in range(2):
        predict.main([*words, "new/folder/out.csv"])
    assert len(rows("new/folder/out.csv")) == 1


def test_a_model_needs_nothing_else_from_its_run(trained):
    shutil.copy(trained("gada") / "model.pt", "copy.pt")
    assert_alike(predictions("copy.pt", write("a.png")), predictions(trained("gada"), "a.png"))


def test_mistakes_are_named(trained):
    write("clips/a.wav")
    for words, message in [
        (["nowhere", "clips"], "nowhere is not a finished run"),
        ([trained("gada"), "gone.png"], "gone.png does not exist"),
        ([trained("gada"), "clips"], "clips has no image files"),
        (["clips/a.wav", "clips"], "a.wav is damaged"),
    ]:
        with pytest.raises(data.InputError, match=message):
            predictions(*words)
        assert not Path("out.csv").exists()
