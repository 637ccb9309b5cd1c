"""Classify recordings or images with a finished run, and write a CSV.

    python predict.py runs/esc10/wgan/seed0 new_recordings/ one_more.wav --out predictions.csv

The columns are path, label, confidence, then the probability of each class. Files that cannot be
read are named on standard error and make the exit status 1; the others are still written.
"""

import argparse
import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import models

HEADER = b"path,label,confidence"
BATCH_BYTES = 1 << 25  # of features: about 100 minutes of audio


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or its model.pt")
    parser.add_argument("inputs", type=Path, nargs="+", metavar="FILE_OR_DIR", help="files, folders or lists")
    parser.add_argument("--out", type=Path, metavar="CSV", help="default: standard output")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps; default: the best available")
    parser.add_argument(
        "--new_devices",
        action=data.SWITCH,
        default=True,
        help="for a model that matches bands: measure a folder that sounds like no known device",
    )
    return parser.parse_args(argv)


def find_groups(places: Sequence[Path], kind: str, classes: Sequence[str]) -> Iterator[list[Path]]:
    """The files, in groups that may each be one recording device. Single files count as one list."""
    found: dict[Path | None, list[data.Entry]] = {}
    for place in places:
        if place.is_dir() or not place.exists() or place.suffix.lower() in (".csv", ".tsv", ".txt"):
            try:
                found[place] = data.find_entries(place, kind, labelled=False)
            except data.NoFiles as error:  # a shell pattern also matches notes
                if len(places) == 1:
                    raise
                data.warn(str(error))
        else:
            found.setdefault(None, []).append(data.Entry(place))
    for origin, entries in found.items():
        groups: dict[str, list[Path]] = {}
        for entry, device in zip(entries, data.name_devices(entries, classes, origin), strict=True):
            groups.setdefault(device, []).append(entry.path)
        yield from groups.values()


def read(files: Sequence[Path], preprocessing: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Each file with its rows, or with the error that reading it gave."""
    return zip(files, data.in_threads(lambda file: data.read_file(file, preprocessing["kind"]), files), strict=True)


def batches(stream: Iterator[tuple[Path, Any]]) -> Iterator[list[tuple[Path, Any]]]:
    """128 files at a time, or fewer if they are long."""
    batch, size = [], 0
    for file, rows in stream:
        batch.append((file, rows))
        size += getattr(rows, "nbytes", 0)
        if len(batch) == 128 or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def for_device(net: models.AudioNet, files: Sequence[Path], preprocessing: dict[str, Any]) -> models.AudioNet:
    """`net`, or a copy with these files' own band statistics if they come from a device that it has not seen."""
    sample = [rows for _, rows in read(files[:: len(files) // 200 + 1], preprocessing) if isinstance(rows, np.ndarray)]
    if len(sample) < 20:  # too few to tell a device from what it recorded
        return net
    split, bands = data.join(sample, preprocessing["frames"]), copy.deepcopy(net.bands).cpu()
    spectra = torch.cat([batch.float().mean(1) for batch, _ in split])
    distance = ((spectra - bands.mean[bands.nearest(spectra)]).mean(0) @ bands.whiten).square().sum()
    # On esc10's validation folds: under 1 for a known device, up to 31 for one class of it, 20 and up for a new one.
    one_class = models.infer(net, split)["probabilities"].argmax(1).bincount().max() > 0.6 * len(split)
    if distance < (35 if one_class else 12):
        return net
    print(f"{files[0].parent}: a new device, so its own band statistics are used.", file=sys.stderr)
    mean, std, _ = data.band_statistics(split)
    shift_only = (bands.std == bands.std[0]).all()
    net = copy.deepcopy(net)
    net.bands.mean[:], net.bands.std[:] = mean, bands.std[0] if shift_only else std
    return net


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    saved = data.load(args.run if args.run.is_file() else data.finished(args.run) / "model.pt")
    if not (preprocessing := saved.get("preprocessing")):
        raise data.InputError(
            f"{args.run} has no model for files. (One trained on released features takes only those.)"
        )
    if args.out and args.out.exists() and not args.out.is_file():  # the finished CSV would take its place
        raise data.InputError(f"--out {args.out} is not a plain file. Name one, or drop --out for standard output.")
    if args.out and args.out.is_file() and args.out.stat().st_size:
        with args.out.open("rb") as old:
            if old.read(len(HEADER)) != HEADER:
                raise data.InputError(f"{args.out} exists and is not a file of predictions. Choose another --out.")
    classes, device = saved["classes"], data.pick_device(args.device)
    groups = list(find_groups(args.inputs, preprocessing["kind"], classes))
    if not groups:
        raise data.InputError("there are no files to classify.")
    models.set_up(device, "fp32")
    net, unreadable = models.place(models.restore(saved), device), 0
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)

    with (
        data.atomic(args.out) if args.out else contextlib.nullcontext(sys.stdout.buffer) as out,
        data.progress("predicting", sum(map(len, groups)), leave=False, delay=2) as bar,
    ):
        out.write(data.predictions_csv(classes, [], torch.zeros(0, len(classes)), header=True))
        for files in groups:
            model = net
            if args.new_devices and isinstance(net, models.AudioNet) and net.spec["devices"] > 1 and len(files) >= 20:
                model = for_device(net, files, preprocessing)
            for batch in batches(read(files, preprocessing)):
                good = [(str(file), rows) for file, rows in batch if isinstance(rows, np.ndarray)]
                for _, error in batch:
                    if isinstance(error, data.InputError):
                        print(f"error: {error}", file=sys.stderr)
                        unreadable += 1
                if good:
                    names, examples = zip(*good, strict=True)
                    output = models.infer(model, data.join(examples, preprocessing["frames"]))
                    out.write(data.predictions_csv(classes, names, output["probabilities"], header=False))
                bar.update(len(batch))
    if unreadable:
        raise data.InputError(f"{unreadable} file(s) could not be read. The others have their predictions.")


if __name__ == "__main__":
    with data.clean_errors():
        main()
