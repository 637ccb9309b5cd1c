"""The parts of the plus recipes."""

from math import log

import numpy as np
import pytest
import torch
from conftest import KIND, own, picture, result, same, train, weights

import data
import gada
import models
import wgan_asc


def test_consistency_counts_only_guesses_nearly_as_confident_as_the_source():
    source = torch.tensor([[0.9, 0.1], [0.3, 0.7]]).log()  # mean confidence 0.8, so the bar is 0.72
    clean = torch.tensor([[0.25, 0.75], [0.7, 0.3]]).log().requires_grad_()
    augmented = torch.tensor([[0.6, 0.4], [0.1, 0.9]]).log().requires_grad_()
    loss = gada.consistency_loss(augmented, clean, source, 0.9)
    loss.backward()
    assert loss.item() == pytest.approx(-log(0.4) / 2)
    assert clean.grad is None and not augmented.grad[1].any()


def test_whitening_decorrelates_the_colours_of_each_image():
    x = torch.einsum("nij,njhw->nihw", torch.eye(3) + 0.2 * torch.randn(4, 3, 3), torch.randn(4, 3, 32, 32)) + 1
    y = models.Whiten()(x).flatten(2)
    torch.testing.assert_close(y @ y.mT / 1024, torch.eye(3).expand(4, 3, 3), atol=0.02, rtol=0)
    assert not models.Whiten()(torch.ones(1, 3, 32, 32)).any()


def test_the_fast_image_network_sees_a_negative_as_the_same_image():
    net, x = models.ImageNet(4, "fast", whiten=True), torch.rand(4, 3, 32, 32)
    assert [tap.shape[1] for tap in net.taps(x)] == list(net.widths.values())
    torch.testing.assert_close(net(-x), net(x))


@pytest.mark.parametrize("recolour", [0, 0.5, 1])
def test_image_augmentation_differs_for_each_image_and_recolours_its_share(recolour):
    x = (torch.from_numpy(picture(1, 0) > 127).float().permute(2, 0, 1) - 0.5).expand(200, -1, -1, -1)
    y = data.augment_images(x, recolour)
    assert y.shape == x.shape and y.abs().max() <= 1
    assert len(y.flatten(1).unique(dim=0)) > 190
    assert (y.abs() != 0.5).flatten(1).any(1).float().mean().item() == pytest.approx(recolour, abs=0.1)


def test_image_augmentation_never_mixes_images():
    x, outputs = torch.rand(3, 3, 32, 32), []
    for other in (x[1:], -x[1:]):
        torch.manual_seed(1)
        outputs.append(data.augment_images(torch.cat([x[:1], other]), 1)[0])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("crop", "frames"), [(False, 200), (True, 120)])
def test_clip_augmentation_differs_for_each_clip_and_keeps_a_tone_near_its_band(crop, frames):
    x = torch.zeros(50, 1, 64, 200).index_fill(2, torch.tensor(20), 10)
    y = data.augment_clips(x, torch.full((64,), -4.0), torch.ones(64), crop)
    assert y.shape == (50, 1, 64, frames) and len(y.flatten(1).unique(dim=0)) == 50
    peak, band = y.mean(3)[:, 0].max(1)
    assert (peak > 5).sum() > 35  # the mask hides it in the others
    assert set(band[peak > 5].tolist()) == {18, 19, 20, 21, 22}


def test_imitation_gives_half_the_clips_the_targets_levels():
    source = data.Split.of(torch.randn(4000, 64), torch.full((20,), 200)).tagged(frames=200)
    target = data.Split.of(source.rows * 0.5 + 2, source.lengths).tagged(frames=200)
    net = models.AudioNet(2, 200, "fast")
    tables = wgan_asc.level_tables(net, data.Task("", [], source, target, None, None), torch.device("cpu"))
    x = torch.randn(200, 1, 64, 10).clamp(-2, 2)
    y = wgan_asc.imitate(x, tables)
    changed = (y != x).flatten(1).any(1)
    assert changed.float().mean().item() == pytest.approx(0.5, abs=0.1)
    torch.testing.assert_close(y[changed], x[changed] * 0.5 + 2, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *(("wgan_asc", f"--no-{part}") for part in ("augment", "muon", "schedule", "shift_bands", "imitate")),
        *(("gada", f"--no-{part}") for part in ("augment", "muon", "schedule", "whiten")),
        ("wgan_asc", "--smoothing 0"),
        ("wgan_asc", "--net kaggle"),
        ("gada", "--lambda_c 0"),
        ("gada", "--lambda_d 0.01 --lambda_t 0.01 --lambda_u 1"),
    ],
)
def test_each_part_has_a_flag_that_changes_the_model(script, flags, folders, trained, work):
    run = train(script, *own(folders[script]), "--recipe", "plus", *flags.split())
    assert not same(weights(run), weights(trained(script, "plus")))
    assert data.all_finite(weights(run))


@pytest.mark.parametrize("script", KIND)
def test_a_short_run_learns_the_task(script, folders, work):
    length = ["--pretrain_steps", 100, "--steps", 10] if script == "wgan_asc" else ["--steps", 60, "--batch_size", 16]
    summary = result(train(script, *own(folders[script]), "--recipe", "plus", *length))
    assert summary["target_accuracy"] >= 5 / 6 and not summary["collapsed"]
    np.testing.assert_allclose(summary["class_shares"], [0.4, 0.3, 0.3], atol=0.11)
