"""Write folders with simulated shifts that played no part in choosing any default.

    python benchmarks/shifts.py datasets shifts
    python wgan_asc.py --source shifts/sounds --target shifts/phone/target --target_test shifts/phone/test

Needs ESC-10, micirp (with the Foster and Lomo responses), MNIST, mnist_m, and cifar10-jpeg: CIFAR-10
photos as JPEG files in train/<class>/ and test/<class>/.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import scipy.signal
import soundfile
from measure import ROOT
from PIL import Image, ImageFilter

sys.path.insert(0, str(ROOT))
import data


def new(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def sounds(root: Path, out: Path) -> None:
    """Folds 1 to 4 of ESC-10 are the source and, through each device, the target. Fold 5 is the test."""
    rng = np.random.default_rng(0)
    names = {"foster": "IR_FosterDynamicDF1.wav", "lomo": "IR_Lomo52A5M.wav"}
    responses = {device: soundfile.read(root / "micirp" / name)[0] for device, name in names.items()}
    for k, folder in enumerate(sorted(path for path in (root / "ESC-10").iterdir() if path.is_dir())):
        for n, clip in enumerate(sorted(folder.glob("*.ogg"))):
            x, test = soundfile.read(clip, always_2d=True)[0].mean(1), clip.name[0] == "5"
            part = Path("test", folder.name) if test else Path("target")
            if not test:
                new(out / "sounds" / folder.name / clip.name).write_bytes(clip.read_bytes())
            memo = scipy.signal.resample_poly(x, 160, 441)
            memo = scipy.signal.sosfilt(scipy.signal.butter(2, 200, "high", fs=16000, output="sos"), memo)
            soundfile.write(new(out / "phone" / part / f"{clip.stem}.MP3"), memo.clip(-1, 1), 16000, format="MP3")
            call = scipy.signal.sosfilt(scipy.signal.butter(4, (250, 3600), "band", fs=16000, output="sos"), memo)[::2]
            call += rng.normal(0, 2e-3, len(call))
            soundfile.write(new(out / "noisy_phone" / part / f"{clip.stem}.wav"), call.clip(-1, 1), 8000)
            for device, response in responses.items():
                y = scipy.signal.fftconvolve(x, response / np.linalg.norm(response))[: len(x)]
                y += rng.normal(0, 1e-4, len(y))
                for name in ["microphones"] + ["unbalanced_sounds"] * (test or k % 2 == 0 or n < 3):
                    soundfile.write(new(out / name / part / device / f"{clip.stem}.wav"), y, 44100, "FLOAT")


def photos(root: Path, out: Path) -> None:
    """Half the training photos are the source; the other half, dark and blurred, the target."""
    for n, path in enumerate(sorted((root / "cifar10-jpeg").glob("*/*/*"))):
        image, test, name = Image.open(path), path.parts[-3] == "test", f"{n}.png"
        if n % 2 and not test:
            image.save(new(out / "photos" / path.parent.name / name))
        else:
            dark = image.filter(ImageFilter.GaussianBlur(1)).point(lambda value: round(0.35 * value))
            dark.save(new(out / "dark_photos" / (Path("test", path.parent.name) if test else "target") / name))


def digits(root: Path, out: Path) -> None:
    """10,000 MNIST digits against MNIST-M in which each odd digit is ten times rarer, in the test too."""
    rng, mnist = np.random.default_rng(0), data.images("mnist", root, train=True)
    for n in range(10_000):
        Image.fromarray(mnist.rows[n].numpy()).save(new(out / "digits" / str(int(mnist.labels[n])) / f"{n}.png"))
    for part, name, rows in (("train", "target", slice(10_000, 30_000)), ("test", "test", slice(None))):
        for file, label in np.loadtxt(root / "mnist_m" / f"mnist_m_{part}_labels.txt", str)[rows]:
            if int(label) % 2 == 0 or rng.random() < 0.1:
                copy = new(out / "unbalanced_digits" / name / (label if name == "test" else "") / file)
                copy.write_bytes((root / "mnist_m" / f"mnist_m_{part}" / file).read_bytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for write in (sounds, photos, digits):
        write(args.data_dir, args.out)
