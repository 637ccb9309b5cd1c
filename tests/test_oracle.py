"""The real steps against benchmarks/plain.py: the same weights and batches give the same gradients.

Each comparison also runs with one loss weight off by a tenth, which it must notice.
"""

import collections
import copy

import plain
import pytest
import torch
from conftest import Crash, own, train
from torch.optim.optimizer import register_optimizer_step_pre_hook

import data
import gada
import models


@pytest.fixture
def paused(work, monkeypatch):
    """Start a script with noise off, take two steps, and hand over its `step` and its run."""

    def start(script, *flags):
        steps, runs, watch = [], [], data.Run.watch

        def pause(run, losses):
            watch(run, losses)
            if run.progress["phases"].get("adapt", {}).get("done") == 2:
                runs.append(run)
                raise Crash

        monkeypatch.setattr(models.Noise, "forward", lambda self, x: x)
        monkeypatch.setattr(models, "WINOGRAD", False)  # its rounding tips some ReLU in every batch
        monkeypatch.setattr(models, "graphed", lambda step, enabled: steps.append(step) or step)
        monkeypatch.setattr(data.Run, "watch", pause)
        with pytest.raises(Crash):
            train(script, *flags, "--precision", "fp32")
        probe = torch.rand(4, 3, 32, 32)
        monkeypatch.setattr(torch, "rand_like", lambda x, **_: probe)
        return steps[-1], runs[0]

    return start


def copy_into(theirs, *ours):
    """Both sides define their layers in the same order."""
    tensors = [tensor for part in ours for tensor in part.state_dict().values()]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), tensors, strict=True)))


def gradients(step):
    """For each optimizer, the gradients of each of its updates during `step`."""
    seen = collections.defaultdict(list)

    def note(optimizer, *_):
        seen[optimizer].append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))

    with register_optimizer_step_pre_hook(note):
        step()
    return seen


def error(ours, theirs):
    assert ours
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True))


def agree(compare):
    """Whether each network's gradients match to 1 in 1,000 on one of a few batches.

    Rounding now and then tips a ReLU or a pooling the other way, which in a batch of four moves a
    gradient by a few percent. A different loss or update rule would show on every batch.
    """
    errors = []
    for _ in range(5):
        errors.append(compare())
        print(errors[-1])  # shown on a failure
        if max(map(min, zip(*errors, strict=True))) < 1e-3:
            return True
    return False


def fix_images(monkeypatch, run):
    """Make every draw return one source or one target batch. Returns them as plain.py takes them."""
    x_s, x_t = (
        split.rows[split.starts[torch.randperm(len(split))[:4]]] for split in (run.task.source, run.task.target)
    )
    labels = torch.randint(3, (4,))
    monkeypatch.setattr(data.Sampler, "draw", lambda self, _: (x_t if self.split.labels[0] < 0 else x_s, labels))
    x_s_plain, x_t_plain = (x.permute(0, 3, 1, 2) / 127.5 - 1 for x in (x_s, x_t))
    return lambda: (x_s_plain, labels), lambda: x_t_plain


@pytest.mark.parametrize(
    ("flags", "weights", "supervised", "agrees"),
    [
        ([], {}, True, True),
        (["--lambda_s", 1], {"lambda_s": 1}, True, True),
        ([], {}, False, True),
        (["--method", "vada"], {"lambda_u": 0}, False, True),
        (["--method", "vada", "--lambda_t", 0.011], {"lambda_u": 0}, False, False),
    ],
    ids=["gada", "lambda_s", "gada alone", "vada alone", "wrong weight"],
)
def test_gada(flags, weights, supervised, agrees, paused, folders, monkeypatch):
    step, run = paused("gada", *own(folders["gada"]), *flags)
    # plain.py updates the classifier before it takes the other two gradients, so it must not move.
    reference, ours = plain.Gada(classes=3, lr=0, noise=False), run.tracked
    parts = {"net": reference.f, "discriminator": reference.d, "generator": reference.generator}
    optimizers = [ours["adam"], ours["discriminator_optimizer"], ours.get("generator_optimizer")]
    if not supervised:  # the cross-entropy would hide an error in the terms that are weighted 0.01
        monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda logits, *_, **__: 0 * logits.sum())

    def compare():
        (source, target), z = fix_images(monkeypatch, run), torch.rand(4, 100) * 2 - 1
        monkeypatch.setattr(gada, "latent", lambda *_: z)
        for name in parts.keys() & ours.keys():
            copy_into(parts[name], ours[name])
        expected, found = gradients(lambda: reference.step(source, target, lambda: z, **weights)), gradients(step)
        assert len(found) == len(expected)
        return [error(found[a], expected[b]) for a, b in zip(optimizers, reference.optimizers, strict=True) if a]

    assert agree(compare) == agrees


@pytest.mark.parametrize(("flags", "agrees"), [([], True), (["--beta", 0.011], False)], ids=["dirtt", "wrong weight"])
def test_dirtt(flags, agrees, trained, paused, monkeypatch):
    step, run = paused("dirtt", "--init", trained("gada"), *flags)
    reference = plain.Dirtt(classes=3, noise=False)

    def compare():
        _, target = fix_images(monkeypatch, run)
        copy_into(reference.f, run.tracked["net"])
        copy_into(reference.teacher, run.tracked["teacher"])
        expected, found = gradients(lambda: reference.step(target)), gradients(step)
        return [error(found[run.tracked["optimizer"]], expected[reference.optimizer])]

    assert agree(compare) == agrees


@pytest.mark.parametrize(("flags", "agrees"), [([], True), (["--lambda_d", 1.1], False)], ids=["wgan", "wrong weight"])
def test_wgan_asc(flags, agrees, paused, folders, monkeypatch):
    step, run = paused("wgan_asc", *own(folders["wgan_asc"]), *flags)
    reference, ours, net = plain.Wasserstein(run.task.source.frames, classes=3), run.tracked, run.tracked["net"]
    copy_into(reference.m_s, ours["best_source_net"].extractor)
    copy_into(reference.h, net.hidden, net.output)
    windows = next(run.task.source.random_batches(1, 32))  # the critic picks rows from the features of these
    source, target = (data.Sampler(split, run.device) for split in (run.task.source, run.task.target))

    def compare():
        copy_into(reference.m_t, net.extractor)
        copy_into(reference.h_d, ours["critic"])
        reference.critic_optimizer.load_state_dict(copy.deepcopy(ours["critic_optimizer"].state_dict()))
        rows, draws = torch.randint(32, (5, 4)), [target.draw(20), source.draw(4), target.draw(4)]
        sources = [(net.prepare(windows[some]), None) for some in rows] + [(net.prepare(draws[1][0]), draws[1][1])]
        targets = [*net.prepare(draws[0][0]).split(4), net.prepare(draws[2][0])]
        expected = gradients(lambda: reference.step(iter(sources).__next__, iter(targets).__next__, False))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "randint", lambda *_, **__: rows)
            patch.setattr(data.Sampler, "draw", lambda *_: draws.pop(0))
            found = gradients(step)
        return [
            error(found[ours[name]], expected[getattr(reference, name)]) for name in ("critic_optimizer", "optimizer")
        ]

    assert agree(compare) == agrees
