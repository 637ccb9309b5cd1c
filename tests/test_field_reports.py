"""Faults reported in public against other domain-adaptation code, one test or two for each."""

import copy
import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from conftest import (
    KIND,
    RECIPES,
    ROOT,
    assert_same_run,
    crash_at,
    make_folders,
    metrics,
    own,
    picture,
    result,
    same,
    sound,
    train,
    weights,
    write,
)
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchvision import datasets

import data
import gada
import models
import wgan_asc

pytestmark = pytest.mark.usefixtures("work")
HERE = Path()


def load_images():
    return data.load_task(gada.parse_args(list(map(str, own(HERE)))), "image")


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_shuffling_or_deleting_target_labels_leaves_the_weights_identical(script, recipe, trained):
    make_folders(HERE, KIND[script])
    for old, new in (("bell", "spare"), ("drum", "bell"), ("horn", "drum"), ("spare", "horn")):
        Path("test", old).rename(Path("test", new))
    flags = ["--recipe", recipe, "--source", "source", "--target", "target"]
    shuffled = train(script, *flags, "--target_test", "test", "--eval_every", 1, "--data_dir", "one", out="shuffled")
    deleted = train(script, *flags, "--data_dir", "two", out="deleted")
    assert same(weights(shuffled), weights(trained(script, recipe)))
    assert same(weights(deleted), weights(trained(script, recipe)))
    if recipe == "plus":
        assert same(*(weights(train("dirtt", "--init", run, out=f"{run}+")) for run in (shuffled, deleted)))


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_changing_the_target_leaves_a_source_only_model_identical(script, recipe, folders):
    flags, root = ["--method", "source", "--recipe", recipe, "--source", folders[script] / "source"], folders[script]
    one, other = (train(script, *flags, "--target", root / name, "--data_dir", f"{name}-data", out=name)
                  for name in ("target", "test"))  # fmt: skip
    assert same(weights(one), weights(other))


def test_8_bit_16_bit_and_float_images_load_alike():
    grey = picture(1, 0, 48)[..., 0]
    copies = {"8.png": grey, "16.png": grey * np.uint16(257), "16.tif": (grey * np.uint16(257)).astype(">u2")}
    copies |= {"16.pgm": copies["16.png"], "unit.tif": grey / np.float32(255), "255.tif": np.float32(grey)}
    for name, pixels in copies.items():
        Image.fromarray(pixels).save(name)
        np.testing.assert_array_equal(data.read_file(name, "image"), data.read_file("8.png", "image"), name)


def test_8_bit_16_bit_and_float_recordings_load_alike():
    samples = np.round(sound(1, 0) * 128) / 128
    for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"):
        soundfile.write("clip.wav", samples, 44100, subtype)
        np.testing.assert_array_equal(data.read_file("clip.wav", "audio"), data.log_mel([samples]), subtype)


def network_and_batch(kind):
    net = models.ImageNet(5) if kind == "image" else models.AudioNet(5, 187)
    return net, torch.rand(8, 3, 32, 32) * 2 - 1 if kind == "image" else torch.randn(8, 1, 64, 187)


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_vat_leaves_buffers_and_parameter_gradients_untouched(kind):
    net, x = network_and_batch(kind)
    logits, before = net(x), copy.deepcopy(net.state_dict())
    models.vat(net, x, logits, 3.5)
    assert same(net.state_dict(), before)
    assert all(weight.grad is None for weight in net.parameters())
    net(x)
    assert not same(net.state_dict(), before)  # ordinary passes count again


@pytest.mark.parametrize("kind", ["image", "audio"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vat_perturbation_is_finite_has_its_norm_and_beats_a_random_one(kind, dtype):
    net, x = network_and_batch(kind)
    for layer in net.modules():
        layer.training = not isinstance(layer, models.Noise | torch.nn.Dropout)
    x = x.to(dtype)
    r = models.vat_perturbation(net, x, net(x), 3.5)
    torch.testing.assert_close(r.flatten(1).norm(dim=1), torch.full((8,), 3.5), rtol=1e-4, atol=0)
    random = 3.5 * models.unit(torch.randn_like(r))
    found, chance = (models.kl(net(x), net((x + v).to(dtype))) for v in (r, random))
    assert found > 3 * chance > 0


def test_vat_perturbation_has_its_norm_where_the_network_is_saturated():
    net, x = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2)), torch.zeros(3, 1, 2, 2)
    net[1].bias.data = torch.tensor([1e4, -1e4])
    assert models.vat_perturbation(net, x, net(x), 2).flatten(1).norm(dim=1).tolist() == pytest.approx([2] * 3)


@pytest.mark.parametrize(("start", "decays"), [(0, [1 / 10, 2 / 11, 3 / 12]), (10_000, [0.998] * 3)])
def test_the_moving_average_matches_its_closed_form(start, decays):
    net = models.ImageNet(3)
    average, expected = models.Average(net), [weight.detach().clone() for weight in net.parameters()]
    average.updates += start
    for decay in decays:
        for weight in net.parameters():
            weight.detach().add_(1)
        average.update(net)
        expected = [decay * mean + (1 - decay) * now for mean, now in zip(expected, net.parameters(), strict=True)]
    torch.testing.assert_close(list(average.net.parameters()), expected)


def test_the_moving_average_has_batch_norm_statistics_of_its_own_from_the_target(trained, folders):
    net = models.restore(data.load(trained("gada") / "model.pt"))
    images = [data.read_file(path, "image") for path in (folders["gada"] / "target").rglob("*.png")]
    x = net.prepare(torch.from_numpy(np.concatenate(images)))
    for layer in models.batch_norms(net):
        layer.register_forward_pre_hook(
            lambda layer, inputs: setattr(layer, "seen", inputs[0].transpose(0, 1).flatten(1))
        )
    net(x)
    for layer in models.batch_norms(net):
        assert ((layer.seen.mean(1) - layer.running_mean) / layer.running_var.sqrt()).abs().max() < 0.1
        assert (layer.seen.var(1) / layer.running_var - 1).abs().max() < 0.15


def test_the_critic_is_clipped_after_each_of_exactly_n_critic_updates(folders, monkeypatch):
    critics, updates, peaks, critic = [], [], [], models.critic

    def watched(shape):
        critics.append(critic(shape))
        critics[0].register_forward_pre_hook(
            lambda net, _: peaks.append(max(weight.abs().max().item() for weight in net.parameters()))
        )
        return critics[0]

    def note(optimizer, *_):
        if critics:
            updates.append("c" if optimizer.param_groups[0]["params"][0] is next(critics[0].parameters()) else "M")

    monkeypatch.setattr(models, "critic", watched)
    with register_optimizer_step_pre_hook(note):
        train("wgan_asc", *own(folders["wgan_asc"]), "--n_critic", 4, "--clip", 0.002, "--lr", 1e-3)
    assert "".join(updates) == "ccc" + "ccccM" * 2  # the warm-up, then two steps
    assert peaks[1:] == pytest.approx([0.002] * 12)  # a pass follows every update


def test_classes_are_matched_by_name():
    make_folders(HERE, "image")
    shutil.rmtree("test/bell")
    task = load_images()
    assert [task.classes[k] for k in task.target_test.labels] == ["drum", "drum", "horn", "horn"]


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_one_seed_repeats_exactly_and_another_differs(script, recipe, folders, trained):
    flags = [*own(folders[script]), "--recipe", recipe]
    torch.manual_seed(123)
    assert_same_run(train(script, *flags), trained(script, recipe))
    assert not same(weights(train(script, *flags, "--seed", 1, out="other")), weights("run"))


def test_tables_give_mean_deviation_count_and_the_unadapted_figure(trained, capsys):
    import report

    for seed, accuracy in enumerate([0.6, 0.7, 0.8]):
        run = Path(shutil.copytree(trained("wgan_asc"), f"runs/seed{seed}", ignore=shutil.ignore_patterns("*.pt")))
        summary = result(run) | {"target_accuracy": accuracy, "target_accuracy_before": 0.123}
        summary["settings"]["seed"] = seed
        (run / "result.json").write_text(json.dumps(summary))
    report.main(["runs", "--out", "tables"])
    text = "".join(path.read_text() for path in Path("tables").glob("*.md"))
    (row,) = [line for line in text.splitlines() if "70.0 ± 10.0" in line]
    assert "12.3" in row and re.search(r"\b3\b", row.replace("12.3", "").replace("33.3", ""))


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_a_target_smaller_than_a_batch_runs(script, recipe, folders):
    write("target/only.png" if script == "gada" else "target/only.wav")
    run = train(script, "--source", folders[script] / "source", "--target", "target", "--recipe", recipe)
    assert len((run / "predictions.csv").read_text().splitlines()) == 2
    assert data.all_finite(weights(run))


def test_the_unadapted_figure_stands_beside_the_adapted_one(folders, capsys):
    for script, flags in {"wgan_asc": own(folders["wgan_asc"]), "dirtt": ["--init", "wgan_asc"]}.items():
        summary, out = result(train(script, *flags, out=script)), capsys.readouterr().out
        assert re.search(r"before +after", out) and f"on the target: {summary['agreement']:.1%}" in out
        for name in ("source_accuracy", "target_accuracy"):
            assert re.search(f"{name.replace('_', ' ')} +{summary[name + '_before']:.1%} +{summary[name]:.1%}", out)


def test_a_collapse_is_reported_at_once(folders, capsys):
    for n in range(12):
        write(f"target/{n}.wav")
    flags = ["--source", folders["wgan_asc"] / "source", "--target", "target", "--net", "fast", "--eval_every", 1]
    with crash_at("adapt", 2):
        train("wgan_asc", *flags)
    assert "warning: at step 1, the predictions on the target have collapsed" in capsys.readouterr().err
    assert result(train("wgan_asc", *flags))["collapsed"]
    assert "do not trust this model" in capsys.readouterr().err


def test_shares_like_the_sources_are_no_collapse():
    split = data.Split.of(torch.zeros(100))
    balanced, skewed = (
        data.Task("", [], split.tagged(labels), split, None, None) for labels in ([0, 1] * 50, [0] * 95 + [1] * 5)
    )
    assert data.collapsed([0.95, 0.05], balanced)
    assert not data.collapsed([0.6, 0.4], balanced) and not data.collapsed([0.95, 0.05], skewed)


def test_a_non_finite_loss_is_reported_at_once(folders):
    with pytest.raises(data.InputError, match=r"the loss '\w+' is (nan|inf) at step \d of 'adapt'"):
        train("wgan_asc", *own(folders["wgan_asc"]), "--lr", 1e12, "--clip", 1e12, "--steps", 500)


@pytest.mark.parametrize(("script", "signal"), [("wgan_asc", "wasserstein"), ("gada", "discriminator")])
def test_without_target_labels_the_log_says_how_it_went(script, signal, folders, capsys):
    run = train(script, *own(folders[script])[:4])
    row, out = metrics(run)[-1], capsys.readouterr().out
    assert "target_accuracy" not in row and result(run)["target_accuracy"] is None
    assert row[signal] != 0 and 1 / 3 < row["confidence"] <= 1 and sum(row["class_shares"]) == pytest.approx(1)
    assert "target confidence" in out and "predicted shares: bell" in out


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_killed_and_resumed_equals_unbroken(script, recipe, folders, trained):
    """test_kill.py does the same to real processes, in every phase."""
    flags = [*own(folders[script]), "--recipe", recipe, "--save_every", 0]
    with crash_at("adapt", 2):
        train(script, *flags)
    shutil.rmtree("datasets")
    np.random.seed(1)
    assert_same_run(train(script, *flags), trained(script, recipe))


def test_a_dead_link_names_the_file_the_folder_and_the_address_and_a_copy_by_hand_works(server):
    url, path = f"{server.url}/clips.zip", Path("datasets", "some", "clips.zip")
    with pytest.raises(data.InputError, match=f"clips.zip .*404.* from {url} and put it in {path.parent}"):
        data.download(url, path, None)
    path.write_bytes(b"abc")
    data.download(url, path, "900150983cd24fb0d6963f7d28e17f72")
    assert len(server.requests) == 1


def test_a_dead_link_of_torchvision_is_explained_too(server, monkeypatch):
    monkeypatch.setitem(datasets.USPS.split_list, "train", [f"{server.url}/usps.bz2", "usps.bz2", None])
    with pytest.raises(data.InputError, match=f"Get usps.bz2 .* from {server.url}/usps.bz2 and put that in datasets"):
        data.images("usps", Path("datasets"), True)


def test_a_missing_listed_clip_is_found_before_any_is_read(monkeypatch):
    folder = Path("datasets", "dcase", data.DCASE["tut2018"][0])
    write(folder / "audio" / "bus-lyon-1-1-a.wav")
    (folder / "evaluation_setup").mkdir()
    for part, n in (("train", 1), ("evaluate", 2)):
        (folder / "evaluation_setup" / f"fold1_{part}.txt").write_text(f"audio/bus-lyon-1-{n}-a.wav\tbus\n")
    monkeypatch.setattr(data, "read_file", lambda *_: pytest.fail("a clip was read first"))
    with pytest.raises(data.InputError, match="line 1: .*bus-lyon-1-2-a.wav does not exist"):
        wgan_asc.main(["--task", "tut2018"])


@pytest.mark.parametrize(("script", "suffix", "phone"), [("wgan_asc", "wav", "m4a"), ("gada", "png", "HEIC")])
def test_every_unreadable_file_is_named_before_training_with_a_remedy(script, suffix, phone):
    make_folders(HERE, KIND[script])
    broken = {f"source/bell/empty.{suffix}": b"", f"source/horn/cut.{suffix}": b"RIFF", f"test/drum/x.{suffix}": b"<p>"}
    for name, content in (broken | {f"target/memo.{phone}": b"\0\0\0\x18ftyp"}).items():
        Path(name).write_bytes(content)
    with pytest.raises(data.InputError) as error:
        train(script, *own(HERE))
    assert all(re.search(f"{name}: .*replace or remove it", str(error.value)) for name in broken)
    assert re.search(f"memo.{phone}: .*convert it to", str(error.value))
    assert not Path("run").exists()


def test_ci_installs_from_the_projects_metadata_and_runs_the_readmes_commands():
    ci, readme = ((ROOT / name).read_text() for name in (".ci/run", "README.md"))
    assert 'pip install ".[test,lint]"' in ci
    assert not re.search(
        "[<~=]=|<", "".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    )
    for line in ("python wgan_asc.py --lr 5e-5 --clip 0.01 --n_critic 5", "pytest -n 2"):
        assert line in ci and line in readme
