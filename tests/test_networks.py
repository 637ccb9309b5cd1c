"""The networks against the papers' tables, and the layers and optimisers around them."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytest import approx
from torch import nn

import models


def shapes(net, x):
    """(channels, kernel, height, width) after each convolution, and (width,) after each dense layer."""
    seen = []

    def note(layer, _, out):
        kernel = layer.kernel_size[:1] if out.ndim == 4 else ()
        seen.append((out.shape[1], *kernel, *out.shape[2:]))

    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            layer.register_forward_hook(note)
    net(x)
    return seen


def order(net):
    """The layers by letter: Conv, Dense, Batch norm, ReLU, Leaky ReLU, Pool, Noise, drOpout, Tanh."""
    letters = {nn.Conv2d: "C", nn.ConvTranspose2d: "C", nn.Linear: "D", nn.BatchNorm1d: "B", nn.BatchNorm2d: "B"}
    letters |= {nn.ReLU: "R", nn.LeakyReLU: "L", nn.MaxPool2d: "P", models.Noise: "N", nn.Dropout: "O", nn.Tanh: "T"}
    letters[models.Conv] = "C"
    assert all(layer.negative_slope == 0.1 for layer in net.modules() if isinstance(layer, nn.LeakyReLU))
    return "".join(letters.get(type(layer), "") for layer in net.modules())


def test_the_kaggle_network():
    net = models.AudioNet(10, 431)
    convolutions = [(48, 11, 32, 144), (128, 5, 15, 24), (192, 3, 7, 11), (192, 3, 7, 11), (128, 3, 5, 9)]
    assert shapes(net, torch.randn(2, 1, 64, 431)) == [*convolutions, (256,), (256,), (10,)]
    assert net.maps_shape == (128, 3, 4)
    assert order(net) == "CPRB" * 2 + "CR" * 2 + "CPRB" + "DRO" * 2 + "D"
    assert [layer.p for layer in net.hidden if isinstance(layer, nn.Dropout)] == [0.25, 0.25]


def test_the_kaggle_network_needs_187_frames():
    assert models.AudioNet(10, 187).maps_shape == (128, 3, 1)
    with pytest.raises(RuntimeError):
        models.AudioNet(10, 186)


def test_the_fast_audio_network_takes_any_length():
    net = models.AudioNet(4, 216, "fast")
    assert [net(torch.randn(2, 1, 64, frames)).shape for frames in (20, 431)] == [(2, 4), (2, 4)]


def test_the_critic_and_the_audasc_discriminator():
    maps = torch.randn(2, 128, 3, 4)
    critic, discriminator = models.critic(maps.shape[1:]), models.audasc_discriminator(maps.shape[1:])
    assert (shapes(critic, maps), order(critic)) == ([(256,), (1,)], "DRD")
    assert shapes(discriminator, maps) == [(64, 3, 3, 4), (32, 3, 3, 4), (16, 3, 3, 4), (2,)]
    assert order(discriminator) == "CRB" * 3 + "D"


@pytest.mark.parametrize(("size", "a", "b", "k", "dense"), [("small", 32, 64, 3, 500), ("large", 96, 192, 5, 2048)])
def test_table_s1(size, a, b, k, dense):
    net, x = models.ImageNet(9, size), torch.randn(2, 3, 32, 32)
    assert [tap.shape[1] for tap in net.taps(x)] == [b * 5 * 5, dense, 9] == list(net.widths.values())
    first, second = [(a, 3, 32, 32), (a, 3, 32, 32), (a, 5, 28, 28)], [(b, k, 14, 14), (b, k, 14, 14), (b, 5, 10, 10)]
    assert shapes(net, x) == [*first, *second, (dense,), (9,)]
    assert order(net) == ("CBL" * 2 + "CBPLN") * 2 + "DL" + "DB"


def test_table_s2():
    net = models.domain_discriminator(1600)
    assert (shapes(net, torch.randn(2, 1600)), order(net)) == ([(500,), (100,), (1,)], "DRDRD")


def test_table_s3():
    net = models.generator("small")
    assert shapes(net, torch.randn(2, 100)) == [(8192,), (256, 3, 8, 8), (128, 3, 16, 16), (3, 3, 32, 32)]
    assert order(net) == "DBL" + "CBL" * 2 + "CT"


def test_table_s4():
    net = models.generator("large")
    assert shapes(net, torch.randn(2, 100)) == [
        (2048,),
        (256, 5, 4, 4),
        (128, 5, 8, 8),
        (64, 5, 16, 16),
        (3, 5, 32, 32),
    ]
    assert order(net) == "DBR" + "CBR" * 3 + "CT"


def test_table_s5():
    net = models.image_discriminator()
    expected = [(64, 5, 16, 16), (128, 5, 8, 8), (256, 5, 4, 4), (512, 5, 2, 2), (1,)]
    assert (shapes(net, torch.randn(2, 3, 32, 32)), order(net)) == (expected, "CL" + "CBL" * 3 + "D")


def test_pixels_are_scaled_to_minus_one_to_one():
    batch = torch.tensor([0, 51, 255], dtype=torch.uint8).expand(1, 32, 32, 3)
    assert models.ImageNet(2).prepare(batch)[0, :, 5, 7].tolist() == approx([-1, -0.6, 1])


def test_instance_norm_removes_each_channels_brightness_and_contrast():
    x = torch.randn(2, 3, 32, 32)
    changed = x * (0.5 + torch.rand(2, 3, 1, 1)) + torch.randn(2, 3, 1, 1)
    for instance_norm in (True, False):
        net = models.ImageNet(3, instance_norm=instance_norm).eval()
        assert torch.allclose(net(x), net(changed), atol=1e-5) == instance_norm
    assert not models.InstanceNorm()(torch.ones(1, 3, 32, 32)).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noise_is_dropout_then_a_unit_gaussian_drawn_afresh(dtype):
    layer, x = models.Noise(), torch.full((32, 32, 14, 14), 8, dtype=dtype).to(memory_format=torch.channels_last)
    first, second = layer(x).float(), layer(x).float()
    kept = first > 8
    assert kept.float().mean().item() == approx(0.5, abs=0.01)
    assert [first[kept].mean(), first[kept].std()] == approx([16, 1], abs=0.02)
    assert [first[~kept].mean(), first[~kept].std()] == approx([0, 1], abs=0.02)
    assert (kept == (second > 8)).float().mean().item() == approx(0.5, abs=0.01)
    assert torch.equal(layer.eval()(x), x)


def test_bf16_keeps_fp32_weights_and_logits():
    net, x = models.ImageNet(3).eval(), torch.randn(4, 3, 32, 32)
    taps = net.taps(x.bfloat16())
    assert (taps.maps.dtype, taps.logits.dtype) == (torch.bfloat16, torch.float32)
    assert {weight.dtype for weight in net.parameters()} == {torch.float32}
    torch.testing.assert_close(taps.logits, net(x), rtol=0.05, atol=1e-3)


def test_each_clip_takes_the_band_statistics_of_its_nearest_device():
    bands = models.Bands(2)
    bands.mean[1], bands.std[1] = 10, 2
    assert bands(torch.tensor([1.0, 8.0]).view(2, 1, 1).expand(2, 5, 64))[:, 0, 0].tolist() == [1, -1]


def test_the_schedule_rises_for_a_twentieth_then_falls_linearly():
    optimizer, rates = models.adam([nn.Parameter(torch.zeros(1))], 2.0), []
    for done in range(100):
        models.schedule([optimizer], done, 100)
        rates.append(optimizer.param_groups[0]["lr"])
    assert [rates[n] for n in (0, 4, 5, 62, 99)] == approx([0.4, 2, 2, 0.8, 2 / 95])


def test_muon_evens_out_the_singular_values_of_an_update():
    weight = nn.Parameter(torch.zeros(4, 2, 3, 3))
    weight.grad = torch.randn(4, 2, 3, 3) * torch.tensor([1, 3, 10, 30]).view(4, 1, 1, 1)
    models.Muon([weight], 0.1, torch.float32).step()
    assert torch.linalg.svdvals(weight.detach().flatten(1)).tolist() == approx([0.095] * 4, abs=0.03)
    assert (weight * weight.grad).sum() < 0


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(5, 33), st.integers(5, 33), st.sampled_from([3, 5]), st.integers(0, 2), st.integers(1, 6))
@example(32, 32, 5, 0, 96)  # the widest tile, in a layer large enough to repeat its transforms
def test_winograd_is_a_convolution(height, width, kernel, padding, channels):
    torch.manual_seed(0)
    x = torch.randn(2, channels, height, width, requires_grad=True)
    weight = torch.randn(channels + 1, channels, kernel, kernel, requires_grad=True)
    found, expected = models.winograd(x, weight, padding), torch.conv2d(x, weight, padding=padding)
    above = torch.randn_like(expected)
    ours, theirs = ((y, *torch.autograd.grad(y, (x, weight), above)) for y in (found, expected))
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() < 3e-4 * b.norm()


def test_winograd_is_for_training_in_fp32_alone(monkeypatch):
    calls, winograd = [], models.winograd
    monkeypatch.setattr(models, "WINOGRAD", True)
    monkeypatch.setattr(models, "winograd", lambda *given: calls.append(1) or winograd(*given))
    net, x = models.ImageNet(3, "fast"), torch.randn(2, 3, 32, 32)
    net.eval()(x)
    net.train()(x.bfloat16())
    assert not calls
    fast = net(x)
    monkeypatch.setattr(models, "WINOGRAD", False)
    assert torch.allclose(fast, net(x), atol=1e-3)
    assert len(calls) == 3


def test_quick_eval_gives_evals_answers_by_winograd(monkeypatch):
    monkeypatch.setattr(models, "WINOGRAD", True)
    torch.manual_seed(0)
    net, x = models.ImageNet(3), torch.randn(2, 3, 32, 32)
    quick, exact = models.quick_eval(net)(x), net.eval()(x)
    assert torch.allclose(quick, exact, atol=1e-4) and not torch.equal(quick, exact)


def test_the_average_is_calibrated_once_for_each_update():
    torch.manual_seed(0)
    net = models.ImageNet(3, "fast")
    average, (first, second) = models.Average(net), torch.randint(256, (2, 4, 32, 32, 3))

    def mean(batch):
        return models.batch_norms(average.calibrated([batch]))[0].running_mean.clone()

    before = mean(first)
    assert torch.equal(mean(second), before)
    average.update(net)
    assert not torch.equal(mean(second), before)
    assert not any(layer.training for layer in average.net.modules())
