"""Networks, and the functions of networks that more than one script needs. Never touches the disk.

Sections: hardware, layers, audio networks, image networks, losses, optimisation, inference.

A network computes in the precision of its input: a bf16 batch runs under autocast with fp32
weights, and an fp32 batch runs in fp32. Logits always come back in fp32.
"""

import contextlib
import copy
import ctypes
import functools
import itertools
import math
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

type Step = Callable[[], dict[str, Tensor]]


# ---------------------------------------------------------------------------------------------
# Hardware
# ---------------------------------------------------------------------------------------------


def set_up(device: torch.device, precision: str) -> torch.dtype:
    """Tune the process for `device` and return the dtype that batches should have."""
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands every freed activation back to the kernel and faults it in again.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32


def place[Module: nn.Module](net: Module, device: torch.device) -> Module:
    return net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def graphed(step: Step, enabled: bool) -> Step:
    """Run `step` eagerly three times, then replay it as one CUDA graph.

    These networks are so small that a GPU otherwise waits for kernel launches. `step` must keep
    its shapes fixed, and take whatever changes between calls from tensors on the device.
    """
    if not enabled:
        return step
    stream, graph, calls = torch.cuda.Stream(), torch.cuda.CUDAGraph(), itertools.count()
    losses: dict[str, Tensor] = {}

    def replay() -> dict[str, Tensor]:
        call = next(calls)
        if call < 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                eager = {name: loss.detach() for name, loss in step().items()}
            torch.cuda.synchronize()
            return eager
        if call == 3:
            with torch.cuda.graph(graph, stream=stream):
                losses.update({name: loss.detach() for name, loss in step().items()})
        graph.replay()
        return losses

    return replay


# ---------------------------------------------------------------------------------------------
# Layers
# ---------------------------------------------------------------------------------------------


class Stack(nn.Sequential):
    """Layers in order, in the precision of the input."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, x.dtype == torch.bfloat16, cache_enabled=False):
            return super().forward(x)


def leaky() -> nn.Module:
    return nn.LeakyReLU(0.1, inplace=True)


@functools.cache
def toom_cook(side: int, kernel: int, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """Winograd's matrices for one axis, cut into tiles of at most 8 outputs: the input's, filter's and output's.

    A tile is a product of polynomials, found from its values at evenly spaced angles. With those
    points the relative error in fp32 is about 1e-4 at most.
    """
    outputs = side + 2 * padding - kernel + 1
    tiles = math.ceil(outputs / 8)
    tile = math.ceil(outputs / tiles)
    points = tile + kernel - 1
    angles = torch.arange(points, dtype=torch.float64)[:, None] * math.pi / points

    def values(terms: int) -> Tensor:
        return angles.sin() ** torch.arange(terms) * angles.cos() ** torch.arange(terms).flip(0)

    eye = torch.eye(tiles * tile + kernel - 1, dtype=torch.float64)
    windows = eye.unfold(0, points, tile)[:, padding : padding + side]
    of_input = torch.einsum("jp,tsj->pts", values(points).inverse(), windows).flatten(0, 1)
    of_output = torch.einsum("pi,tu->tipu", values(tile), eye[:tiles, :tiles]).reshape(tiles * tile, -1)[:outputs]
    return of_input.float(), values(kernel).float(), of_output.float()


def winograd(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """A convolution of stride 1 with far fewer multiplications (Lavin and Gray 2016)."""
    (n, c, height, width), kernel = x.shape, weight.shape[2]
    (in_h, filter_h, out_h), (in_w, filter_w, out_w) = (toom_cook(side, kernel, padding) for side in (height, width))
    p, q, rows = len(filter_h), len(filter_w), len(in_h)

    def products() -> Tensor:
        """Transform both sides. At each of the p * q points, the convolution is then a matrix product."""
        filters = torch.kron(filter_h, filter_w) @ weight.permute(2, 3, 0, 1).reshape(kernel**2, -1)
        z = in_h @ x.permute(2, 3, 0, 1).reshape(height, -1)
        z = in_w.expand(rows, -1, -1) @ z.view(rows, width, -1)
        return z.view(p, rows // p, q, -1).transpose(1, 2).reshape(p * q, -1, c) @ filters.view(p * q, -1, c).mT

    # The large network repeats the transforms in its backward pass, because keeping them takes 0.7 GB.
    z = checkpoint(products, use_reentrant=False) if weight.numel() * height * width > 5e7 else products()
    z = out_w.expand(rows, -1, -1) @ z.view(p, q, rows // p, -1).transpose(1, 2).reshape(rows, len(in_w), -1)
    z = (out_h @ z.view(rows, -1)).view(len(out_h), len(out_w), n, -1)
    return z.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


# Only where it has been timed. With AVX-512, torch's convolutions outrun its matrix products.
WINOGRAD = torch.backends.cpu.get_cpu_capability() == "AVX2"


class Conv(nn.Conv2d):
    """A convolution with no bias, which trains by Winograd's method where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        pays = self.stride == (1, 1) and self.weight.numel() > 10_000
        if WINOGRAD and pays and self.training and x.is_cpu and x.dtype == torch.float32:
            return winograd(x, self.weight, int(self.padding[0]))
        return super().forward(x)


def quick_eval[Module: nn.Module](net: Module) -> Module:
    """Eval mode that keeps Winograd's convolution, for passes that serve training and score nothing."""
    for layer in net.modules():
        layer.training = isinstance(layer, Conv)
    return net


def conv(before: int, after: int, kernel: int, padding: int, stride: int = 1) -> list[nn.Module]:
    """Convolution and batch norm, whose shift makes a bias redundant."""
    return [Conv(before, after, kernel, stride, padding, bias=False), nn.BatchNorm2d(after)]


class Taps(NamedTuple):
    maps: Tensor  # the extractor's output (layer 13 of GADA's Table S1)
    hidden: Tensor  # the last hidden layer (layer 14)
    logits: Tensor


class Classifier(nn.Module):
    """What DIRT-T and inference need of a network, audio or image. `spec` rebuilds it."""

    spec: dict[str, Any]
    extractor: nn.Module
    hidden: nn.Module
    output: nn.Module

    def prepare(self, batch: Tensor) -> Tensor:
        """A batch as data.py stores it, to the fp32 input of the network."""
        raise NotImplementedError

    def taps(self, x: Tensor) -> Taps:
        maps = self.extractor(x).flatten(1)
        hidden = self.hidden(maps)
        return Taps(maps, hidden, self.output(hidden).float())

    def forward(self, x: Tensor) -> Tensor:
        return self.taps(x).logits


@functools.cache
def noise_pool(size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    keep = 2 * torch.randint(2, (size,), generator=generator, dtype=dtype)
    return keep, torch.randn(size, generator=generator).to(dtype)


class Noise(nn.Module):
    """Dropout at p = 0.5, then unit Gaussian noise."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if x.device.type != "cpu":
            return F.dropout(x, 0.5) + torch.randn_like(x)
        # A CPU draws random numbers slowly, so cut mask and noise from a pool, at random offsets.
        spare = 1 << 22
        keep, normal = (
            pool.as_strided(x.shape, x.stride(), int(torch.randint(spare, ())))
            for pool in noise_pool(spare + x.numel(), x.dtype)
        )
        return torch.addcmul(normal, x, keep)


def batch_norms(net: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    return [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]


@contextlib.contextmanager
def frozen_statistics(net: nn.Module) -> Iterator[None]:
    """Passes inside normalise by their own batch and leave the running statistics alone."""
    tracking = [layer for layer in batch_norms(net) if layer.track_running_stats]
    for layer in tracking:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in tracking:
            layer.track_running_stats = True


# ---------------------------------------------------------------------------------------------
# Audio networks (Drossos et al. 2019, section 4)
# ---------------------------------------------------------------------------------------------


class Bands(nn.Module):
    """Standardises each mel band with the statistics of the device that recorded the clip.

    Row 0 is the source device. Band matching adds a row for each target device; a clip then takes
    the row nearest to its mean spectrum, so it needs no device label.
    """

    mean: Tensor
    std: Tensor
    whiten: Tensor

    def __init__(self, devices: int = 1) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(devices, 64))
        self.register_buffer("std", torch.ones(devices, 64))
        self.register_buffer("whiten", torch.eye(64))

    def nearest(self, spectra: Tensor) -> Tensor:
        """The row for each mean spectrum (n, 64), by Mahalanobis distance."""
        return ((spectra[:, None] - self.mean) @ self.whiten).square().sum(2).argmin(1)

    def forward(self, x: Tensor) -> Tensor:
        row = self.nearest(x.mean(1))
        return (x - self.mean[row, None]) / self.std[row, None]


class PoolTime(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(3, keepdim=True) + x.amax(3, keepdim=True)


def kaggle_extractor() -> nn.Module:
    """The paper has ReLU before the pooling. The two commute, and this order touches less data."""
    return Stack(
        nn.Conv2d(1, 48, 11, (2, 3), 5), nn.MaxPool2d(3, (1, 2)), nn.ReLU(True), nn.BatchNorm2d(48),
        nn.Conv2d(48, 128, 5, (2, 3), 2), nn.MaxPool2d(3, 2), nn.ReLU(True), nn.BatchNorm2d(128),
        nn.Conv2d(128, 192, 3, 1, 1), nn.ReLU(True),
        nn.Conv2d(192, 192, 3, 1, 1), nn.ReLU(True),
        nn.Conv2d(192, 128, 3), nn.MaxPool2d(3, (1, 2)), nn.ReLU(True), nn.BatchNorm2d(128),
    )  # fmt: skip


def fast_extractor() -> nn.Module:
    """The plus recipe's: it pools over time and keeps frequency, so it takes clips of any length."""
    layers: list[nn.Module] = []
    for before, after, kernel in ((1, 16, 5), (16, 32, 3), (32, 64, 3), (64, 64, 3)):
        layers += [*conv(before, after, kernel, kernel // 2, stride=2), nn.ReLU(True)]
    return Stack(*layers, PoolTime())


class AudioNet(Classifier):
    """The extractor M and the label classifier h."""

    def __init__(self, classes: int, frames: int, size: str = "kaggle", devices: int = 1) -> None:
        super().__init__()
        self.spec = {"kind": "audio", "classes": classes, "frames": frames, "size": size, "devices": devices}
        self.bands = Bands(devices)
        self.extractor = kaggle_extractor() if size == "kaggle" else fast_extractor()
        with torch.no_grad():
            self.maps_shape = self.extractor.eval()(torch.zeros(1, 1, 64, frames)).shape[1:]
        self.hidden = Stack(
            nn.Linear(self.maps_shape.numel(), 256), nn.ReLU(), nn.Dropout(0.25),
            nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.25),
        )  # fmt: skip
        self.output = Stack(nn.Linear(256, classes))
        self.train()

    def prepare(self, batch: Tensor) -> Tensor:
        return self.bands(batch.float()).mT.contiguous()[:, None]


def critic(maps_shape: torch.Size) -> nn.Module:
    """h_d, whose output gap estimates the Wasserstein distance."""
    return Stack(nn.Flatten(), nn.Linear(maps_shape.numel(), 256), nn.ReLU(), nn.Linear(256, 1))


def audasc_discriminator(maps_shape: torch.Size) -> nn.Module:
    """The domain classifier of Gharib et al. 2018."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((maps_shape[0], 64, 32, 16)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(after)]
    return Stack(*layers, nn.Flatten(), nn.Linear(16 * maps_shape[1:].numel(), 2))


# ---------------------------------------------------------------------------------------------
# Image networks (Tran et al. 2020, Tables S1 to S5)
# ---------------------------------------------------------------------------------------------


class InstanceNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x.float(), (2, 3), correction=0, keepdim=True)
        return ((x - mean) * torch.rsqrt(variance + 1e-6)).to(x.dtype)


class Whiten(nn.Module):
    """Decorrelates each image's colours (instance whitening), so that a faint hue counts as much as a bright one."""

    def forward(self, x: Tensor) -> Tensor:
        red, green, blue = (x.float() - x.float().mean((2, 3), keepdim=True)).contiguous().unbind(1)
        done: list[Tensor] = []
        for channel in ((red + green + blue) / 3**0.5, (red - blue) / 2**0.5, (red + blue - 2 * green) / 6**0.5):
            for other in done:  # Gram-Schmidt, brightness first
                channel = channel - other * (channel * other).mean((1, 2), keepdim=True)
            done.append(channel * torch.rsqrt(channel.square().mean((1, 2), keepdim=True) + 1e-3))
        return torch.stack(done, 3).permute(0, 3, 1, 2).to(x.dtype)


class Abs(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class ImageNet(Classifier):
    """Table S1, or the plus recipe's fast network. The logit of class K+1 is fixed at 0, so there are K outputs."""

    def __init__(self, classes: int, size: str = "small", instance_norm: bool = False, whiten: bool = False) -> None:
        super().__init__()
        self.spec = {"kind": "image", "classes": classes, "size": size}
        self.spec |= {"instance_norm": instance_norm, "whiten": whiten}
        layers: list[nn.Module] = [InstanceNorm() if instance_norm else nn.Identity()]
        layers = [nn.Sequential(*layers, Whiten())] if whiten else layers
        if size == "fast":
            # The absolute value makes light on dark and dark on light the same from the start.
            layers += [nn.Conv2d(3, 16, 3, padding=1, bias=False), Abs(), nn.BatchNorm2d(16)]
            for before, after, kernel in ((16, 48, 4), (48, 96, 3), (96, 192, 3)):
                layers += [*conv(before, after, kernel, 1, stride=2), nn.ReLU(True)]
                layers += [*conv(after, after, 3, 1), nn.ReLU(True)]
            self.extractor, self.hidden = Stack(*layers, nn.AvgPool2d(4)), nn.Identity()
            self.output = Stack(nn.Linear(192, classes))
            self.widths = {"maps": 192, "hidden": 192, "logits": classes}
            return
        a, b, k, width = {"small": (32, 64, 3, 500), "large": (96, 192, 5, 2048)}[size]
        # The table has leaky ReLU before the pooling. The two commute, and this order touches less data.
        self.extractor = Stack(
            *layers,
            *conv(3, a, 3, 1), leaky(), *conv(a, a, 3, 1), leaky(), *conv(a, a, 5, 0),
            nn.MaxPool2d(2), leaky(), Noise(),
            *conv(a, b, k, k // 2), leaky(), *conv(b, b, k, k // 2), leaky(), *conv(b, b, 5, 0),
            nn.MaxPool2d(2), leaky(), Noise(),
        )  # fmt: skip
        self.widths = {"maps": b * 5 * 5, "hidden": width, "logits": classes}
        self.hidden = Stack(nn.Linear(self.widths["maps"], width), leaky())
        self.output = Stack(nn.Linear(width, classes, bias=False), nn.BatchNorm1d(classes))

    def prepare(self, batch: Tensor) -> Tensor:
        return batch.contiguous().permute(0, 3, 1, 2) / 127.5 - 1


def domain_discriminator(width: int) -> nn.Module:
    """Table S2, up to the logit."""
    return Stack(nn.Linear(width, 500), nn.ReLU(), nn.Linear(500, 100), nn.ReLU(), nn.Linear(100, 1))


class ToMaps(nn.Module):
    """Vectors to channels-last maps of 512 channels, without a copy."""

    def forward(self, x: Tensor) -> Tensor:
        side = math.isqrt(x.shape[1] // 512)
        return x.view(-1, side, side, 512).permute(0, 3, 1, 2)


def as_dcgan[Module: nn.Module](net: Module) -> Module:
    """DCGAN's initial weights. With torch's own, a short pretraining ends with little but a checker pattern."""
    for weight in net.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.02)
    return net


def generator(size: str) -> nn.Module:
    """Table S3 (small) or S4 (large): noise of length 100 to a 32 x 32 image."""
    large = size == "large"
    dense, k, channels = (2048, 5, (512, 256, 128, 64)) if large else (8192, 3, (512, 256, 128))
    activation = nn.ReLU if large else leaky
    layers = [nn.Linear(100, dense, bias=False), nn.BatchNorm1d(dense), activation(), ToMaps()]
    for before, after in itertools.pairwise(channels):
        layers += [nn.ConvTranspose2d(before, after, k, 2, k // 2, 1, bias=False)]
        layers += [nn.BatchNorm2d(after), activation()]
    net = Stack(*layers, nn.ConvTranspose2d(channels[-1], 3, k, 2, k // 2, 1), nn.Tanh())
    return as_dcgan(net) if large else net


def image_discriminator() -> nn.Module:
    """Table S5, up to the logit. Used only to pretrain the large generator."""
    layers = [nn.Conv2d(3, 64, 5, 2, 2), leaky()]
    for before, after in itertools.pairwise((64, 128, 256, 512)):
        layers += [*conv(before, after, 5, 2, stride=2), leaky()]
    return as_dcgan(Stack(*layers, nn.Flatten(), nn.Linear(512 * 2 * 2, 1)))


# ---------------------------------------------------------------------------------------------
# Losses (equation numbers are GADA's)
# ---------------------------------------------------------------------------------------------


def entropy(logits: Tensor) -> Tensor:
    """Eq. 8."""
    log_p = logits.log_softmax(1)
    return -(log_p.exp() * log_p).sum(1).mean()


def kl(reference: Tensor, logits: Tensor) -> Tensor:
    """KL(reference || logits), both given as logits. The reference gets no gradient."""
    log_p = reference.detach().log_softmax(1)
    return F.kl_div(logits.log_softmax(1), log_p, reduction="batchmean", log_target=True)


def unit(v: Tensor) -> Tensor:
    """Each sample at L2 norm 1. Dividing by its peak first keeps tiny gradients from underflowing."""
    v = v / v.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
    return v / v.square().sum((1, 2, 3), keepdim=True).sqrt().clamp_min(1.0)


def vat_perturbation(net: nn.Module, x: Tensor, logits: Tensor, radius: float) -> Tensor:
    """The r of Eq. 9, by one power iteration.

    The probe is a quarter of the radius in every precision. The usual 1e-6 is lost when it is
    added to a bf16 input, and nearly so in fp32.
    """
    direction = unit(torch.rand_like(x, dtype=torch.float32) - 0.5)
    probe = (x + radius / 4 * direction).to(x.dtype).requires_grad_()
    with frozen_statistics(net):
        (gradient,) = torch.autograd.grad(kl(logits, net(probe)), probe)
    return radius * unit(gradient.float() + 1e-30 * direction)  # a saturated sample has no gradient


def vat(net: nn.Module, x: Tensor, logits: Tensor, radius: float) -> Tensor:
    """Eq. 9, where `logits` is net(x)."""
    r = vat_perturbation(net, x, logits, radius)
    with frozen_statistics(net):
        return kl(logits, net((x + r).to(x.dtype)))


# ---------------------------------------------------------------------------------------------
# Optimisation
# ---------------------------------------------------------------------------------------------


def rate(lr: float, device: torch.device) -> Tensor | float:
    """A learning rate that a schedule can change. A CUDA graph would freeze a plain number."""
    return torch.tensor(lr, device=device) if device.type == "cuda" else lr


def adam(parameters: Iterable[Tensor], lr: float, beta1: float = 0.5) -> torch.optim.Optimizer:
    parameters = list(parameters)
    device = parameters[0].device
    return torch.optim.Adam(parameters, rate(lr, device), (beta1, 0.999), fused=True, capturable=device.type == "cuda")


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each update made nearly orthogonal (Jordan et al. 2024), for convolutions."""

    def __init__(self, filters: list[nn.Parameter], lr: float, dtype: torch.dtype) -> None:
        super().__init__(filters, {"lr": rate(lr, filters[0].device)})
        self.dtype = dtype
        self.state.update({weight: {"momentum": torch.zeros_like(weight)} for weight in filters})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            direction = weight.grad.lerp(self.state[weight]["momentum"].lerp_(weight.grad, 0.1), 0.9)
            x = F.normalize(direction.flatten(), dim=0).view(len(weight), -1).to(self.dtype)
            for _ in range(5):  # Newton-Schulz iterations push every singular value towards 1
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weight.sub_(weight.mul(0.05).add_(x.view(weight.shape)).mul_(group["lr"]))  # with weight decay


def optimizers(
    net: nn.Module, lr: float, beta1: float, muon: bool, dtype: torch.dtype
) -> dict[str, torch.optim.Optimizer]:
    """Adam; with `muon`, every convolution after the first gets Muon at eight times the rate."""
    filters = [weight for weight in net.parameters() if muon and weight.ndim == 4][1:]
    rest = [weight for weight in net.parameters() if all(weight is not other for other in filters)]
    return {"adam": adam(rest, lr, beta1)} | ({"muon": Muon(filters, 8 * lr, dtype)} if muon else {})


def schedule(these: Iterable[torch.optim.Optimizer], done: int, total: int) -> None:
    """One cycle: up over the first twentieth of the steps, then linearly down to zero."""
    for group in (group for optimizer in these for group in optimizer.param_groups):
        if "peak" not in group:
            group["peak"] = float(group["lr"])
        lr = group["peak"] * min(1, 20 * (done + 1) / total, (1 - done / total) / 0.95)
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


def backward(loss: Tensor, net: nn.Module, retain_graph: bool = False) -> None:
    """Fresh gradients of `loss` for this network's parameters, and no work for any others."""
    net.zero_grad()
    loss.backward(inputs=list(net.parameters()), retain_graph=retain_graph)


class Average(nn.Module):
    """An exponential moving average of a network's weights, in fp32.

    The decay rises to 0.998 as (1 + t) / (10 + t), so that short runs forget their start.
    Take the network from `calibrated`: averaged weights need their own batch-norm statistics.
    """

    updates: Tensor

    def __init__(self, net: Classifier) -> None:
        super().__init__()
        self.net = copy.deepcopy(net).requires_grad_(False).eval()
        self.register_buffer("updates", torch.zeros((), device=next(net.parameters()).device))
        self.calibrated_at = -1

    @torch.no_grad()
    def update(self, net: nn.Module) -> None:
        weight = (9 / (10 + self.updates)).clamp_min(1 - 0.998)
        for mean, current in zip(self.net.parameters(), net.parameters(), strict=True):
            mean.lerp_(current, weight)
        self.updates += 1

    @torch.no_grad()
    def calibrated(self, batches: Iterable[Tensor]) -> Classifier:
        """`net`, with batch-norm statistics from `batches` unless it has had them since the last update."""
        if self.calibrated_at != int(self.updates):
            for layer in batch_norms(quick_eval(self.net)):  # dropout and noise are off, as they are in use
                layer.reset_running_stats()
                layer.train().momentum = None  # a plain mean over the batches
            for batch in batches:
                self.net(self.net.prepare(batch.to(self.updates.device)))
            self.calibrated_at = int(self.updates)
        return self.net.eval()


# ---------------------------------------------------------------------------------------------
# Inference
# ---------------------------------------------------------------------------------------------


class Examples(Protocol):
    """Yields batches of windows with the index of the example that each belongs to."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]: ...


@torch.no_grad()
def infer(net: Classifier, examples: Examples) -> dict[str, Tensor]:
    """Class probabilities of each example, averaged over its windows, always in fp32.

    `features` is the last hidden layer of at most 1,000 examples, and `shown` says which.
    """
    training, device = net.training, next(net.parameters()).device
    total = torch.zeros(len(examples), net.spec["classes"])
    shown = torch.arange(0, len(examples), math.ceil(len(examples) / 1000))
    features: dict[int, Tensor] = {}
    net.eval()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch, owner in examples:
            taps = net.taps(net.prepare(batch.to(device)))
            total.index_add_(0, owner, taps.logits.softmax(1).cpu())
            wanted = torch.isin(owner, shown)
            features.update(zip(owner[wanted].tolist(), taps.hidden.cpu()[wanted], strict=True))
    net.train(training)
    probabilities = total / total.sum(1, keepdim=True)
    return {"probabilities": probabilities, "features": torch.stack([*features.values()]), "shown": shown}


def evaluate(net: Classifier, splits: Mapping[str, Examples]) -> dict[str, dict[str, Tensor]]:
    return {name: infer(net, examples) for name, examples in splits.items()}


def export(net: Classifier) -> dict[str, Any]:
    """The part of model.pt that describes the network."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in net.state_dict().items()}
    return {"architecture": net.spec, "weights": weights}


def restore(saved: Mapping[str, Any]) -> Classifier:
    """The network of a loaded model.pt, on the CPU, in eval mode."""
    spec = dict(saved["architecture"])
    net = {"audio": AudioNet, "image": ImageNet}[spec.pop("kind")](**spec)
    net.load_state_dict(saved["weights"])
    return place(net, torch.device("cpu")).eval()
