"""Everything between the disk and tensors. Never builds a network.

Sections: errors and flags, examples and batches, augmentation, reading one file, the feature
cache, finding the user's files, downloads, audio tasks, image tasks, scores, the run folder.
"""

import argparse
import collections
import contextlib
import csv
import dataclasses
import functools
import hashlib
import http.client
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import os
import pickle
import platform
import re
import shutil
import signal
import sys
import time
import unicodedata
import urllib.request
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import filelock
import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from tqdm import tqdm

type Outputs = Mapping[str, Mapping[str, Tensor]]  # models.evaluate: split name -> models.infer


# ---------------------------------------------------------------------------------------------
# Errors and flags
# ---------------------------------------------------------------------------------------------


class InputError(Exception):
    """Something that the user can put right. Scripts print it without a traceback."""


@contextlib.contextmanager
def clean_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may be in any script
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(title: str, total: int, **options: Any) -> tqdm:
    """A bar with the time left, which a log file gets only now and then."""
    return tqdm(desc=title, total=total, mininterval=0.5 if sys.stderr.isatty() else 10, **options)


def listing(title: str, items: Iterable[object]) -> str:
    return "\n  ".join([f"{title}:", *map(str, items)])


def at_least(low: float, kind: type = int, at_most: float = 1e12) -> Callable[[str], Any]:
    """An argparse type for a number in a range."""

    def parse(text: str) -> Any:
        if not low <= kind(text) <= at_most:
            raise argparse.ArgumentTypeError(f"must be between {low:g} and {at_most:g}, not {text}")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


WEIGHT, RATE, SHARE = at_least(0, float), at_least(1e-12, float), at_least(0, float, 1)
SWITCH = argparse.BooleanOptionalAction
LOCATIONS = ("source", "target", "target_test", "data_dir", "init")
NOT_SETTINGS = (*LOCATIONS, "out", "device", "cuda_graphs", "eval_every", "save_every", "variant")


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {name} is not available here. Use cpu, cuda, cuda:N or mps.") from None


def flags(description: str | None, tasks: Sequence[str] = ()) -> argparse.ArgumentParser:
    """The flags that the training scripts share. With `tasks`, also those that choose the data."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    if tasks:
        add = parser.add_argument_group("data").add_argument
        add("--task", choices=tasks, help="default: demo, which is synthetic and needs no download")
        add("--source", metavar="DIR", help="your labelled files: one folder for each class, or a list")
        add("--target", metavar="DIR", help="your unlabelled files, at any depth, or a list")
        add("--target_test", metavar="DIR", help="labelled target files, used only to score")
        add("--validate", action="store_true", help="score on a held-out part of the task's training data")
        add("--recipe", choices=["paper", "plus"], default="paper", help="plus is more accurate and faster")
    add = parser.add_argument_group("run").add_argument
    add("--steps", type=at_least(1), help="updates of the classifier or extractor")
    add("--batch_size", type=at_least(2, at_most=65536), help="examples from each domain in a step")
    add("--lr", type=RATE, help="learning rate")
    add("--seed", type=at_least(0), default=0)
    add("--out", metavar="RUN", help="default: runs/<task>/<variant>/seed<k>")
    add("--data_dir", metavar="DIR", default="datasets", help="downloads and the feature cache")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps; default: the best available")
    add("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="auto: bf16 where native")
    add("--cuda_graphs", action=SWITCH, default=False, help="replay each step as one CUDA graph (experimental)")
    add("--eval_every", type=at_least(1), metavar="STEPS", help="default: a tenth of the run, and at least 25")
    add("--save_every", type=WEIGHT, default=20, metavar="SECONDS", help="between checkpoints (default: 20)")
    return parser


def parse(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    defaults: Callable[[argparse.Namespace], dict[str, Any]],
) -> argparse.Namespace:
    """Parse twice, because defaults depend on the task, method and recipe. Adds `variant`."""
    args = parser.parse_args(argv)
    if "task" in args:
        own = args.source or args.target or args.target_test
        if own and not (args.source and args.target):
            parser.error("your own data needs both --source and --target")
        if own and (args.task or args.validate):
            parser.error("--task and --validate are for the built-in tasks, not for --source and --target")
        args.task = args.task or ("own" if own else "demo")
        parser.set_defaults(task=args.task)
    parser.set_defaults(**defaults(args))
    args = parser.parse_args(argv)
    parts = [args.method] + ["plus"] * (getattr(args, "recipe", "") == "plus")
    for name, value in sorted(settings_of(args).items()):
        if name not in ("task", "method", "recipe", "seed") and value != parser.get_default(name):
            word = {True: name, False: f"no_{name}"}[value] if isinstance(value, bool) else f"{name}{value}"
            parts.append(word.removesuffix(".0"))
    args.variant = "-".join(parts)
    return args


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that decide a run's result."""
    return {name: value for name, value in vars(args).items() if name not in NOT_SETTINGS}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


# ---------------------------------------------------------------------------------------------
# Examples and batches
# ---------------------------------------------------------------------------------------------


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples in compact form. Each is a run of `rows`, which may be mapped from the cache.

    An image is one uint8 row (32, 32, 3). A recording is many float16 rows of 64 mel bands, and a
    network sees it through windows of `frames` rows.
    """

    rows: Tensor
    starts: Tensor
    lengths: Tensor
    labels: Tensor  # -1 where unknown
    devices: np.ndarray  # the name of each example's recording device, or ""
    frames: int | None = None
    content: str = ""  # a digest of the rows

    @staticmethod
    def of(rows: Tensor, lengths: Tensor | None = None) -> "Split":
        lengths = torch.ones(len(rows), dtype=torch.long) if lengths is None else lengths
        unknown = torch.full_like(lengths, -1)
        return Split(rows, lengths.cumsum(0) - lengths, lengths, unknown, np.full(len(lengths), ""))

    def tagged(self, labels: Any = None, devices: Any = None, frames: int | None = None) -> "Split":
        return dataclasses.replace(
            self,
            labels=self.labels if labels is None else torch.as_tensor(labels, dtype=torch.long),
            devices=self.devices if devices is None else np.asarray(devices),
            frames=frames or self.frames,
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Any) -> "Split":
        i = torch.as_tensor(np.arange(len(self))[np.asarray(chosen)])
        fields = {name: getattr(self, name)[i] for name in ("starts", "lengths", "labels")}
        return dataclasses.replace(self, devices=self.devices[i.numpy()], **fields)

    def sample(self, limit: int) -> "Split":
        """At most `limit` examples, the same ones every time."""
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:limit])]

    def cut(self, index: Tensor, offsets: Tensor) -> Tensor:
        """Examples `index` from row `offsets` on. A recording that runs out starts again."""
        if self.frames is None:
            return self.rows[self.starts[index]]
        frame = offsets[:, None] + torch.arange(self.frames, device=index.device)
        return F.embedding(self.starts[index, None] + frame % self.lengths[index, None], self.rows)

    def windows(self) -> tuple[Tensor, Tensor]:
        """The example and offset of each window in a tiling that covers every example whole."""
        frames = self.frames or 1
        counts = (self.lengths + frames - 1) // frames
        index = torch.repeat_interleave(counts)
        nth = torch.arange(len(index)) - (counts.cumsum(0) - counts)[index]
        return index, nth * (self.lengths - frames).clamp_min(0)[index] // (counts - 1).clamp_min(1)[index]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        index, offsets = self.windows()
        size = 32 if self.frames else 128
        for some, their_offsets in zip(index.split(size), offsets.split(size), strict=True):
            yield self.cut(some, their_offsets), some

    def random_batches(self, count: int, size: int) -> Iterator[Tensor]:
        """Windows in a fixed random order that leaves training's random numbers alone."""
        index, offsets = self.windows()
        order = np.resize(np.random.default_rng(0).permutation(len(index)), (count, size))
        for chosen in torch.from_numpy(order[: math.ceil(len(index) / size)]):
            yield self.cut(index[chosen], offsets[chosen])


class Sampler:
    """Training batches by random index, from data kept on the device where it fits."""

    def __init__(self, split: Split, device: torch.device) -> None:
        room = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else 1 << 30
        self.device, self.home = device, device if split.rows.nbytes < room else torch.device("cpu")
        self.on_gpu = self.home.type == "cuda"
        moved = {name: getattr(split, name).to(self.home) for name in ("rows", "starts", "lengths", "labels")}
        self.split = dataclasses.replace(split, **moved)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Examples and labels. A long recording gives a window from anywhere in it."""
        index = offsets = torch.randint(len(self.split), (count,), device=self.home)
        if self.split.frames:
            choices = (self.split.lengths[index] - self.split.frames).clamp_min(0) + 1
            offsets = torch.randint(1 << 40, (count,), device=self.home) % choices
        return self.split.cut(index, offsets).to(self.device), self.split.labels[index].to(self.device)


@dataclasses.dataclass
class Task:
    """`load_task` strips the labels from `target`. Those of `target_test` only score."""

    name: str
    classes: list[str]
    source: Split
    target: Split
    source_test: Split | None
    target_test: Split | None
    source_validation: Split | None = None
    target_files: list[str] = dataclasses.field(default_factory=list)  # own data only
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)  # own data only
    reads_files: bool = True  # false for features whose standardisation is unknown

    @property
    def kind(self) -> str:
        return "audio" if self.source.frames else "image"

    def scored(self) -> dict[str, Split]:
        """What a finished model is run on."""
        target = self.target if self.target_files else self.target.sample(2000)
        splits = {"source_test": self.source_test, "target_test": self.target_test, "target": target}
        return {name: split for name, split in splits.items() if split}

    def probe(self) -> dict[str, Split]:
        """A fixed sample of `scored`, for the evaluations along the way."""
        limits = {"source_test": 500, "target_test": 1000, "target": 500}
        return {name: split.sample(limits[name]) for name, split in self.scored().items()}

    def summary(self) -> str:
        splits = {"source": self.source, "source test": self.source_test, "target test": self.target_test}
        counts = {title: split.labels.bincount(minlength=len(self.classes)) for title, split in splits.items() if split}
        width = max(map(len, [*self.classes, "class"]))
        lines = ["class".ljust(width) + "".join(f"{title:>13}" for title in counts)]
        for k, name in enumerate(self.classes):
            lines.append(name.ljust(width) + "".join(f"{int(count[k]):>13}" for count in counts.values()))
        devices = collections.Counter(self.target.devices[self.target.devices != ""].tolist())
        detail = ", ".join(f"device {name}: {count}" for name, count in sorted(devices.items()))
        return "\n".join([*lines, f"target: {len(self.target)} unlabelled" + (f" ({detail})" if detail else "")])


def hold_out(split: Split) -> tuple[Split, Split]:
    """The rest, and a tenth of each class that has at least three examples."""
    held, rng = np.zeros(len(split), bool), np.random.default_rng(0)
    for label in split.labels.unique():
        members = np.flatnonzero((split.labels == label).numpy())
        held[rng.permutation(members)[: max(len(members) >= 3, round(len(members) / 10))]] = True
    return split[~held], split[held]


def load_task(args: argparse.Namespace, kind: str) -> Task:
    root = Path(args.data_dir).absolute()
    if args.task == "own":
        task = own_task(args, kind)
    elif kind == "image":
        task = image_task(args.task, root)
    elif args.task == "esc10":
        task = esc10(root, args.fold, args.seed if args.validate else None)
    elif args.task == "demo":
        task = demo_scenes(root)
    else:
        task = released_features(root) if args.released else dcase(args.task, root)
    if args.validate and args.task != "esc10":
        # Rows are picked by number alone, so MNIST and the MNIST-M made from it lose the same ones.
        held = np.random.default_rng(0).random(max(len(task.source), len(task.target))) < 0.1
        source, target = held[: len(task.source)], held[: len(task.target)]
        task.source_test, task.target_test = task.source[source], task.target[target]
        task.source, task.target = task.source[~source], task.target[~target]
    task.target = task.target.tagged(labels=[-1] * len(task.target))
    return task


def band_statistics(split: Split) -> tuple[Tensor, Tensor, Tensor]:
    """Each mel band's mean and deviation, and the covariance of the windows' mean spectra."""
    moments = [torch.var_mean(batch.float(), 1, correction=0) for batch, _ in split.sample(20_000)]
    variances, spectra = (torch.cat(parts) for parts in zip(*moments, strict=True))
    covariance = spectra.T.cov(correction=0)
    return spectra.mean(0), (variances.mean(0) + covariance.diag()).sqrt().clamp_min(0.1), covariance


# ---------------------------------------------------------------------------------------------
# Augmentation, for the plus recipe: a batch at a time, on its device, different for each example
# ---------------------------------------------------------------------------------------------


def uniform(batch: Tensor, low: float, high: float) -> Tensor:
    """One random number for each example."""
    return batch.new_empty(len(batch), 1, 1, 1).uniform_(low, high)


def augment_images(x: Tensor, recolour: float) -> Tensor:
    """Warp images (n, 3, 32, 32) in [-1, 1], and give a share `recolour` of them a random look."""
    n, device = len(x), x.device

    def field(side: int, channels: int = 3) -> Tensor:
        """Smooth noise, of a random strength for each image."""
        coarse = uniform(x, -1, 1) * torch.randn(n, channels, side, side, device=device)
        return F.interpolate(coarse, 32, mode="bilinear", align_corners=True)

    def contrast(images: Tensor) -> Tensor:
        return images.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3

    warp = torch.eye(2, 3, device=device) + 0.1 * torch.randn(n, 2, 3, device=device)
    grid = F.affine_grid(warp * uniform(x, -0.15, 0.15)[:, 0].exp(), list(x.shape), align_corners=False)
    x = F.grid_sample(x, grid, "nearest", "border", align_corners=False)  # nearest keeps faint edges sharp

    # RandConv (Xu et al. 2021): a random 3 x 3 colour filter for each image, at a random contrast.
    filters = torch.randn(3 * n, 3, 3, 3, device=device) / 6
    filters[..., 1, 1] += torch.randn(3 * n, 3, device=device)
    y = F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate").reshape(1, 3 * n, 34, 34), filters, groups=n).view(x.shape)
    y = y - y.mean((2, 3), keepdim=True)
    y = y * (contrast(x - x.mean((1, 2, 3), keepdim=True)) / contrast(y) * uniform(x, -1.1, 0.3).exp())
    y = y * (1 + 1.5 * field(4))  # uneven light, which may invert a part of the image
    clutter = 0.6 * field(4) + 0.3 * field(12, 1) + 0.2 * uniform(x, -1, 1) * torch.randn_like(y)
    y = (y + contrast(y) * clutter + x.new_empty(n, 3, 1, 1).uniform_(-0.3, 0.3)).clamp(-1, 1)
    return torch.where(uniform(x, 0, 1) < recolour, y, x).contiguous(memory_format=torch.channels_last)


def augment_clips(x: Tensor, mean: Tensor, std: Tensor, crop: bool) -> Tensor:
    """Clips (n, 1, 64, frames), standardised by `mean` and `std`, as if through random devices."""
    n, frames, device = len(x), x.shape[3], x.device
    mean, std, band = mean[:, None], std[:, None], torch.arange(BANDS, device=device)[:, None]
    time = torch.arange(frames * 3 // 5 if crop else frames, device=device)
    moments = (uniform(x, 0, frames) + time * uniform(x, -0.15, 0.15).exp()).long() % frames
    x = x.gather(3, moments.expand(-1, -1, BANDS, -1)) * std + mean  # shift and stretch in time
    x = x.gather(2, (band + uniform(x, -2, 2).round().long()).clamp(0, BANDS - 1).expand_as(x))  # pitch
    curve = F.interpolate(torch.randn(n, 1, 8, 1, device=device), (BANDS, 1), mode="bilinear", align_corners=True)
    low_pass = (uniform(x, 0, 1) < 0.3) * (band - BANDS * uniform(x, 0.45, 1)).clamp(0, 8)
    x = x + (0.5 * curve + uniform(x, -1, 1) - low_pass)  # equaliser, gain, and a lost top end
    x = torch.logaddexp(x, mean.mean() + uniform(x, -5, 1) + 0.2 * torch.randn_like(x[0]))  # a noise floor
    return (x - mean) * (((band - uniform(x, 0, BANDS)).abs() > uniform(x, 0, 8)) / std)  # a band mask


# ---------------------------------------------------------------------------------------------
# Reading one file
# ---------------------------------------------------------------------------------------------

SAMPLE_RATE, HOP, BANDS = 44100, 1024, 64
LOG_FLOOR = 1e-5  # about the level of 16-bit rounding noise, which any real microphone exceeds
MIN_FRAMES, MAX_FRAMES = 187, 431  # the least that the extractor accepts, and the paper's 10 s
MAX_HOURS, MAX_PIXELS = 24, 256_000_000
PREPROCESSING: dict[str, dict[str, Any]] = {
    "audio": {"kind": "audio", "sample_rate": SAMPLE_RATE, "hop": HOP, "bands": BANDS, "floor": LOG_FLOOR},
    "image": {"kind": "image", "side": 32},
}


@functools.cache
def front_end(rate: int) -> tuple[np.ndarray, int, Any]:
    """Window, FFT size and mel filters.

    At other rates than 44.1 kHz the window keeps its duration and the filters their frequencies,
    which gives nearly the features of the resampled file without running a resampler.
    """
    import scipy.fft
    import scipy.sparse

    length = 2 * max(1, round(HOP * rate / SAMPLE_RATE))
    size = scipy.fft.next_fast_len(length, real=True)
    hertz = np.fft.rfftfreq(size, 1 / rate)
    edges = 700 * (np.geomspace(1, 1 + SAMPLE_RATE / 2 / 700, BANDS + 2) - 1)  # the HTK mel scale
    filters = np.stack([np.interp(hertz, edges[b : b + 3], [0, 1, 0]) for b in range(BANDS)])
    filters *= 2 / (edges[2:] - edges[:-2])[:, None] * (2 * HOP / size)  # Slaney's area normalisation
    return np.hamming(length + 1)[:-1].astype(np.float32), size, scipy.sparse.csr_array(filters, dtype="f4")


def log_mel(blocks: Iterable[np.ndarray], rate: int = SAMPLE_RATE) -> np.ndarray:
    """Consecutive blocks of mono samples, to float16 log-mel magnitudes (frames, 64)."""
    import scipy.fft

    window, size, filters = front_end(rate)
    hop, pieces = len(window) // 2, []

    def transform(samples: np.ndarray) -> np.ndarray:
        """Consume whole frames and return the samples that the next frame still needs."""
        frames = np.lib.stride_tricks.sliding_window_view(samples, len(window))[::hop]
        mel = filters @ np.abs(scipy.fft.rfft(frames * window, size)).T
        pieces.append(np.log(np.maximum(mel.T, LOG_FLOOR)).astype(np.float16))
        return samples[len(frames) * hop :]

    blocks = (block.astype(np.float32, copy=False) for block in blocks)
    pending = np.pad(next(blocks), (hop, 0), "reflect")
    for block in blocks:
        pending = np.concatenate([transform(pending), block])
    transform(np.pad(pending, (0, hop), "reflect"))
    return np.concatenate(pieces)


def read_audio(path: Path) -> np.ndarray:
    def mono(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
        while len(block := file.read(max(1 << 17, file.samplerate), "float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise ValueError("it has samples that are not finite")
            yield np.einsum("ij->i", block) / file.channels

    with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
        if file.frames >= 1 << 62:  # as when FLAC is written to a pipe
            raise ValueError("its header does not give its length, so it needs re-encoding")
        if file.frames > MAX_HOURS * 3600 * file.samplerate:
            raise ValueError(f"its header says that it is longer than the limit of {MAX_HOURS} hours")
        blocks = mono(file)
        if (first := next(blocks, None)) is None:
            raise ValueError("it has no samples")
        return log_mel(itertools.chain([first], blocks), file.samplerate)


def to_8_bits(image: Image.Image) -> Image.Image:
    """A 16-bit, 32-bit or float image, which Pillow would clip at 255. Filters may overshoot a range a little."""
    values = np.asarray(image, np.float32)
    low, peak = values.min(), values.max()
    white = 65535 if image.mode.startswith("I;16") or peak > 1.25 * 255 else 255 if peak > 1.25 else 1
    if not (low >= -0.25 * white and peak <= 1.25 * white):
        raise ValueError("its values are outside 0..1, 0..255 and 0..65535")
    if white > 1 and 0 < peak < white / 16:
        raise ValueError(
            f"its values run from {low:g} to {peak:g}, which would be nearly black on a scale to {white}."
            " Data of 12 bits or fewer needs rescaling to the full range"
        )
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def read_image(path: Path) -> np.ndarray:
    """(1, 32, 32, 3) uint8: upright, on white where transparent, squeezed to a square."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below the largest phone cameras
    with Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is past the limit of {MAX_PIXELS:,} pixels")
        file.draft(None, (256, 256))  # JPEG can skip the detail that 32 x 32 cannot show
        ImageOps.exif_transpose(file, in_place=True)
        image = to_8_bits(file) if file.mode[0] in "IF" else file
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize((32, 32), Image.Resampling.BILINEAR))[None]


def read_file(path: str | Path, kind: str) -> np.ndarray:
    """The rows of one recording or image."""
    path = Path(path)
    try:
        return read_audio(path) if kind == "audio" else read_image(path)
    except Exception as error:  # decoders raise every type there is for a damaged file
        if path.suffix.lower() in UNSUPPORTED[kind]:
            advice = "wav or flac, for example with ffmpeg" if kind == "audio" else "PNG or JPEG"
            raise InputError(f"{path}: this format cannot be read; convert it to {advice}") from None
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(f"{path}: {reason}; replace or remove it") from None


def in_threads(function: Callable[[Any], np.ndarray], items: Sequence[Any]) -> Iterator[Any]:
    """`function` of each item in order, or its InputError. Decoders run without Python's lock."""

    def attempt(some: Sequence[Any]) -> list[Any]:
        results: list[Any] = []
        for item in some:
            try:
                results.append(function(item))
            except InputError as error:
                results.append(error)
        return results

    workers = min(8, torch.get_num_threads())
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(items), 32 * workers):
            share = [items[i : i + 8] for i in range(start, min(start + 32 * workers, len(items)), 8)]
            yield from itertools.chain.from_iterable(pool.map(attempt, share))


def join(examples: Sequence[np.ndarray], frames: int | None) -> Split:
    """Results of `read_file`, as a Split in memory."""
    lengths = torch.tensor([len(rows) for rows in examples])
    return Split.of(torch.from_numpy(np.concatenate(examples)), lengths).tagged(frames=frames)


# ---------------------------------------------------------------------------------------------
# The feature cache
# ---------------------------------------------------------------------------------------------


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a file whole or not at all. The caller makes sure that it is the only writer."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"could not write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def code_digest(*more: str) -> str:
    """Changes when this file or one of `more` is edited, so that no cache outlives its recipe."""
    return digest(*(Path(name).read_bytes() for name in (__file__, *more)))


def cached(
    root: Path, kind: str, items: Sequence[Any], make: Callable[[Any], np.ndarray], files: Sequence[Path]
) -> Split:
    """`make(item)` for each item, computed once and then mapped from disk.

    The file is a digest of the rows (16 bytes), each example's length (int64), then the rows.
    Its name changes with the items, the code, and the size and times of `files`.
    """
    dtype, shape = ("float16", (BANDS,)) if kind == "audio" else ("uint8", (32, 32, 3))
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]
    name = digest(kind, items)
    path = root / "cache" / f"{name}-{digest(stamps, PREPROCESSING[kind], code_digest())}.rows"
    header = 16 + 8 * len(items)
    path.parent.mkdir(parents=True, exist_ok=True)

    def lengths_on_disk() -> np.ndarray:
        return np.fromfile(path, np.int64, len(items), offset=16)

    with filelock.FileLock(path.with_name(f"{name}.lock")):
        row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        size = path.stat().st_size if path.exists() else 0
        if size <= header or size != header + lengths_on_disk().sum() * row_bytes:
            for stale in path.parent.glob(f"*{name}-*"):
                stale.unlink()
            with atomic(path) as file:
                file.seek(header)
                lengths, problems, content = [], [], hashlib.sha256()
                for rows in progress("reading", len(items), iterable=in_threads(make, items), leave=False, delay=1):
                    if isinstance(rows, InputError):
                        problems.append(rows)
                    elif not problems:
                        file.write(rows.tobytes())
                        content.update(rows.tobytes())
                        lengths.append(len(rows))
                if problems:
                    raise InputError(listing(f"{len(problems)} file(s) cannot be read", problems))
                file.seek(0)
                file.write(content.digest()[:16] + np.array(lengths, np.int64).tobytes())
        with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory
            mapped = torch.from_numpy(np.memmap(path, dtype, "r", header).reshape(-1, *shape))
        split = Split.of(mapped, torch.from_numpy(lengths_on_disk()))
        return dataclasses.replace(split, content=np.fromfile(path, np.uint8, 16).tobytes().hex())


def read_files(root: Path, kind: str, files: Sequence[Path]) -> Split:
    return cached(root, kind, files, lambda path: read_file(path, kind), files)


# ---------------------------------------------------------------------------------------------
# Finding the user's files
# ---------------------------------------------------------------------------------------------

# Formats that users bring and the libraries cannot read. They are reported, never skipped.
UNSUPPORTED = {
    "audio": {".m4a", ".aac", ".wma", ".amr", ".3gp", ".mp4", ".webm", ".ape", ".wv", ".alac", ".ac3"},
    "image": {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr"},
}
LABEL_COLUMNS = ("label", "scene_label", "class", "category", "labels", "class_name", "target")
DEVICE_COLUMNS = ("device", "source_label")
DCASE_DEVICE = re.compile(r"[a-z_]+-[a-z]+(?:-\d+){2,3}-([abc]|s\d+)\.wav")


class NoFiles(InputError):
    """A text file that names no recording or image."""


class Entry(NamedTuple):
    path: Path
    label: str = ""
    device: str = ""


@functools.cache
def suffixes(kind: str) -> set[str]:
    if kind == "audio":
        names = {*soundfile.available_formats(), "aif", "aifc", "oga", "opus", "wave", "snd", "sph", "mp2"}
        return {f".{name.lower()}" for name in names} | UNSUPPORTED[kind]
    formats = Image.registered_extensions()
    pictures = set(Image.OPEN) - {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    return {suffix for suffix, name in formats.items() if name in pictures} | UNSUPPORTED[kind]


def is_media(name: str, kind: str) -> bool:
    return os.path.splitext(name)[1].lower() in suffixes(kind)


def nfc(text: str) -> str:
    """macOS and Linux spell accented names differently, and an old zip leaves names that are not UTF-8."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file below `folder` in name order, through links but not around a loop of them."""
    if folder.resolve() not in above:
        for entry in sorted(os.scandir(folder), key=lambda entry: nfc(entry.name)):
            if not is_clutter(entry.name):
                path = folder / entry.name
                yield from walk(path, (*above, folder.resolve())) if entry.is_dir() else [path]


def opens(path: Path, kind: str) -> bool:
    """Whether a file is of this kind, whatever its name."""
    with contextlib.suppress(InputError):
        return os.path.isfile(path) and read_file(path, kind) is not None
    return False


def find_files(folder: Path, kind: str) -> list[Path]:
    """The files of this kind below `folder`. Says what else it saw."""
    found: list[Path] = []
    skipped: list[Path] = []
    for path in walk(folder):
        wanted = is_media(path.name, kind) or (not path.suffix and opens(path, kind))
        (found if wanted else skipped).append(path)
    if not found:
        other, script = ("image", "gada.py") if kind == "audio" else ("audio", "wgan_asc.py")
        strays = [path for path in skipped if is_media(path.name, other)]
        hint = f" It has {other} files such as {strays[0]}, which are for {script}." if strays else ""
        raise InputError(f"{folder} has no {kind} files.{hint}")
    if skipped:
        print(f"{folder}: ignored {len(skipped)} non-{kind} file(s), such as {skipped[0].name}", file=sys.stderr)
    return found


def read_list(path: Path, kind: str, labelled: bool) -> list[Entry]:
    """A CSV or TSV of file and label, with or without a header. Every file in it must exist."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither a folder nor a list in UTF-8. Save lists as CSV UTF-8.") from None

    def table(delimiter: str) -> Iterator[list[str]]:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return ([cell.strip() for cell in row] for row in rows)

    def locate(cell: str) -> Path:
        # DCASE keeps its lists one folder below the folder that their paths start from.
        base = path.resolve().parents[1] if path.resolve().parent.name == "evaluation_setup" else path.parent
        spellings = [base / unicodedata.normalize(form, cell.replace("\\", "/")) for form in ("NFC", "NFD")]
        return next((file for file in [base / cell, *spellings] if os.path.isfile(file)), base / cell)

    def is_file(cell: str) -> bool:
        return is_media(cell, kind) or opens(locate(cell), kind)

    def fit(delimiter: str) -> tuple[int, int, int]:
        rows = list(itertools.islice(table(delimiter), 50))
        cells = [cell for row in rows for cell in row if is_file(cell)]
        return sum(os.path.isfile(locate(cell)) for cell in cells), len(cells), sum(map(len, rows))

    try:
        rows = [(line, row) for line, row in enumerate(table(max("\t,;", key=fit)), 1) if any(row)]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV or TSV list: {error}") from None
    first = next((i for i, (_, row) in enumerate(rows) if any(map(is_file, row))), None)
    if first is None:
        raise NoFiles(f"{path} lists no {kind} files.")
    cells, above = rows[first][1], [[cell.lower() for cell in row] for _, row in rows[:first]]
    file_column = next(i for i, cell in enumerate(cells) if is_file(cell))
    # The header is the last row above the files that names a column. Every row below it must be a file.
    headed = (i + 1 for i, row in enumerate(above) if {*row} & {*LABEL_COLUMNS, *DEVICE_COLUMNS})
    first = max(headed, default=first)
    header = above[first - 1] if first else []

    def column(*names: str) -> int | None:
        return next((header.index(name) for name in names if name in header), None)

    device_column, label_column = column(*DEVICE_COLUMNS), column(*LABEL_COLUMNS)
    width = len(header) if labelled and label_column is not None else sys.maxsize
    if label_column is None and labelled:
        used = {i for _, row in rows[first:] for i, cell in enumerate(row) if cell}
        others = sorted(used - {file_column, device_column})
        if len(others) != 1 and not (others and DCASE_DEVICE.search(cells[file_column])):
            raise InputError(f"{path} needs one column of labels beside the files, or a column headed 'label'.")
        label_column = others[0]

    entries: dict[Path, Entry] = {}
    problems = []
    for line, row in rows[first:]:
        name, label, device = (
            row[i] if i is not None and i < len(row) else "" for i in (file_column, label_column, device_column)
        )
        if any(is_clutter(part) for part in re.split(r"[/\\]", name)[-1:]):
            continue
        match = DCASE_DEVICE.search(name)
        entry = Entry(locate(name), nfc(label) if labelled else "", nfc(device) or (match[1] if match else ""))
        if any("\n" in cell for cell in row) and text.count('"') % 2:
            problems.append(f"line {line}: a quote is never closed")
        elif any(row[width:]):
            problems.append(f"line {line}: it has more cells than the header; quote a cell that holds a separator")
        elif not os.path.isfile(entry.path):
            problems.append(f"line {line}: {entry.path} does not exist" if name else f"line {line}: no file")
        elif labelled and not label:
            problems.append(f"line {line}: {name} has no label")
        elif entries.setdefault(entry.path, entry).label != entry.label:
            problems.append(f"line {line}: {name} is listed twice with different labels")
    if problems:
        more = [f"and {len(problems) - 50} more"] if len(problems) > 50 else []
        raise InputError(listing(f"{path} has {len(problems)} bad row(s)", problems[:50] + more))
    if not entries:
        raise NoFiles(f"{path} lists no {kind} files.")
    return sorted(entries.values(), key=lambda entry: [nfc(part) for part in entry.path.parts])


def find_entries(place: Path, kind: str, labelled: bool) -> list[Entry]:
    """The files of a list or a folder. In a labelled folder, the first-level folders are classes."""
    if not place.exists():
        raise InputError(f"{place} does not exist.")
    if not place.is_dir():
        return read_list(place, kind, labelled)
    files = find_files(place, kind)
    if not labelled:
        return [Entry(file) for file in files]
    if loose := [file for file in files if file.parent == place]:
        raise InputError(f"{place} needs one folder for each class, but {loose[0]} is in none of them.")
    entries = [Entry(file, nfc(file.parts[len(place.parts)])) for file in files]
    folders = {nfc(f.name) for f in place.iterdir() if f.is_dir() and not is_clutter(f.name)}
    if empty := sorted(folders - {entry.label for entry in entries}):
        raise InputError(listing(f"these class folders have no {kind} files", (place / name for name in empty)))
    return entries


def name_devices(target: list[Entry], classes: Sequence[str], place: Path | None) -> list[str]:
    """A list's device column, or else first-level folders, unless those are the classes.

    Levels count from `place` if that is a folder, and otherwise from the one that holds all the files.
    """
    if any(entry.device for entry in target):
        return [entry.device for entry in target]
    tops = [place] if place and place.is_dir() else [entry.path.parent for entry in target]
    depth = len(Path(os.path.commonpath([top.absolute() for top in tops])).parts)
    folders = [nfc((*entry.path.absolute().parent.parts[depth:], "")[0]) for entry in target]
    are_classes = {name.lower() for name in folders} & {name.lower() for name in classes}
    return [""] * len(target) if are_classes else folders


def own_task(args: argparse.Namespace, kind: str) -> Task:
    found: dict[str, list[Entry]] = {}
    splits: dict[str, Split] = {}
    problems = []
    for flag in ("source", "target", "target_test"):
        try:
            if place := getattr(args, flag):
                found[flag] = find_entries(Path(place), kind, labelled=flag != "target")
                splits[flag] = read_files(Path(args.data_dir), kind, [e.path.absolute() for e in found[flag]])
        except InputError as error:
            problems.append(f"--{flag}: {error}")
    classes = sorted({entry.label for entry in found.get("source", [])})
    if len(classes) == 1:
        problems.append(f"--source: {args.source} has one class, '{classes[0]}'. It needs at least two.")
    if classes and (unknown := {entry.label for entry in found.get("target_test", [])} - set(classes)):
        problems.append(listing("--target_test: these classes are not in the source", sorted(unknown)))
    if problems:
        raise InputError("\n".join(problems))
    if "target_test" in found:
        trained, tested = ({entry.path.resolve() for entry in found[flag]} for flag in ("source", "target_test"))
        if both := trained & tested:
            warn(f"{len(both)} file(s) of --target_test are also in --source, so target accuracy will be too high")

    frames = int(splits["source"].lengths.median().clamp(MIN_FRAMES, MAX_FRAMES)) if kind == "audio" else None
    number = {name: k for k, name in enumerate(classes)}
    devices = name_devices(found["target"], classes, Path(args.target))
    splits["target"] = splits["target"].tagged(devices=devices, frames=frames)
    known = set(devices)
    for flag in splits.keys() - {"target"}:
        above = Path(getattr(args, flag)).absolute().parent  # folders further up say nothing of a device
        inside = [(e.device, *Path(os.path.relpath(e.path, above)).parts[::-1]) for e in found[flag]]
        named = [device or next((p for p in map(nfc, parts) if p in known), "") for device, *parts in inside]
        labels = [number[entry.label] for entry in found[flag]]
        splits[flag] = splits[flag].tagged(labels, named if flag == "target_test" else None, frames)
    fingerprints = {
        flag: digest(split.content, split.labels.tolist(), split.devices.tolist(), classes)
        for flag, split in splits.items()
    }
    words = [re.sub(r"\W+", "_", Path(place).resolve().stem)[:24] for place in (args.source, args.target)]
    name = "-".join([*words, digest(*fingerprints.values())[:6]])
    source, source_test = hold_out(splits["source"])
    files = [str(entry.path) for entry in found["target"]]
    return Task(name, classes, source, splits["target"], source_test, splits.get("target_test"),
                target_files=files, fingerprints=fingerprints)  # fmt: skip


# ---------------------------------------------------------------------------------------------
# Downloads
# ---------------------------------------------------------------------------------------------


def md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()


def download(url: str, path: Path, checksum: str | None) -> None:
    """Fetch `url` unless `path` is there already. Only a whole, verified file gets that name."""
    if path.exists():
        if checksum and md5(path) != checksum:
            raise InputError(f"{path} is damaged (wrong md5). Delete it, or replace it from {url}")
        return
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with urllib.request.urlopen(url, timeout=60) as reply, partial.open("wb") as file:
            with tqdm.wrapattr(reply, "read", reply.length, desc=path.name[-30:]) as counted:
                shutil.copyfileobj(counted, file, 1 << 20)
            if reply.length:
                raise OSError("the connection closed early")
        if checksum and md5(partial) != checksum:
            raise OSError("wrong md5")
        partial.replace(path)
    except (OSError, http.client.HTTPException) as error:
        advice = f"Try again, or get it from {url} and put it in {path.parent}"
        raise InputError(f"could not download {path.name} ({error}). {advice}") from None
    finally:
        partial.unlink(missing_ok=True)


def unzip(archive: Path, folder: Path) -> None:
    try:
        shutil.unpack_archive(archive, folder, "zip")
    except (shutil.ReadError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{archive} is damaged ({error}). Delete it and run again.") from None


def by_hand(path: Path, where: str) -> Path:
    if not path.exists():
        raise InputError(f"{path.name} is missing from {path.parent}. Get it from {where} and put it there.")
    return path


def fetch_lock(root: Path) -> filelock.BaseFileLock:
    """Jobs that start together download once."""
    (root / "cache").mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(root / "cache" / "download.lock")


# ---------------------------------------------------------------------------------------------
# Audio tasks
# ---------------------------------------------------------------------------------------------

ZENODO = "https://zenodo.org/record"
ESC10_COMMIT = "553c8f1743b9dba6b282e1323c3ca8fa76923448"
ESC10_URL = f"https://github.com/karolpiczak/ESC-10/archive/{ESC10_COMMIT}.zip"
ESC10_DIGEST = "6fe56b669a297793"  # of the clips' md5s: GitHub does not promise stable archives
MICIRP_URL = (
    "https://raw.githubusercontent.com/fschmid56/cpjku_dcase23/2e20abaa64264f227c50696e5a43d4c706543ff4/datasets/dirs"
)
MICROPHONES = {
    "b": ("IR_Shure510C.wav", "c1770b0c91a96d279cfa3434e286ebb0"),
    "c": ("GEC_bigdynamic.wav", "e9a840ef8f3ee2be070b47c4f5ada53b"),
}
SCENES = "airport bus metro metro_station park public_square shopping_mall street_pedestrian street_traffic tram"
# Folder, Zenodo record, gigabytes, and the md5s of meta.zip, audio.1.zip, audio.2.zip and so on.
DCASE = {
    "tut2018": ("TUT-urban-acoustic-scenes-2018-mobile-development", 1228235, 11.3, """
        b557b6d5d620aa4f15564ab38f1594d4 d6f2671af84032b97f393354c124517d db8b3603af5d4e559869a592930a7620
        703bf73523a6ad1f40d4923cb8ba3ff0 18af04ab5d6f15a72c66f16bfec0ca07 a579efb032f209a7e77fe22e4808e9ca
        c2c56691047b3be3d98cb0ffd6858d9f e182e5300867f4ed4b580389cc5b931e"""),
    "tau2019": ("TAU-urban-acoustic-scenes-2019-mobile-development", 2589332, 18.7, """
        9b2e36283882bf24be9817465d1e86cd 6bf7607097b448745926994970260dbd 54f9966def3768297a028f757fd217d5
        1daa259ede9ab2b83246f49bd2f4e547 3a4c954dec030598ed5b9f0f2415024d 1f6b9e0b8c5699946466fe31fb795e68
        a857f69cbbeb56fcf123d5f0bc322786 adf9802b1f46f6ce5f9f668cd5be8a1b 97134c6cdacc856652368997202ef06f
        3caaed1a238354e9a885318e222fa77a 3bd9d1fe203111aa164d22707fbbc9f6 93f3dfbcdfce06d43cc3131ee712ba38"""),
    "tau2020": ("TAU-urban-acoustic-scenes-2020-mobile-development", 3819968, 27.4, """
        6eae9db553ce48e4ea246e34e50a3cf5 b1e85b8a908d3d6a6ab73268f385d5c8 4310a13cc2943d6ce3f70eba7ba4c784
        ed38956c4246abb56190c1e9b602b7b8 97ab8560056b6816808dedc044dcc023 b50f5e0bfed33cd8e52cb3e7f815c6cb
        fbf856a3a86fff7520549c899dc94372 0dbffe7b6e45564da649378723284062 bb6f77832bf0bd9f786f965beb251b2e
        a65596a5372eab10c78e08a0de797c9e 2ad595819ffa1d56d2de4c7ed43205a6 0ad29f7040a4e6a22cfd639b3a6738e5
        e5f4400c6b9697295fab4cf507155a2f 8855ab9f9896422746ab4c5d89d8da2f 092ad744452cd3e7de78f988a3d13020
        4b5eb85f6592aebf846088d9df76b420 2e0a89723e58a3836be019e6996ae460"""),
    "tau2022": ("TAU-urban-acoustic-scenes-2022-mobile-development", 6337421, 27.5, """
        419b6ff6570f1030730352dc80cd8d15 8be14bdbd844481dce059ab31fbd2239 e821abda49b069248bb75eab39df7575
        9c7897f78bb42ca0008936daddf3f8f3 53ec3e37c0fc0be75f53c5abbc5300b8 528422c33c5d10263203d2c61cb1f3be
        4759a9465c903e13e57d5e82e791fc28 6d545fc83a55a17856a9ccc1ac9aff6b 3a2916a9b5d3f43cc7a22a62b180b0d9
        071f664c86639ad730f7be4e3c39d886 e0839d019e9b77ecbcbb0eff85965530 fc60f1c83726be3963ae14fbcb95eeb4
        02246547f86c0a814dc63ec65d7033bb 88ae9ef884665140d1572d8061725e00 c3f400d74ae90e5190dc518cde43de47
        85594c6fe4f91c10aa2a410f748103b8 6e2df8438c69f6789414aeba8cbad9d8"""),
}  # fmt: skip


def dcase(name: str, root: Path) -> Task:
    """The official split, with device a as the source and the other devices as the target."""
    title, record, gigabytes, checksums = DCASE[name]
    folder = root / "dcase" / title
    unfinished = root / "dcase" / f".{title}.unfinished"  # lists the archives unpacked so far
    with fetch_lock(root):
        if unfinished.exists() or not (folder / "audio").is_dir():
            print(f"{name} is a {gigabytes} GB download into {folder.parent}, and takes more again unpacked.")
            folder.mkdir(parents=True, exist_ok=True)
            unfinished.touch()
            for n, checksum in enumerate(checksums.split()):
                archive = folder.parent / f"{title}.{f'audio.{n}' if n else 'meta'}.zip"
                if archive.name not in unfinished.read_text().split():
                    download(f"{ZENODO}/{record}/files/{archive.name}", archive, checksum)
                    unzip(archive, folder.parent)
                    with unfinished.open("a") as file:
                        print(archive.name, file=file)
            unfinished.unlink()
    lists = []
    for part in ("train", "evaluate"):
        path = folder / "evaluation_setup" / f"fold1_{part}.txt"
        path = path if path.exists() else by_hand(path.with_suffix(".csv"), f"{ZENODO}/{record}")
        lists.append(read_list(path, "audio", labelled=True))
    classes = sorted({entry.label for entry in lists[0]})
    train, test = (
        read_files(root, "audio", [entry.path for entry in entries]).tagged(
            [classes.index(entry.label) for entry in entries],
            [entry.device for entry in entries],
            MIN_FRAMES if name == "tau2022" else MAX_FRAMES,
        )
        for entries in lists
    )
    source, validation = hold_out(train[train.devices == "a"])
    return Task(name, classes, source, train[train.devices != "a"], test[test.devices == "a"],
                test[test.devices != "a"], validation)  # fmt: skip


def simulate(samples: np.ndarray, response: np.ndarray | None, seed: Sequence[int]) -> np.ndarray:
    """Log-mel of `samples` through an impulse response at unit energy, with a faint noise floor."""
    import scipy.signal

    if response is not None:
        samples = scipy.signal.fftconvolve(samples, response / np.linalg.norm(response))[: len(samples)]
    return log_mel([samples + 1e-4 * np.random.default_rng(seed).standard_normal(len(samples), np.float32)])


def domains(split: Split, chosen: np.ndarray) -> tuple[Split, Split]:
    """The chosen clips of device a, and those of the other devices."""
    return split[chosen & (split.devices == "a")], split[chosen & (split.devices != "a")]


def esc10_files(root: Path) -> tuple[list[Path], dict[str, Path]]:
    """The clips and the microphone responses, downloaded if need be."""
    folder, responses = root / "ESC-10", {}
    with fetch_lock(root):
        if not folder.is_dir():
            print(f"ESC-10 is a download of about 40 MB into {root}.")
            download(ESC10_URL, root / "ESC-10.zip", None)
            unzip(root / "ESC-10.zip", root)
            unpacked = root / f"ESC-10-{ESC10_COMMIT}"
            if digest(sorted(map(md5, unpacked.glob("*/*.ogg")))) != ESC10_DIGEST:
                raise InputError(f"{root / 'ESC-10.zip'} has the wrong clips. Delete it and run again.")
            unpacked.rename(folder)
        for device, (name, checksum) in MICROPHONES.items():
            responses[device] = root / "micirp" / name
            download(f"{MICIRP_URL}/{name}", responses[device], checksum)
    clips = sorted(folder.glob("*/[1-5]-*.ogg"))
    if {clip.name[0] for clip in clips} != set("12345"):
        raise InputError(f"{folder} lacks some of the five folds. Delete it, or unpack {ESC10_URL} there.")
    return clips, responses


def esc10(root: Path, fold: int, validation_seed: int | None) -> Task:
    """Real recordings (device a), and the same through two measured microphones (b and c)."""
    print("esc10: real recordings; devices b and c are simulated with measured microphone responses.")
    clips, responses = esc10_files(root)

    def record(item: tuple[str, Path]) -> np.ndarray:
        device, clip = item
        try:
            samples = soundfile.read(clip, dtype="float32", always_2d=True)[0].mean(1)
        except soundfile.LibsndfileError:
            raise InputError(f"{clip} is damaged; replace it from {ESC10_URL}") from None
        response = soundfile.read(responses[device], dtype="float32")[0] if device in responses else None
        return simulate(np.resize(samples, 5 * SAMPLE_RATE), response, [ord(device), *clip.name.encode()])

    items = list(itertools.product("abc", clips))
    folders = sorted({clip.parent.name for clip in clips})
    everything = cached(root, "audio", items, record, [*clips, *responses.values()]).tagged(
        [folders.index(clip.parent.name) for _, clip in items], [device for device, _ in items], 216
    )
    folds = np.array([int(clip.name[0]) for _, clip in items])
    train, test = folds != fold, folds == fold
    if validation_seed is not None:  # successive seeds validate on each training fold in turn
        test = folds == np.unique(folds[train])[validation_seed % 4]
        train &= ~test
    classes = [name.split(" - ")[-1] for name in folders]
    return Task("esc10", classes, *domains(everything, train), *domains(everything, test))


def demo_scenes(root: Path) -> Task:
    """Synthetic scenes: a hiss or a hum, which is steady, swells or pulses. Devices b and c are filters."""
    print("demo: synthetic scenes through simulated devices.")
    classes = [f"{sound}_{motion}" for sound in ("hiss", "hum") for motion in ("steady", "swelling", "pulsing")]
    seconds = np.arange(192_000) / SAMPLE_RATE
    hertz = np.fft.rfftfreq(len(seconds), 1 / SAMPLE_RATE)
    octaves = np.log2(hertz.clip(30) / 1000)
    devices = {"a": 0, "b": -1.5 + 0.5 * np.sin(4 * octaves), "c": 1 + 0.5 * octaves + 0.5 * np.cos(5 * octaves)}

    def record(item: tuple[str, int]) -> np.ndarray:
        device, n = item
        rng, (hum, motion) = np.random.default_rng([ord(device), n]), divmod(n % 6, 3)
        colour = rng.normal(-0.4, 0.08) * octaves + rng.normal(0, 0.4) * np.exp(-((octaves - rng.uniform(-3, 4)) ** 2))
        colour += hum * 1.2 * np.cos(2 * np.pi * hertz / rng.uniform(400, 700))
        samples = np.fft.irfft(np.fft.rfft(rng.standard_normal(len(seconds))) * np.exp(colour + devices[device]))
        wave = np.sin(2 * np.pi * (0, 0.8, 3)[motion] * rng.uniform(0.8, 1.25) * seconds + rng.uniform(0, 7))
        return simulate(0.01 * samples * np.exp(0.4 * wave), None, [n])

    items = [(device, n) for device, count in (("a", 300), ("b", 180), ("c", 180)) for n in range(count)]
    everything = cached(root, "audio", items, record, []).tagged(
        [n % len(classes) for _, n in items], [device for device, _ in items], MIN_FRAMES
    )
    test = np.array([n < 90 for _, n in items])
    return Task("demo", classes, *domains(everything, ~test), *domains(everything, test))


class TensorUnpickler(pickle.Unpickler):
    """Reads pickles of tensors and arrays, and refuses anything that could run code. A storage is a flat tensor."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}

    def persistent_load(self, reference: Any) -> Tensor:
        _, dtype, key, _, count, view = reference
        whole = self.storages.setdefault(key, torch.empty(count, dtype=dtype))
        return whole[view[1] :][: view[2]] if view else whole

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path == "torch.storage._load_from_bytes":  # torch's own would unpickle freely
            return lambda content: old_torch_file(io.BytesIO(content))
        if path in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda flat, start, size, stride, *_: flat[start:].as_strided(size, stride)
        if kind := re.fullmatch(r"torch(?:\.cuda)?\.(Double|Float|Long|Int|Byte)Storage", path):
            return getattr(torch, kind[1].lower().replace("byte", "uint8"))
        if path not in (
            *("collections.OrderedDict", "_codecs.encode", "numpy.ndarray", "numpy.dtype"),
            *("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"),
        ):
            raise pickle.UnpicklingError(f"it asks for {path}, which is not allowed")
        return super().find_class(module, name)


def old_torch_file(file: IO[bytes]) -> Any:
    """What torch.save wrote before version 1.6, which torch itself reads only by unpickling freely.

    Five pickles (three of header, the content, the order of its storages), then each storage's length and bytes.
    """
    readers = [TensorUnpickler(file) for _ in range(5)]
    *_, content, order = (reader.load() for reader in readers)
    storages = readers[3].storages
    for key in order:
        flat = storages.pop(key).numpy()
        file.read(8)
        flat[:] = np.frombuffer(file.read(flat.nbytes), flat.dtype, len(flat))
    if storages:
        raise pickle.UnpicklingError("some tensors have no values")
    return content


@contextlib.contextmanager
def released_file(root: Path, name: str) -> Iterator[IO[bytes]]:
    path = by_hand(root / "released" / name, f"{ZENODO}/{2649151 if name == 'adapted_cnn.pt' else 1401995}")
    try:
        with path.open("rb") as file:
            yield file
    except Exception as error:  # a damaged pickle raises every type there is
        raise InputError(f"{path} cannot be read: {error}") from None


def released_features(root: Path) -> Task:
    """The standardised TUT 2018 features that the authors of the audio paper released."""

    def load(name: str) -> dict[str, Tensor]:
        with released_file(root, name) as file:
            content = TensorUnpickler(file).load()
            return {device: torch.as_tensor(content[device]).half() for device in "ABC"}

    def split(part: str) -> tuple[Split, Split]:
        features, labels = load(f"{part}_features.p"), load(f"{part}_scene_labels.p")
        clips = torch.cat([*features.values()])[:, 0].mT
        both = Split.of(clips.flatten(0, 1), torch.full((len(clips),), clips.shape[1])).tagged(
            torch.cat([*labels.values()]).argmax(1),
            [device.lower() for device in features for _ in features[device]],
            clips.shape[1],
        )
        return both[both.devices == "a"], both[both.devices != "a"]

    splits = (*split("training"), *split("test"), split("validation")[0])
    return Task("tut2018", SCENES.split(), *splits, reads_files=False)


def released_weights(root: Path, extractor: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The state dicts of a released extractor and of the released label classifier."""

    def load(name: str) -> dict[str, Tensor]:
        with released_file(root, name) as file:
            zipped = file.read(2) == b"PK"  # saved again by a current torch
            file.seek(0)
            return load_tensors(Path(file.name)) if zipped else dict(old_torch_file(file))

    return load(extractor), load("label_classifier.pytorch")


# ---------------------------------------------------------------------------------------------
# Image tasks
# ---------------------------------------------------------------------------------------------

GANIN = "http://yaroslav.ganin.net/"
OBJECTS = ["airplane", "automobile", "bird", "cat", "deer", "dog", "horse", "ship", "truck"]


def to_32(images: Tensor) -> Tensor:
    """uint8 (n, channels, height, width) to (n, 32, 32, 3). Grey is not stored three times."""
    if images.shape[-1] != 32:
        images = F.interpolate(images, 32, mode="bilinear", antialias=True)
    return images.permute(0, 2, 3, 1).expand(-1, -1, -1, 3)


def torchvision_images(name: str, root: Path, train: bool) -> Split:
    from torchvision import datasets

    part = "train" if train else "test"
    loader, files = {
        "mnist": (datasets.MNIST, "the idx files in MNIST/raw/"),
        "usps": (datasets.USPS, "usps.bz2 and usps.t.bz2"),
        "svhn": (datasets.SVHN, "train_32x32.mat and test_32x32.mat"),
        "cifar": (datasets.CIFAR10, "cifar-10-python.tar.gz"),
        "stl": (datasets.STL10, "stl10_binary.tar.gz"),
    }[name]
    try:
        with fetch_lock(root):
            loaded = loader(str(root), part if name in ("svhn", "stl") else train, download=True)
    except (OSError, RuntimeError, EOFError, http.client.HTTPException) as error:
        url = loader.split_list[part][0] if name in ("usps", "svhn") else getattr(loader, "url", None)
        advice = f"Get {files} from {url or loader.mirrors[0]} and put that in {root}"
        raise InputError(f"could not load {loader.__name__} ({str(error).strip()}). {advice}") from None
    images = torch.as_tensor(loaded.data)
    images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2) if name == "cifar" else images
    split = Split.of(to_32(images)).tagged(loaded.labels if name in ("svhn", "stl") else loaded.targets)
    if name not in ("cifar", "stl"):
        return split
    names = ["automobile" if label == "car" else label for label in loaded.classes]
    shared = torch.tensor([OBJECTS.index(label) if label in OBJECTS else -1 for label in names])[split.labels]
    return split.tagged(shared)[shared >= 0]  # without CIFAR's frogs and STL's monkeys


def images(name: str, root: Path, train: bool) -> Split:
    part = "train" if train else "test"
    if name == "mnistm":
        listed = by_hand(root / "mnist_m" / f"mnist_m_{part}_labels.txt", f"the MNIST-M archive at {GANIN}")
        names, labels = np.loadtxt(listed, str, ndmin=2).T
        folder = by_hand(root / "mnist_m" / f"mnist_m_{part}", GANIN)
        if missing := sorted(set(names.tolist()) - set(os.listdir(folder))):
            raise InputError(f"{folder} lacks {len(missing)} file(s) of {listed.name}, such as {missing[0]}")
        return read_files(root, "image", [folder / name for name in names.tolist()]).tagged(labels.astype(int))
    if name == "digits":
        import scipy.io

        path = by_hand(root / f"synth_{part}_32x32.mat", f"SynthDigits.zip at {GANIN}")
        try:
            mat = scipy.io.loadmat(path)
        except Exception:  # a damaged file raises every type there is
            raise InputError(f"{path} is damaged. Replace it from SynthDigits.zip at {GANIN}") from None
        return Split.of(torch.from_numpy(mat["X"]).permute(3, 0, 1, 2)).tagged(mat["y"][:, 0].astype(int))
    if name in ("plain", "painted"):
        items = [(name, n) for n in (range(1000, 6000) if train else range(1000))]
        return cached(root, "image", items, demo_digit, []).tagged([n % 10 for _, n in items])
    return torchvision_images(name, root, train)


def image_task(name: str, root: Path) -> Task:
    if name == "demo":
        print("demo: synthetic digits, drawn from fonts in two styles.")
    source, target = ("plain", "painted") if name == "demo" else name.split("-")
    train, test = ((images(source, root, part), images(target, root, part)) for part in (True, False))
    return Task(name, OBJECTS if "stl" in name else list("0123456789"), *train, *test)


@functools.cache
def glyphs() -> list[list[Image.Image]]:
    """The ten digits in each of several fonts that matplotlib ships."""
    package = importlib.util.find_spec("matplotlib")
    if package is None or package.origin is None:
        raise InputError("the demo draws its digits with matplotlib's fonts: pip install matplotlib")
    folder, fonts = Path(package.origin).parent / "mpl-data" / "fonts" / "ttf", []
    for name in ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono-Bold", "DejaVuSerif-Bold", "STIXGeneralBol"):
        font = ImageFont.truetype(folder / f"{name}.ttf", 48)
        fonts.append([Image.new("L", (64, 64)) for _ in range(10)])
        for digit, image in enumerate(fonts[-1]):
            ImageDraw.Draw(image).text((32, 32), str(digit), 255, font, anchor="mm")
    return fonts


def demo_digit(item: tuple[str, int]) -> np.ndarray:
    """White on black in the plain style; in the painted style, faint colour on a mottled ground."""
    style, n = item
    rng = np.random.default_rng([style == "painted", n])
    glyph = glyphs()[rng.integers(len(glyphs()))][n % 10]
    glyph = glyph.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR, translate=tuple(rng.uniform(-5, 5, 2)))
    ink = np.asarray(glyph.reduce(2), np.float32)[..., None]
    if style == "plain":
        return ink.repeat(3, 2).astype(np.uint8)[None]
    blotches = Image.fromarray(rng.integers(0, 100, (5, 5, 3), np.uint8)).resize((32, 32))
    ground = np.asarray(blotches) + rng.uniform(0, 70, 3) + rng.normal(0, 8, (32, 32, 3))
    return (ground + ink * rng.uniform(0.1, 0.4, 3)).clip(0, 255).astype(np.uint8)[None]


# ---------------------------------------------------------------------------------------------
# Scores and predictions
# ---------------------------------------------------------------------------------------------


def scores(splits: Mapping[str, Split], outputs: Outputs) -> dict[str, Any]:
    """Accuracies where there are labels, and the figures that need none."""
    row: dict[str, Any] = {}
    by_device: dict[str, float] = {}
    for name, output in outputs.items():
        confidence, predicted = output["probabilities"].max(1)
        if name == "target":
            shares = predicted.bincount(minlength=output["probabilities"].shape[1]) / len(predicted)
            row |= {"confidence": confidence.mean().item(), "class_shares": [round(s, 4) for s in shares.tolist()]}
            continue
        correct, devices = (predicted == splits[name].labels).numpy(), splits[name].devices
        row[f"{name.removesuffix('_test')}_accuracy"] = float(correct.mean())
        by_device |= {str(d): float(correct[devices == d].mean()) for d in np.unique(devices) if d}
    return row | ({"device_accuracy": by_device} if by_device else {})


def collapsed(shares: Sequence[float], task: Task) -> bool:
    """Whether the predicted classes have less than half the entropy of the source's labels."""
    source = task.source.labels.bincount() / len(task.source)
    spread, expected = (torch.special.entr(p).sum() for p in (torch.tensor(shares), source))
    return len(task.target) >= 10 and bool(spread < expected / 2)


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[+-]\d+", cell) else cell


def predictions_csv(classes: Sequence[str], files: Sequence[str], probabilities: Tensor, header: bool) -> bytes:
    text, names = io.StringIO(), [as_text(name) for name in classes]
    writer = csv.writer(text)
    if header:
        writer.writerow(["path", "label", "confidence", *names])
    for file, row, best in zip(files, probabilities.tolist(), probabilities.argmax(1).tolist(), strict=True):
        writer.writerow([as_text(file), names[best], *(f"{p:.6f}" for p in (row[best], *row))])
    return text.getvalue().encode(errors="surrogateescape")


def describe(result: Mapping[str, Any]) -> str:
    """A finished run, for the terminal."""
    columns = {"before": "_before", "after": ""} if "target_accuracy_before" in result else {"": ""}
    lines = [" " * 20 + "".join(f"{title:>9}" for title in columns)]

    def line(title: str, values: Iterable[float | None]) -> None:
        cells = [f"{'-' if value is None else f'{value:.1%}':>9}" for value in values]
        lines.append(f"{title:<20}" + "".join(cells))

    for name in ("source_accuracy", "target_accuracy"):
        line(name.replace("_", " "), (result[name + when] for when in columns.values()))
    for device in result.get("device_accuracy", {}):
        line(f"  device {device}", (result["device_accuracy" + when][device] for when in columns.values()))
    line("target confidence", (result["confidence" + when] for when in columns.values()))
    if "agreement" in result:
        lines.append(f"agreement with the starting model on the target: {result['agreement']:.1%}")
    shares = zip(result["classes"], result["class_shares"], strict=True)
    lines.append("predicted shares: " + ", ".join(f"{name} {share:.0%}" for name, share in shares))
    return "\n".join(lines)


# ---------------------------------------------------------------------------------------------
# The run folder
# ---------------------------------------------------------------------------------------------

FORMAT = 1  # of checkpoint.pt, model.pt, figures.pt, config.json and result.json
RUN_FILES = ("checkpoint.pt", "metrics.jsonl", "model.pt", "figures.pt", "predictions.csv", "result.json")
COLLAPSE = "the predictions on the target have collapsed onto few classes; do not trust this model"


def load_tensors(path: Path) -> dict[str, Any]:
    """torch.load, in the mode that cannot run code."""
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except Exception:  # a damaged file raises every type there is
        raise InputError(f"{path} is damaged, or holds more than tensors and plain values.") from None


def load(path: Path) -> dict[str, Any]:
    """One of a run's own .pt or .json files."""
    try:
        content = json.loads(path.read_bytes()) if path.suffix == ".json" else load_tensors(path)
    except ValueError:
        raise InputError(f"{path} is damaged.") from None
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"{path} was not written by these scripts.")
    if content["format"] != FORMAT:
        raise InputError(f"{path} has format {content['format']}. This version reads format {FORMAT}: upgrade it.")
    return migrated(content)


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Image runs that record no --even_odds were trained without it."""
    for name in ("config", "settings", "first_stage"):
        if isinstance(content.get(name), dict):
            migrated(content[name])
    if "lambda_u" in content:
        content.setdefault("even_odds", False)
    return content


def save(path: Path, content: dict[str, Any]) -> None:
    content = {"format": FORMAT, **content}
    buffer = io.BytesIO()  # torch would turn a full disk into an obscure error
    if path.suffix == ".json":
        buffer.write(json.dumps(content, indent=1).encode() + b"\n")
    else:
        torch.save(content, buffer)
    with atomic(path) as file:
        file.write(buffer.getbuffer())


def finished(folder: Path) -> Path:
    if not (folder / "result.json").exists():
        hint = "Run its command again to finish it." if (folder / "config.json").exists() else "Train one first."
        raise InputError(f"{folder} is not a finished run. {hint}")
    return folder


def all_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(all_finite, state.values()))
    return not isinstance(state, Tensor) or bool(state.sum().isfinite())


class Run:
    """A run folder: its lock, its checkpoint and the files derived from that.

        with Run(...) as run:
            run.track(net=net, optimizer=optimizer)      # restores them, if there is a checkpoint
            for done in run.steps("adapt", 1000):        # starts where the checkpoint left off
                run.watch(step())
                if run.evaluation_due:
                    run.log(outputs)
            run.finish(...)

    Every step is seeded from the run's seed, the phase and its number. So a checkpoint needs no
    random state, and neither evaluation nor an interruption can change what a step draws.
    """

    def __init__(
        self, script: str, args: argparse.Namespace, task: Task, extendable: bool, parent: Path | None = None
    ) -> None:
        self.args, self.task, self.extendable = args, task, extendable
        self.device = pick_device(args.device)
        variant = args.variant + (f"-{task.kind}" if (task.name, args.method) == ("demo", "source") else "")
        if len(variant) > 120:  # file systems limit the length of a name
            variant = f"{variant[:110]}-{digest(variant)[:8]}"
        self.folder = Path(args.out or Path("runs", task.name, variant, f"seed{args.seed}"))
        libraries = ("torch", "torchvision", "numpy", "scipy", "soundfile", "pillow")
        self.config: dict[str, Any] = {
            "script": script,
            "kind": task.kind,
            "task": task.name,
            "variant": variant,
            "settings": settings_of(args),
            "inputs": task.fingerprints | ({"init": md5(parent / "model.pt")} if parent else {}),
            "locations": {k: str(Path(v).absolute()) for k, v in vars(args).items() if k in LOCATIONS and v},
            "target_names": digest([as_text(file) for file in task.target_files]),
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in libraries},
        }
        self.progress: dict[str, Any] = {"states": {}, "phases": {}, "history": []}
        self.tracked: dict[str, Any] = {}
        self.finished = self.evaluation_due = False
        self.stop_signal = 0

    # Opening

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"another process is using {self.folder}.") from None
            self.open()
            self.unlock = stack.pop_all().close
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                result = load(self.folder / "result.json")
                print(f"{describe(result)}\nThe run is in {self.folder}")
                if result["collapsed"]:
                    warn(COLLAPSE)
        finally:
            self.unlock()

    def differences(self, other: Mapping[str, Any]) -> list[str]:
        """How `other`, an earlier config, differs from this one, apart from --steps."""
        if other["script"] != self.config["script"]:
            return [f"it was made by {other['script']}"]
        ours, theirs = self.config["settings"], other["settings"]
        names = [name for name in ours if name != "steps" and ours[name] != theirs.get(name, ours[name])]
        inputs, before = self.config["inputs"], other["inputs"]
        changed = [name for name in sorted(inputs | before) if inputs.get(name) != before.get(name)]
        return [f"--{name} was {theirs[name]} and is now {ours[name]}" for name in names] + [
            f"the files of --{name} have changed" for name in changed
        ]

    def open(self) -> None:
        checkpoint, config = self.folder / "checkpoint.pt", self.folder / "config.json"
        saved = load(checkpoint) if checkpoint.exists() else None
        earlier = load(config) if config.exists() else saved["config"] if saved else None
        if earlier:
            problems, steps = self.differences(earlier), earlier["settings"]["steps"]
            done = saved["phases"].get("adapt", {"done": 0})["done"] if saved else 0
            if steps != self.args.steps and not problems:
                if not self.extendable:
                    problems.append(f"--steps was {steps}, and its learning rate follows a schedule")
                elif done > self.args.steps or (not saved and (self.folder / "result.json").exists()):
                    problems.append(f"--steps was {steps}; a run can only be extended, from its checkpoint")
            if problems:
                raise InputError(listing(f"{self.folder} holds another run. Choose a new --out", problems))
            self.finished = steps == self.args.steps and (self.folder / "result.json").exists()
        elif foreign := [name for name in RUN_FILES if (self.folder / name).exists()]:
            raise InputError(f"{self.folder} is not a run, and has a {foreign[0]}. Choose another --out.")
        if self.finished:
            print("This run is finished already.")
            self.follow_moved_files(earlier)
        else:
            print(self.task.summary(), flush=True)
            (self.folder / "result.json").unlink(missing_ok=True)
        moved = earlier and any(earlier.get(key) != self.config[key] for key in ("locations", "target_names"))
        if moved or not self.finished:
            save(config, self.config)
        if saved:
            self.progress = {name: saved[name] for name in self.progress}
        elif self.extendable and not self.args.out and not self.finished:
            self.extend_shorter_run()

    def follow_moved_files(self, earlier: Any) -> None:
        """Give predictions.csv the target files' present paths, unless its rows have been rearranged."""
        path = self.folder / "predictions.csv"
        if earlier.get("target_names") == self.config["target_names"] or not path.exists():
            return
        rows = list(csv.reader(io.StringIO(path.read_bytes().decode(errors="surrogateescape"), newline="")))
        if digest([row[0] for row in rows[1:] if row]) == earlier.get("target_names"):
            names, text = ["path", *map(as_text, self.task.target_files)], io.StringIO()
            csv.writer(text).writerows([name, *row[1:]] for name, row in zip(names, filter(None, rows), strict=True))
            with atomic(path) as file:
                file.write(text.getvalue().encode(errors="surrogateescape"))

    def extend_shorter_run(self) -> None:
        """A larger --steps names a new folder, which starts from the longest shorter run beside it."""
        shorter = {}
        for path in self.folder.parents[1].glob(f"*/{self.folder.name}/result.json"):
            with contextlib.suppress(InputError, OSError):
                other = load(path.with_name("config.json"))
                if not self.differences(other) and other["settings"]["steps"] < self.args.steps:
                    shorter[other["settings"]["steps"]] = path.with_name("checkpoint.pt")
        if shorter and self.start_from(shorter[max(shorter)]):
            print(f"Continuing from {shorter[max(shorter)].parent}")

    def start_from(self, checkpoint: Path) -> bool:
        """Take over another run's progress, if this one has made none and that is not too far on."""
        if self.progress["phases"] or not checkpoint.exists():
            return False
        saved = load(checkpoint)
        if saved["phases"].get("adapt", {"done": 0})["done"] > self.args.steps:
            return False
        self.progress = {name: saved[name] for name in self.progress}
        return True

    def track(self, **objects: Any) -> None:
        """Checkpoint these networks and optimizers from now on, and restore any that were saved."""
        self.tracked |= objects
        for name in objects.keys() & self.progress["states"].keys():
            state = self.progress["states"][name]
            if isinstance(objects[name], torch.optim.Optimizer):  # its options belong to this device
                state = state | {"param_groups": objects[name].state_dict()["param_groups"]}
            objects[name].load_state_dict(state)

    # Training

    def seed(self, phase: str, step: int = -1) -> None:
        value = zlib.crc32(f"{self.args.seed} {phase}".encode()) + step + 1
        torch.default_generator.manual_seed(value)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(value)

    def steps(self, phase: str, total: int, evaluate_every: int | None = None) -> Iterator[int]:
        """Yield the number of steps done so far, before each step that this phase has left."""
        blank = {"done": 0, "seconds": 0.0, "timed_steps": 0, "timed_seconds": 0.0, "sums": {}, "count": 0}
        self.phase, state = phase, self.progress["phases"].setdefault(phase, blank)
        first, every = state["done"], evaluate_every or self.args.eval_every or max(25, math.ceil(total / 10))
        if first >= total:
            return
        self.bar = progress(phase, total, initial=first)
        with self.bar, self.deferred_signals():
            began = time.perf_counter() - state["seconds"]
            next_save = time.perf_counter() + self.args.save_every
            for done in range(first, total):
                self.seed(phase, done)
                state["done"] = done + 1
                self.evaluation_due = state["done"] % every == 0 or state["done"] == total
                # Reading a loss makes the host wait for a GPU, so that is done only now and then.
                self.settle = self.device.type == "cpu" or self.evaluation_due or state["done"] % 25 == 0
                self.warm, self.started = done - first >= min(25, total // 4), time.perf_counter()
                yield done
                self.bar.update()
                now = time.perf_counter()
                state["seconds"] = now - began
                if state["done"] == total or (self.settle and (self.stop_signal or now >= next_save)):
                    self.save()
                    cost = time.perf_counter() - now  # a slow disk saves less often, to stay near 2%
                    next_save = time.perf_counter() + self.args.save_every * max(1, cost / 0.4)
                    if self.stop_signal:
                        tqdm.write(f"Saved at step {done + 1}. The same command resumes.", file=sys.stderr)
                        sys.exit(128 + self.stop_signal)

    @contextlib.contextmanager
    def deferred_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self.stop_signal = number

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def watch(self, losses: Mapping[str, Tensor]) -> None:
        """Take a step's losses: time it, add them up for the log, and stop if one is not finite."""
        state = self.progress["phases"][self.phase]
        if self.settle:
            for name, loss in losses.items():
                value = loss.item()
                if not math.isfinite(value):
                    raise self.diverged(f"the loss '{name}' is {value}")
                state["sums"][name] = state["sums"].get(name, 0.0) + value
            state["count"] += 1
        if self.warm:
            state["timed_steps"] += 1
            state["timed_seconds"] += time.perf_counter() - self.started

    def diverged(self, what: str) -> InputError:
        where = f"step {self.progress['phases'][self.phase]['done']} of '{self.phase}'"
        kept = " The last good checkpoint is kept." * (self.folder / "checkpoint.pt").exists()
        flag = "--pretrain_lr" if self.phase == "source" else "--lr"
        return InputError(f"{what} at {where}.{kept} Try a lower {flag}.")

    def log(self, outputs: Outputs, splits: Mapping[str, Split] | None = None) -> dict[str, Any]:
        """Add a row to metrics.jsonl: the scores of `outputs`, and the mean losses since the last row."""
        state = self.progress["phases"][self.phase]
        if not all(output["probabilities"].isfinite().all() for output in outputs.values()):
            raise self.diverged("the predictions are not finite")
        row = {"phase": self.phase, "step": state["done"], **scores(splits or self.task.probe(), outputs)}
        row |= {name: total / state["count"] for name, total in state["sums"].items()}
        state["sums"], state["count"] = {}, 0
        self.progress["history"].append(row)
        self.write_metrics()
        shown = ("source_accuracy", "target_accuracy", "confidence")
        self.bar.set_postfix({k.removesuffix("_accuracy"): f"{row[k]:.1%}" for k in shown if k in row}, False)
        if "class_shares" in row and collapsed(row["class_shares"], self.task):
            warn(f"at step {row['step']}, the predictions on the target have collapsed onto few classes")
        return row

    def write_metrics(self) -> None:
        with atomic(self.folder / "metrics.jsonl") as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in self.progress["history"])

    def save(self, path: Path | None = None) -> None:
        states = {name: thing.state_dict() for name, thing in self.tracked.items()}
        if not all_finite(states):
            raise self.diverged("the weights are not finite")
        self.progress["states"] |= states
        save(path or self.folder / "checkpoint.pt", {"config": self.config, **self.progress})

    # Finishing

    def finish(
        self, model: dict[str, Any], after: Outputs, before: Outputs | None = None, generated: Tensor | None = None
    ) -> None:
        """Write the model and what it scored. `after` and `before` are outputs on `task.scored()`."""
        task, splits, phases = self.task, self.task.scored(), self.progress["phases"]
        preprocessing = PREPROCESSING[task.kind] | {"frames": task.source.frames}
        save(self.folder / "model.pt", model | {
            "classes": task.classes, "preprocessing": preprocessing if task.reads_files else None,
        })  # fmt: skip
        if task.target_files:
            with atomic(self.folder / "predictions.csv") as file:
                file.write(predictions_csv(task.classes, task.target_files, after["target"]["probabilities"], True))

        figures: dict[str, Any] = {"classes": task.classes, "generated": generated}
        figures["real"] = next(task.target.random_batches(1, 64)) if generated is not None else None
        for when, outputs in {"before": before or {}, "after": after}.items():
            figures[when] = {
                name: {
                    "labels": splits[name].labels,
                    "predicted": output["probabilities"].argmax(1),
                    "shown": output["shown"],
                    "features": output["features"].half(),
                }
                for name, output in outputs.items()
            }
        save(self.folder / "figures.pt", figures)

        unknown = {"source_accuracy": None, "target_accuracy": None}
        result = {name: self.config[name] for name in ("script", "kind", "task", "variant", "settings")}
        result |= {"classes": task.classes} | unknown | scores(splits, after)
        result["collapsed"] = collapsed(result["class_shares"], task)
        if before is not None:
            result |= {f"{name}_before": value for name, value in (unknown | scores(splits, before)).items()}
            was, now = (outputs["target"]["probabilities"].argmax(1) for outputs in (before, after))
            result["agreement"] = (was == now).float().mean().item()
        adapt = phases.get("adapt", {"done": 0, "timed_steps": 0})
        result |= {
            "steps": adapt["done"],
            "train_seconds": round(sum(phase["seconds"] for phase in phases.values()), 2),
            "steps_per_second": adapt["timed_steps"] / adapt["timed_seconds"] if adapt["timed_steps"] else None,
            "hardware": torch.cuda.get_device_name(self.device) if self.device.type == "cuda"
            else f"{self.device.type} ({platform.machine()}, {torch.get_num_threads()} threads)",
        }  # fmt: skip
        self.write_metrics()
        if not (self.folder / "checkpoint.pt").exists():
            self.save()
        save(self.folder / "result.json", result)
