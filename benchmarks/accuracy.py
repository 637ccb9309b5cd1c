"""Train plain.py, in fp32 and with no shortcut, on real data: the control for the tuned scripts.

    python benchmarks/accuracy.py runs/esc10/source/seed0        # Algorithm 1 from this source model
    python benchmarks/accuracy.py mnist-mnistm --steps 500       # GADA

The data, the moving average and the scoring are the scripts', so that only the step differs.
"""

import argparse
import sys
from pathlib import Path

import plain
import torch
from measure import ROOT
from torch import Tensor, nn

sys.path.insert(0, str(ROOT))
import data
import gada
import models


def copy_weights(origin: nn.Module, *into: nn.Module) -> None:
    """By position: both sides have the same layers in the same order."""
    for net in into:
        net.load_state_dict(dict(zip(net.state_dict(), origin.state_dict().values(), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", help="an image task, or a finished run of wgan_asc.py --method source")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--data_dir", default="datasets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    audio, device = Path(args.start).is_dir(), torch.device(args.device)
    settings = data.load(Path(args.start, "config.json"))["settings"] if audio else {"task": args.start, "validate": 0}
    task = data.load_task(argparse.Namespace(**settings, data_dir=args.data_dir), "audio" if audio else "image")
    torch.manual_seed(args.seed)
    net = models.restore(data.load(Path(args.start, "model.pt"))) if audio else models.ImageNet(len(task.classes))
    net.to(device)
    samplers = data.Sampler(task.source, device), data.Sampler(task.target, device)

    def draw(domain: int = 0) -> tuple[Tensor, Tensor]:
        batch, labels = samplers[domain].draw(16 if audio else 64)
        return net.prepare(batch).contiguous(), labels

    if audio:
        wasserstein = plain.Wasserstein(net.spec["frames"], len(task.classes)).to(device)
        copy_weights(net.extractor, wasserstein.m_s, wasserstein.m_t)
        copy_weights(nn.Sequential(net.hidden, net.output), wasserstein.h)
        wasserstein.m_t.train()
        wasserstein.update_critic(draw, lambda: draw(1)[0], times=115)
        for _ in data.progress("plain", args.steps, iterable=range(args.steps)):
            wasserstein.step(draw, lambda: draw(1)[0])
        copy_weights(wasserstein.m_t, net.extractor)
    else:
        gada.start_at_even_odds(net)
        method, average = plain.Gada(classes=len(task.classes)).to(device), models.Average(net)
        copy_weights(net, method.f)
        for _ in data.progress("plain", args.steps, iterable=range(args.steps)):
            method.step(draw, lambda: draw(1)[0], lambda: torch.rand(64, 100, device=device) * 2 - 1)
            average.update(method.f)
        net = average.calibrated(task.target.random_batches(8, 256))
    scores = data.scores(task.scored(), models.evaluate(net, task.scored()))
    print(f"source {scores['source_accuracy']:.2%}, target {scores['target_accuracy']:.2%}")


if __name__ == "__main__":
    main()
