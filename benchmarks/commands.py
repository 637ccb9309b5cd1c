"""Time what surrounds training, on generated files at a usual size and at ten times that.

python benchmarks/commands.py               # about four minutes on two cores; needs librosa
python benchmarks/commands.py --tau2022     # 230,000 one-second clips, with memory capped
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import ROOT, noise_files, python

sys.path.insert(0, str(ROOT))
import data


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def row(title: str, *arguments: object) -> None:
    measured = python(*arguments)
    print(f"| {title} | {measured.seconds:.1f} | {measured.gigabytes:.2f} |", flush=True)


def front_end(scratch: Path) -> None:
    import librosa
    import numpy as np

    def with_librosa(files: list[Path]) -> None:
        for file in files:
            samples, rate = librosa.load(file, sr=44100)
            spectrum = librosa.stft(samples, n_fft=2048, hop_length=1024, window="hamming", pad_mode="reflect")
            np.log(librosa.feature.melspectrogram(S=np.abs(spectrum), sr=rate, n_mels=64, htk=True) + 1e-5)

    files = sorted(noise_files(scratch / "audio200", 200, 10).glob("*/*.wav"))
    with_librosa(files[:2])  # neither side pays for its imports
    data.read_files(scratch, "audio", files[:2])
    theirs, ours = seconds(lambda: with_librosa(files)), seconds(lambda: data.read_files(scratch, "audio", files))
    print(f"200 files of 10 s to log-mel: librosa {theirs:.2f} s, ours {ours:.2f} s, ratio {theirs / ours:.1f}\n")


def commands(scratch: Path) -> None:
    print("| Command | Seconds | Peak GB |\n|---|---|---|")
    row("import torch", "-c", "import torch")
    row("gada.py --help", "gada.py", "--help")
    for script, kind, usual, length in (("wgan_asc.py", "audio", 200, 10), ("gada.py", "image", 2000, 0)):
        for count in (usual, 10 * usual):
            files, run = noise_files(scratch / f"{kind}{count}", count, length, side=256), scratch / f"run{kind}{count}"
            command = [
                script,
                "--source",
                files,
                "--target",
                files,
                "--steps",
                1,
                "--pretrain_steps",
                int(bool(length)),
            ]
            command += ["--data_dir", scratch / "cold"]
            row(f"{script}, {count:,} files: read, one step, evaluate", *command, "--out", run)
            row("the same, cached", *command, "--out", scratch / f"again{kind}{count}")
            row("the same, finished", *command, "--out", run)
            row(f"predict.py, {count:,} files", "predict.py", run, files)
        state = data.load(run / "checkpoint.pt")
        print(f"| one checkpoint | {seconds(functools.partial(data.save, scratch / 'copy.pt', state)):.2f} | |")


def tau2022(scratch: Path) -> None:
    """Train with private memory capped, by the kernel, at less than the features' size past the imports."""
    clips = sorted(noise_files(scratch / "clips", 100, 1).glob("*/*.wav"))
    for n in range(230_000):
        folder = scratch / ("source" if n < 200_000 else "target") / f"class{n % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        os.link(clips[n % 100], folder / f"{n}.wav")
    limited = """if True:
        import re, resource, sys, torch._dynamo, scipy.fft, scipy.sparse, wgan_asc
        used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + 10**9,) * 2)
        wgan_asc.main(sys.argv[1:])"""
    inputs = ["--source", scratch / "source", "--target", scratch / "target", "--data_dir", scratch, "--net", "fast"]
    row("230,000 clips", "-c", limited, *inputs, "--steps", 20, "--pretrain_steps", 20, "--out", scratch / "run")
    print(f"features on disk: {sum(file.stat().st_size for file in scratch.glob('cache/*.rows')) / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tau2022", action="store_true", help="only the memory check (Linux)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for benchmark in [tau2022] if args.tau2022 else [front_end, commands]:
            benchmark(Path(scratch))


if __name__ == "__main__":
    main()
