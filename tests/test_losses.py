"""Each loss against values worked by hand."""

from math import e, log

import pytest
import torch
from pytest import approx
from torch import nn, tensor

import gada
import models
import wgan_asc


def logits(*rows):
    """Logits whose exponentials are these numbers."""
    return tensor(rows, dtype=torch.float32).log()


def test_wasserstein_loss_is_the_source_mean_minus_the_target_mean():
    assert wgan_asc.wasserstein_loss(tensor([[1.0], [3.0]]), tensor([[0.5], [10.5]])).item() == -3.5


def test_audasc_domain_loss_labels_the_first_rows_as_source():
    scores = logits([3, 1], [1, 1], [1, 4])
    assert wgan_asc.domain_loss(scores, 1).item() == approx(-(log(3 / 4) + log(1 / 2) + log(4 / 5)) / 3)
    assert wgan_asc.domain_loss(scores, 3).item() == approx(-(log(3 / 4) + log(1 / 2) + log(1 / 5)) / 3)


def test_binary_loss_weights_each_side_a_half_whatever_its_size():
    expected = -((log(3 / 4) + log(1 / 2)) / 2 + log(1 / 5)) / 2
    assert gada.binary_loss(logits([3], [1]), logits([4])).item() == approx(expected)


def test_extra_class_has_logit_zero():
    # P(real) is 3 / (3 + 1) for the real image, and 1 / (1 + 1) for the generated one.
    assert gada.extra_class_loss(logits([1, 2]), logits([0.25, 0.75])).item() == approx(-(log(3 / 4) + log(1 / 2)) / 2)


@pytest.mark.parametrize("classes", [3, 10, 100])
def test_the_extra_class_starts_at_even_odds_and_the_softmax_is_unchanged(classes):
    net, hidden = models.ImageNet(classes), torch.randn(256, 500)
    before = net.output(hidden)
    gada.start_at_even_odds(net)
    after = net.output(hidden)
    assert before.logsumexp(1).sigmoid().mean() > 0.75
    assert after.logsumexp(1).sigmoid().mean().item() == approx(0.5, abs=0.06)
    torch.testing.assert_close(after.softmax(1), before.softmax(1))


def test_feature_matching_compares_batch_means_and_moves_only_the_generated_side():
    real = tensor([[0.0, 2.0], [2.0, 6.0]], requires_grad=True)  # mean (1, 4)
    generated = tensor([[5.0, 0.0], [1.0, 0.0]], requires_grad=True)  # mean (3, 0)
    loss = gada.feature_matching(real, generated)
    loss.backward()
    assert loss.item() == (2**2 + 4**2) / 2
    assert real.grad is None
    assert generated.grad.tolist() == [[1, -2], [1, -2]]


def test_entropy_is_the_mean_over_the_batch():
    expected = (log(2) - 3 / 4 * log(3 / 4) - 1 / 4 * log(1 / 4)) / 2
    assert models.entropy(logits([1, 1], [3, 1])).item() == approx(expected)


def test_kl_has_the_reference_first_and_gives_it_no_gradient():
    reference, other = logits([3, 1], [1, 1]).requires_grad_(), logits([1, 1], [1, 1]).requires_grad_()
    loss = models.kl(reference, other)
    loss.backward()
    assert loss.item() == approx((3 / 4 * log(3 / 2) + 1 / 4 * log(1 / 2)) / 2)
    assert reference.grad is None
    assert other.grad.flatten().tolist() == approx([-1 / 8, 1 / 8, 0, 0], abs=1e-7)


def test_vat_of_a_linear_classifier():
    # Only the direction (3, 4) / 5 changes the logits, and a step of 0.2 along it changes their gap by 1.
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False)), torch.zeros(8, 1, 1, 2)
    net[1].weight.data = tensor([[3.0, 4.0], [0.0, 0.0]])
    torch.testing.assert_close(
        models.vat_perturbation(net, x, net(x), 0.2).abs().flatten(1), tensor([[0.12, 0.16]] * 8)
    )
    expected = (log(0.5 / (e / (1 + e))) + log(0.5 / (1 / (1 + e)))) / 2
    assert models.vat(net, x, net(x), 0.2).item() == approx(expected, rel=1e-5)


def test_saturated_logits_give_exact_finite_losses():
    sure = tensor([[1e4, -1e4]])
    assert models.entropy(sure).item() == 0
    assert models.kl(sure, -sure).item() == 2e4
    assert gada.extra_class_loss(sure, sure).item() == 5e3


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_unit_norm_at_any_scale(scale):
    assert models.unit(scale * tensor([[[[3.0, -4.0]]]])).flatten().tolist() == approx([0.6, -0.8])


def test_latent_noise_is_uniform_from_minus_one_to_one():
    z = gada.latent(200, torch.device("cpu"))
    assert z.shape == (200, 100)
    assert z.quantile(tensor([0, 0.25, 0.5, 0.75, 1])).tolist() == approx([-1, -0.5, 0, 0.5, 1], abs=0.03)
