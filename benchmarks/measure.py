"""What both benchmarks need: generated files, and the time and memory of a command."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]


class Measured(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory, mapped files included
    output: str


def python(*arguments: object) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err, cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(err.read())
        return Measured(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), out.read())


def noise_files(folder: Path, count: int, seconds: float = 0, side: int = 32) -> Path:
    """Ten class folders of noise: 24-bit recordings of `seconds`, or else JPEG images."""
    rng = np.random.default_rng(0)
    for n in range(0 if folder.exists() else count):
        stem = folder / f"class{n % 10}" / str(n)
        stem.parent.mkdir(parents=True, exist_ok=True)
        if seconds:
            soundfile.write(f"{stem}.wav", rng.uniform(-0.1, 0.1, round(44100 * seconds)), 44100, "PCM_24")
        else:
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).resize((side, side)).save(f"{stem}.jpg")
    return folder
