"""The papers' algorithms transcribed line by line in fp32, with no shortcut and none of our code.

This is the baseline of speed.py and the oracle of tests/test_oracle.py. Run alone, it prints the
seconds that a step takes on random data:

    python benchmarks/plain.py gada --steps 10
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type Draw = Callable[[], Tensor]
type DrawLabelled = Callable[[], tuple[Tensor, Tensor]]


class Wasserstein(nn.Module):
    """Algorithm 1 of Drossos et al."""

    def __init__(self, frames: int, classes: int = 10, lr: float = 5e-5) -> None:
        super().__init__()
        self.m_s = nn.Sequential(
            nn.Conv2d(1, 48, 11, (2, 3), 5), nn.ReLU(), nn.MaxPool2d(3, (1, 2)), nn.BatchNorm2d(48),
            nn.Conv2d(48, 128, 5, (2, 3), 2), nn.ReLU(), nn.MaxPool2d(3, 2), nn.BatchNorm2d(128),
            nn.Conv2d(128, 192, 3, 1, 1), nn.ReLU(), nn.Conv2d(192, 192, 3, 1, 1), nn.ReLU(),
            nn.Conv2d(192, 128, 3), nn.ReLU(), nn.MaxPool2d(3, (1, 2)), nn.BatchNorm2d(128), nn.Flatten(),
        ).eval()  # fmt: skip
        width = self.m_s(torch.zeros(1, 1, 64, frames)).shape[1]
        self.m_t = copy.deepcopy(self.m_s)
        self.h = nn.Sequential(
            nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, classes)
        )
        self.h.requires_grad_(False)
        self.h_d = nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 1))
        self.optimizer = torch.optim.RMSprop(self.m_t.parameters(), lr)
        self.critic_optimizer = torch.optim.RMSprop(self.h_d.parameters(), lr)

    def update_critic(self, source: DrawLabelled, target: Draw, times: int) -> None:
        for _ in range(times):
            with torch.no_grad():
                z_s, z_t = self.m_s(source()[0]), self.m_t(target())
            self.critic_optimizer.zero_grad()
            (self.h_d(z_s).mean() - self.h_d(z_t).mean()).backward()
            self.critic_optimizer.step()
            for weight in self.h_d.parameters():
                weight.data.clamp_(-0.01, 0.01)

    def step(self, source: DrawLabelled, target: Draw, critic_sees_training_mode: bool = True) -> None:
        self.m_t.train(critic_sees_training_mode)
        self.update_critic(source, target, times=5)
        x_s, y = source()
        z_s, z_t = self.m_t.train()(torch.cat([x_s, target()])).chunk(2)
        self.optimizer.zero_grad()
        (self.h_d(z_t).mean() + F.cross_entropy(self.h(z_s), y)).backward()
        self.optimizer.step()


class GaussianNoise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.randn_like(x) if self.training else x


class Classifier(nn.Module):
    """Table S1."""

    def __init__(self, large: bool, classes: int, noise: bool) -> None:
        super().__init__()
        a, b, k, width = (96, 192, 5, 2048) if large else (32, 64, 3, 500)
        layers: list[nn.Module] = []
        for block in (((3, a, 3, 1), (a, a, 3, 1), (a, a, 5, 0)), ((a, b, k, k // 2), (b, b, k, k // 2), (b, b, 5, 0))):
            for before, after, kernel, padding in block:
                layers += [nn.Conv2d(before, after, kernel, 1, padding, bias=False), nn.BatchNorm2d(after)]
                layers += [nn.LeakyReLU(0.1)]
            layers += [nn.MaxPool2d(2), nn.Dropout(0.5), GaussianNoise()] if noise else [nn.MaxPool2d(2)]
        self.g = nn.Sequential(*layers, nn.Flatten())
        self.phi = nn.Sequential(nn.Linear(b * 25, width), nn.LeakyReLU(0.1))
        self.h = nn.Sequential(nn.Linear(width, classes, bias=False), nn.BatchNorm1d(classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.h(self.phi(self.g(x)))


class Generator(nn.Module):
    """Table S3 or S4."""

    def __init__(self, large: bool) -> None:
        super().__init__()
        self.side, k, channels = (2, 5, [512, 256, 128, 64, 3]) if large else (4, 3, [512, 256, 128, 3])
        activation, width = nn.ReLU() if large else nn.LeakyReLU(0.1), 512 * self.side**2
        self.dense = nn.Sequential(nn.Linear(100, width, bias=False), nn.BatchNorm1d(width), activation)
        self.up = nn.Sequential()
        for before, after in zip(channels, channels[1:], strict=False):
            self.up.append(nn.ConvTranspose2d(before, after, k, 2, k // 2, 1, bias=after == 3))
            self.up.extend(nn.Sequential(nn.Tanh()) if after == 3 else nn.Sequential(nn.BatchNorm2d(after), activation))

    def forward(self, z: Tensor) -> Tensor:
        return self.up(self.dense(z).view(-1, self.side, self.side, 512).permute(0, 3, 1, 2).contiguous())


def bce(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    return (p_logits.softmax(1) * (p_logits.log_softmax(1) - q_logits.log_softmax(1))).sum(1).mean()


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def vat(f: nn.Module, x: Tensor, logits: Tensor, radius: float = 3.5) -> Tensor:
    def normalise(v: Tensor) -> Tensor:
        return F.normalize(v.flatten(1), eps=1e-30).view_as(v)

    d = (radius / 4 * normalise(torch.rand_like(x) - 0.5)).requires_grad_()
    (gradient,) = torch.autograd.grad(kl(logits.detach(), f(x + d)), d)
    return kl(logits.detach(), f(x + radius * normalise(gradient)))


def descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def follow(average: nn.Module, net: nn.Module) -> None:
    for mean, weight in zip(average.parameters(), net.parameters(), strict=True):
        mean.mul_(0.998).add_(weight, alpha=0.002)


class Gada(nn.Module):
    """Algorithm 1 of Tran et al., with MNIST-M's weights. With lambda_u = 0 it is VADA."""

    def __init__(self, large: bool = False, classes: int = 10, lr: float = 2e-4, noise: bool = True) -> None:
        super().__init__()
        self.f, self.generator = Classifier(large, classes, noise), Generator(large)
        self.average = copy.deepcopy(self.f)
        width = 4800 if large else 1600
        self.d = nn.Sequential(nn.Linear(width, 500), nn.ReLU(), nn.Linear(500, 100), nn.ReLU(), nn.Linear(100, 1))
        self.optimizers = [
            torch.optim.Adam(net.parameters(), lr, (0.5, 0.999)) for net in (self.f, self.d, self.generator)
        ]

    def step(self, source: DrawLabelled, target: Draw, z: Draw, lambda_s: float = 0, lambda_u: float = 1) -> None:
        f, d = self.f, self.d
        (x_s, y), x_t = source(), target()
        g_s, g_t = f.g(x_s), f.g(x_t)
        logits_s, logits_t = f.h(f.phi(g_s)), f.h(f.phi(g_t))
        loss = F.cross_entropy(logits_s, y) + 0.01 * (bce(d(g_s), 0) + bce(d(g_t), 1)) / 2
        loss = loss + 0.01 * (vat(f, x_t, logits_t) + entropy(logits_t))
        if lambda_s:
            loss = loss + lambda_s * vat(f, x_s, logits_s)
        if lambda_u:
            logits_g = f(self.generator(z()).detach())
            loss = loss + lambda_u * (bce(logits_t.logsumexp(1), 1) + bce(logits_g.logsumexp(1), 0)) / 2
        descend(loss, self.optimizers[0])
        follow(self.average, f)

        with torch.no_grad():
            g_s, g_t = f.g(source()[0]), f.g(target())
        descend((bce(d(g_s), 1) + bce(d(g_t), 0)) / 2, self.optimizers[1])

        if lambda_u:
            with torch.no_grad():
                real = f.phi(f.g(target())).mean(0)
            descend((real - f.phi(f.g(self.generator(z()))).mean(0)).square().mean(), self.optimizers[2])


class Dirtt(nn.Module):
    """The refinement of Shu et al."""

    def __init__(self, classes: int = 10, lr: float = 2e-4, noise: bool = True) -> None:
        super().__init__()
        self.f = Classifier(False, classes, noise)
        self.teacher, self.average = copy.deepcopy(self.f).eval(), copy.deepcopy(self.f)
        self.optimizer = torch.optim.Adam(self.f.parameters(), lr, (0.5, 0.999))

    def step(self, target: Draw) -> None:
        x = target()
        with torch.no_grad():
            taught = self.teacher(x)
        logits = self.f(x)
        descend(0.01 * (entropy(logits) + vat(self.f, x, logits)) + 0.01 * kl(taught, logits), self.optimizer)
        follow(self.average, self.f)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["audio431", "audio216", "gada", "vada", "large", "dirtt"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    audio = args.work.startswith("audio")
    size, shape = (16, (1, 64, int(args.work[5:]))) if audio else (64, (3, 32, 32))
    examples, labels = torch.randn(256, *shape).to(args.device), torch.randint(10, (256,)).to(args.device)

    def source() -> tuple[Tensor, Tensor]:
        index = torch.randint(256, (size,), device=args.device)
        return examples[index], labels[index]

    def target() -> Tensor:
        return source()[0]

    def noise() -> Tensor:
        return torch.rand(size, 100, device=args.device) * 2 - 1

    method = Wasserstein(shape[2]) if audio else Dirtt() if args.work == "dirtt" else Gada(args.work == "large")
    method.to(args.device)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            if isinstance(method, Wasserstein):
                method.step(source, target)
            elif isinstance(method, Dirtt):
                method.step(target)
            else:
                method.step(source, target, noise, lambda_u=args.work != "vada")
        next(method.parameters()).sum().item()  # wait for the device
        return (time.perf_counter() - start) / steps

    seconds(max(1, args.steps // 4))
    print(seconds(args.steps - args.steps // 4))


if __name__ == "__main__":
    main()
