"""The run folder: its files, repeating and extending a command, and what it refuses."""

import errno
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import (
    KIND,
    RECIPES,
    Payload,
    checkpoint,
    crash_at,
    make_folders,
    metrics,
    own,
    result,
    same,
    snapshot,
    train,
    weights,
    write,
)

import data
import models
import predict

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture
def quick(folders):
    """The flags of the cheapest run that adapts."""
    return ["wgan_asc", *own(folders["wgan_asc"]), "--net", "fast"]


@pytest.fixture
def stepped(monkeypatch):
    """The phase and number of each step that is taken."""
    seen, watch = [], data.Run.watch

    def note(run, losses):
        seen.append((run.phase, run.progress["phases"][run.phase]["done"]))
        watch(run, losses)

    monkeypatch.setattr(data.Run, "watch", note)
    return seen


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_a_finished_run_describes_itself(script, recipe, trained):
    run = trained(script, recipe)
    assert snapshot(run).keys() == {"config.json", *data.RUN_FILES}
    for name in ("checkpoint.pt", "model.pt"):
        assert torch.load(run / name, weights_only=True)["format"] == data.FORMAT
    config, summary = json.loads((run / "config.json").read_text()), result(run)
    assert (config["settings"]["recipe"], config["settings"]["batch_size"]) == (recipe, 4)
    assert config["versions"]["numpy"] == data.np.__version__
    assert summary["steps"] == 2 and summary["train_seconds"] > 0 and summary["steps_per_second"] > 0
    assert summary["target_accuracy"] == metrics(run)[-1]["target_accuracy"]
    assert metrics(run) == checkpoint(run)["history"]
    assert (run / "result.json").stat().st_mtime_ns == max(path.stat().st_mtime_ns for path in run.iterdir())


def test_scores_by_hand():
    split = data.Split.of(torch.zeros(4)).tagged([0, 1, 1, 1], ["b", "b", "c", "c"])
    output = {"probabilities": torch.tensor([[0.75, 0.25], [0.75, 0.25], [0, 1], [0, 1]])}
    assert data.scores({"target_test": split}, {"target_test": output, "target": output}) == {
        "target_accuracy": 0.75,
        "device_accuracy": {"b": 0.5, "c": 1},
        "confidence": 0.875,
        "class_shares": [0.5, 0.5],
    }


@pytest.mark.parametrize("script", KIND)
def test_evaluating_and_saving_leave_training_alone(script, folders, trained):
    run = train(script, *own(folders[script]), "--eval_every", 1, "--save_every", 0)
    assert [row["step"] for row in metrics(run) if row["phase"] == "adapt"] == [1, 2]
    assert same(weights(run), weights(trained(script)))


def test_a_finished_run_is_not_redone(quick, stepped, capsys):
    before = snapshot(train(*quick))
    stepped.clear()
    capsys.readouterr()
    assert snapshot(train(*quick, "--eval_every", 1)) == before and not stepped
    out = capsys.readouterr().out
    assert "finished already" in out and "target accuracy" in out


def test_a_run_is_found_again_after_its_data_has_moved(stepped):
    train("wgan_asc", *own(make_folders(Path("here"), "audio")), "--net", "fast", out=None)
    stepped.clear()
    train("wgan_asc", *own(Path("here").rename("there")), "--net", "fast", out=None)
    (run,) = Path("runs").glob("source-target-*/wgan-*/seed0")
    assert not stepped
    assert result(train("dirtt", "--init", run))["target_accuracy_before"] == result(run)["target_accuracy"]


@pytest.mark.parametrize("script", [*KIND, "dirtt"])
def test_more_steps_extend_a_run(script, folders, trained, stepped):
    flags = ["--init", trained("gada"), "--interval", 2] if script == "dirtt" else own(folders[script])
    expected = weights(train(script, *flags, "--steps", 3, "--data_dir", "apart", out="unbroken"))
    train(script, *flags, out=None)
    (shorter,) = Path("runs").glob("*/*/seed0")
    before = snapshot(shorter)

    stepped.clear()
    train(script, *flags, "--steps", 3, out=None)  # in a new folder
    (longer,) = set(Path("runs").glob("*/*/seed0")) - {shorter}
    assert snapshot(shorter) == before
    train(script, *flags, "--steps", 3, out=shorter)  # in place
    assert stepped == [("adapt", 3)] * 2
    assert same(weights(longer), expected) and same(weights(shorter), expected)
    assert result(shorter)["steps"] == 3


def test_only_a_run_with_the_same_settings_is_continued(quick, stepped):
    train(*quick, out=None)
    train(*quick, "--steps", 3, "--clip", 0.02, out=None)
    assert [step for phase, step in stepped if phase == "adapt"] == [1, 2, 1, 2, 3]


@pytest.mark.parametrize(("script", "recipe"), [("wgan_asc", "plus"), ("gada", "plus")])
def test_a_run_with_a_schedule_is_not_extended(script, recipe, folders, trained):
    shutil.copytree(trained(script, recipe), "run")
    with pytest.raises(data.InputError, match="--steps was 2.*schedule"):
        train(script, *own(folders[script]), "--recipe", recipe, "--steps", 3)


def test_other_settings_are_refused_by_name_and_overwrite_nothing(folders):
    flags = [*own(make_folders(Path(), "audio")), "--net", "fast"]
    before = snapshot(train("wgan_asc", *flags))

    def refused(message, *command):
        with pytest.raises(data.InputError, match=message):
            train(*command)
        assert snapshot("run") == before

    refused(r"(?s)--lr was 5e-05 and is now 0.001.*--n_critic was 5", "wgan_asc", *flags, "--lr", 1e-3, "--n_critic", 2)
    refused("--seed was 0", "wgan_asc", *flags, "--seed", 1, "--steps", 5)
    refused("--steps was 2", "wgan_asc", *flags, "--steps", 1)
    refused("made by wgan_asc.py", "gada", *own(folders["gada"]))
    refused("made by wgan_asc.py", "dirtt", "--init", "run")
    write("target/phone/3.wav", seed=999)
    refused("the files of --target have changed", "wgan_asc", *flags)


def test_an_image_run_of_release_0_1_opens_as_one_without_even_odds(folders, stepped):
    flags = [*own(folders["gada"]), "--no-even_odds"]
    refined = train("dirtt", "--init", train("gada", *flags), out="refined")
    for folder in (Path("run"), refined):
        for name in ("config.json", "result.json", "checkpoint.pt"):
            content = data.load(folder / name)
            settings = content.get("config", content)["settings"]
            whole = json.dumps(settings, sort_keys=True)
            del settings.get("first_stage", settings)["even_odds"]
            data.save(folder / name, content)
            opened = data.load(folder / name)
            assert json.dumps(opened.get("config", opened)["settings"], sort_keys=True) == whole
    with pytest.raises(data.InputError, match="--even_odds was False and is now True"):
        train("gada", *own(folders["gada"]))
    stepped.clear()
    train("dirtt", "--init", "run", "--steps", 3, out="refined")
    train("gada", *flags, "--steps", 3)
    assert stepped == [("adapt", 3), ("adapt", 3)]


def test_dirtt_notices_that_its_parent_has_changed(quick):
    train("dirtt", "--init", train(*quick, out="parent"))
    train(*quick, "--steps", 3, out="parent")
    with pytest.raises(data.InputError, match="--init have changed"):
        train("dirtt", "--init", "parent")


@pytest.mark.parametrize("name", ["model.pt", "config.json", "checkpoint.pt", "predictions.csv"])
def test_someone_elses_files_are_not_overwritten(name, quick):
    Path("run").mkdir()
    Path("run", name).write_text('{"mine": 1}')
    before = snapshot("run")
    with pytest.raises(data.InputError, match=name):
        train(*quick)
    assert snapshot("run") == before


def test_a_full_disk_leaves_the_last_good_checkpoint(quick, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flags, fsync = [*quick, "--steps", 4, "--save_every", 0], os.fsync
    with crash_at("adapt", 3):
        train(*flags)
    before = snapshot("run")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: (full if os.fstat(file).st_size > 100_000 else fsync)(file))
        with pytest.raises(data.InputError, match="could not write .*checkpoint.pt: No space left"):
            train(*flags)
    assert snapshot("run") == before
    assert same(weights(train(*flags)), weights(train(*flags, out="unbroken")))


@pytest.mark.parametrize("what", ["loss", "weights"])
def test_a_non_finite_step_leaves_the_last_good_checkpoint(what, quick, monkeypatch):
    watch = data.Run.watch

    def spoil(run, losses):
        if run.progress["phases"].get("adapt", {}).get("done") == 3:
            (losses["critic"] if what == "loss" else next(run.tracked["critic"].parameters())).detach().fill_(math.nan)
        watch(run, losses)

    monkeypatch.setattr(data.Run, "watch", spoil)
    with pytest.raises(data.InputError, match=f"the {what} .* at step 3 of 'adapt'"):
        train(*quick, "--steps", 5, "--save_every", 0)
    assert checkpoint("run")["phases"]["adapt"]["done"] == 2
    assert data.all_finite(checkpoint("run")["states"])
    assert not Path("run/result.json").exists()


def test_a_checkpoint_keeps_no_optimizer_options_of_its_device(quick):
    train(*quick)
    saved = checkpoint("run")
    for name in ("adam", "optimizer", "critic_optimizer"):  # as a GPU writes them
        saved["states"][name]["param_groups"][0] |= {"capturable": True, "lr": torch.tensor(5e-5)}
    torch.save(saved, "run/checkpoint.pt")
    assert same(weights(train(*quick, "--steps", 3)), weights(train(*quick, "--steps", 3, out="unbroken")))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: torch.save(data.load(path) | {"format": 99}, path), "has format 99"),
        (lambda path: torch.save(data.load(path) | {"extra": Payload("ran")}, path), "more than tensors"),
        (lambda path: os.truncate(path, 5000), "is damaged"),
    ],
    ids=["newer format", "code", "truncated"],
)
def test_a_file_that_cannot_be_trusted_is_refused(spoil, message, quick):
    train(*quick)
    (cached,) = Path("datasets/cache").glob("source-*.pt")
    for path, use in [
        (Path("run/model.pt"), lambda: predict.main(["run", "clip.wav"])),
        (Path("run/checkpoint.pt"), lambda: train(*quick, "--steps", 3)),
        (cached, lambda: train(*quick, out="another")),
    ]:
        spoil(path)
        with pytest.raises(data.InputError, match=f"{path.name} .*{message}"):
            use()
    with pytest.raises(data.InputError, match=f"model.pt .*{message}"):
        train("dirtt", "--init", "run", out="refined")
    assert not Path("ran").exists()


def test_inference_leaves_the_mode_and_the_random_numbers_alone():
    net, split = models.ImageNet(3), data.Split.of(torch.randint(256, (5, 32, 32, 3), dtype=torch.uint8))
    state = torch.get_rng_state()
    assert torch.equal(models.infer(net, split)["probabilities"], models.infer(net, split)["probabilities"])
    assert net.training and torch.equal(torch.get_rng_state(), state)
