"""Runs in, figures out: confusion matrices, t-SNE, real beside generated images, and training curves.

    python plot.py runs/demo/gada/seed0     # all that apply to this run, in its figures/ folder
    python plot.py runs --out figures       # a folder for each task, with method beside method

Each figure is written as PNG and PDF. Of several seeds or folds, only the curves show more than one.
"""

import argparse
import functools
import json
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

import data

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")  # Okabe and Ito's
# Paul Tol's muted scheme and black, so that ten classes have a colour each.
CLASS_COLOURS = "#332288 #88CCEE #44AA99 #117733 #999933 #DDCC77 #CC6677 #882255 #AA4499 #000000"
MARKERS, DASHES = "os^DvPX*<>phd8H", ("-", "--", ":", "-.")
STYLE: dict[Any, Any] = {
    "font.size": 8, "axes.titlesize": 9, "legend.frameon": False, "pdf.fonttype": 42, "savefig.dpi": 200,
    "figure.constrained_layout.use": True, "text.parse_math": False, "axes.spines.top": False,
    "axes.spines.right": False,
}  # fmt: skip
METHODS = {
    "source": "Source only", "bands": "Band matching", "audasc": "AUDASC", "wgan": "Wasserstein",
    "dann": "DANN", "vada": "VADA", "gada": "GADA",
}  # fmt: skip
REMARKS = {"demo": "Synthetic data.", "esc10": "ESC-10; the target devices are simulated."}
POINTS = 500  # of each domain in a t-SNE
type Splits = dict[str, dict[str, Any]]  # "before" or "after" of figures.pt


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.result = folder, data.load(folder / "result.json")
        try:
            self.first = self.result["settings"].get("first_stage", self.result["settings"])
            self.task, self.classes = (self.result["task"], self.result["kind"]), self.result["classes"]
            self.variant = re.sub(r"-(fold\d|image|audio)(?=[-+]|$)", "", self.result["variant"])
            self.refined, self.repeat = "+dirtt" in self.variant, (self.first["seed"], -self.first.get("fold", 0))
            metrics = folder / "metrics.jsonl"
            self.rows = list(map(json.loads, metrics.read_text().splitlines())) if metrics.exists() else []
        except (KeyError, ValueError) as error:
            raise data.InputError(f"the files of {folder} are damaged ({error!r}).") from None
        self.unadapted = self.first["method"] == "source" and not self.refined
        method, *words = re.split(r"-(?=[a-z])", self.variant.replace("+dirtt", "-dirtt"))
        self.order = "plus" in words, [*METHODS, method].index(method), self.variant, self.repeat
        words = [
            re.sub(r"^(precision|net|[a-z_]+)(?=.*\d|large|small)", "\\1\N{NO-BREAK SPACE}", word) for word in words
        ]
        self.title = ", ".join([METHODS.get(method, method), *words]).replace(", dirtt", " + DIRT-T")

    @functools.cached_property
    def saved(self) -> dict[str, Any]:
        return data.load(self.folder / "figures.pt") if (self.folder / "figures.pt").exists() else {}


def source_only(run: Run, runs: Sequence[Run]) -> Run | None:
    """The nearest source-only run on the same data, among `runs` or in the folders beside this one."""
    beside = run.folder.resolve().parent.parent.glob("source*/seed*/result.json")
    candidates = [*runs, *(Run(path.parent) for path in sorted(beside))]
    same = ("recipe", "validate", "net", "fold")
    alike = [r for r in candidates if r.task == run.task and all(r.first.get(k) == run.first.get(k) for k in same)]
    alike.sort(key=lambda other: sum(other.first.get(name) != value for name, value in run.first.items()))
    return next((other for other in alike if other.unadapted and other.saved), None)


def stages(run: Run, runs: Sequence[Run]) -> dict[str, Splits]:
    """The outputs before and after adaptation, by title."""
    if run.unadapted:
        return {run.title: run.saved["after"]}
    if run.saved["before"]:
        return {"Before DIRT-T" if run.refined else "Unadapted": run.saved["before"], run.title: run.saved["after"]}
    source = source_only(run, runs)
    return ({source.title: source.saved["after"]} if source else {}) | {run.title: run.saved["after"]}


def short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:12]}…{name[-11:]}"


def name_classes(axis: Any, classes: Sequence[str], **style: Any) -> None:
    axis.set_ticks(range(len(classes)), map(short, classes), fontsize=8 if len(classes) <= 20 else 6, **style)


def slant(classes: Sequence[str]) -> dict[str, Any]:
    if len(classes) > 20:
        return {"rotation": 90}
    return {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, classes)) > 2 else {}


def confusion(panels: dict[str, Splits], classes: Sequence[str]) -> Figure:
    n, margin = len(classes), 0.06 * max(len(short(name)) for name in classes)
    side = max(2, min(0.28 * n, 4.2), 0.095 * n)
    figure = Figure((side * len(panels) + margin + 1, side + margin + 0.8))
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, splits) in zip(axes, panels.items(), strict=True):
        counts = np.zeros((n, n))
        np.add.at(counts, (splits["target_test"]["labels"].numpy(), splits["target_test"]["predicted"].numpy()), 1)
        shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
        image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
        for i, j in np.argwhere(shares > 0.5) if n <= 20 else ():
            ink = "white" if shares[i, j] > 60 else "black"
            ax.text(j, i, f"{shares[i, j]:.0f}", ha="center", va="center", fontsize=7 if n <= 15 else 6, color=ink)
        accuracy = counts.trace() / counts.sum()
        ax.set(title=f"{textwrap.fill(title, int(13 * side))}\n{accuracy:.1%} on the target", xlabel="Predicted class")
        ax.spines[:].set_visible(True)
        name_classes(ax.xaxis, classes, **slant(classes))
        name_classes(ax.yaxis, classes)
    axes[0].set_ylabel("True class")
    figure.colorbar(image, axes[-1].inset_axes((1.04, 0, 0.12 / side, 1)), label="% of the true class")
    return figure


def class_shares(panels: dict[str, Splits], classes: Sequence[str]) -> Figure:
    """What can be shown in place of a confusion matrix when the target has no labels."""
    figure, n, width = Figure((max(4.5, 0.11 * len(classes)), 3)), len(classes), 0.8 / len(panels)
    ax = figure.subplots()
    for k, (title, splits) in enumerate(panels.items()):
        counts = np.bincount(splits["target"]["predicted"].numpy(), minlength=n)
        ax.bar(
            np.arange(n) - 0.4 + (k + 0.5) * width, 100 * counts / counts.sum(), width, color=COLOURS[k], label=title
        )
    ax.set(xlabel="Predicted class", ylabel="Share of the target (%)", xlim=(-0.6, n - 0.4))
    name_classes(ax.xaxis, classes, **slant(classes))
    figure.legend(loc="outside upper center")
    return figure


def embed(splits: Splits) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points in the plane, their classes (predicted where unknown), and which are the target's."""
    parts = []
    for name in ("source_test", "target_test" if "target_test" in splits else "target"):
        if split := splits.get(name):
            chosen = np.random.default_rng(0).permutation(len(split["shown"]))[:POINTS]
            labels = split["predicted" if name == "target" else "labels"][split["shown"]].numpy()[chosen]
            parts.append((split["features"].float().numpy()[chosen], labels, np.full(len(chosen), name[0] == "t")))
    features, labels, is_target = map(np.concatenate, zip(*parts, strict=True))
    features = np.nan_to_num(features, posinf=65504, neginf=-65504)  # they are stored in half precision
    points = np.zeros((len(features), 2))
    if len(features) > 3 and np.ptp(features, axis=0).any():
        points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    return points, labels, is_target


def tsne(panels: dict[str, Splits], classes: Sequence[str]) -> Figure:
    legend_columns = math.ceil(len(classes) / 15) if len(classes) <= 30 else 0
    figure = Figure((2.3 * len(panels) + 1.3 * max(1, legend_columns), 4.9))
    axes = figure.subplots(2, len(panels), squeeze=False)
    looks: list[Any] = [
        {"color": CLASS_COLOURS.split()[k % 10], "marker": MARKERS[k % 11]} for k in range(len(classes))
    ]
    domains: dict[str, Any] = {
        "Source": {"color": COLOURS[0], "marker": "o"},
        "Target": {"color": COLOURS[1], "marker": "^"},
    }
    for (top, bottom), (title, splits) in zip(axes.T, panels.items(), strict=True):
        points, labels, is_target = embed(splits)
        size: dict[str, Any] = {"s": float(np.clip(4000 / len(points), 6, 24)), "linewidths": 0, "alpha": 0.75}
        for k, look in enumerate(looks):
            top.scatter(*points[labels == k].T, **look, **size)
        for k, look in enumerate(domains.values()):
            bottom.scatter(*points[is_target == k].T, **look, **size)
        top.set_title(textwrap.fill(title, 30))
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[], box_aspect=1)
        ax.spines[:].set(visible=True, color="0.75")
    axes[0, 0].set_ylabel("By class" + ("" if "target_test" in splits else " (predicted on the target)"))
    axes[1, 0].set_ylabel("By domain")
    keys: list[Any] = [
        (axes[0, -1], looks, map(short, classes), legend_columns),
        (axes[1, -1], domains.values(), domains, 1),
    ]
    for ax, styles, names, columns in keys:
        if columns:
            handles = [Line2D([], [], linestyle="", markersize=4.5, **look) for look in styles]
            ax.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), ncols=columns, labelspacing=0.3)
    return figure


def samples(saved: dict[str, Any]) -> Figure:
    figure = Figure((6, 3.2))
    generated = saved["generated"].float().permute(0, 2, 3, 1).numpy() / 2 + 0.5
    batches = {"Real target images": saved["real"].numpy() / 255, "Generated images": generated.clip(0, 1)}
    for ax, (title, batch) in zip(figure.subplots(1, 2), batches.items(), strict=True):
        tiles = np.pad(batch, [(0, 64 - len(batch)), (1, 1), (1, 1), (0, 0)], constant_values=1)
        ax.imshow(tiles.reshape(8, 8, 34, 34, 3).swapaxes(1, 2).reshape(272, 272, 3), interpolation="none")
        ax.set_title(title)
        ax.set_axis_off()
    return figure


def series(run: Run, name: str, phase: str = "adapt") -> tuple[list[int], list[float]]:
    rows = [row for row in run.rows if row["phase"] == phase and name in row]
    values = [max(row[name]) if name == "class_shares" else row[name] for row in rows]
    percent = name.endswith("accuracy") or name in ("confidence", "class_shares")
    return [row["step"] for row in rows], [100 * value if percent else value for value in values]


def curves(repeats: Sequence[Run]) -> Figure:
    """Everything that the last phase logged, with a line for each seed or fold."""
    last = repeats[0].rows[-1]
    titles = {name: f"{name.replace('_', ' ').capitalize()} (%)" for name in last if name.endswith("accuracy")}
    titles |= {"confidence": "Target confidence (%)", "class_shares": "Largest class share (%)"}
    names = [name for name in last if name not in ("phase", "step", "device_accuracy")]
    columns = min(4, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure((2.1 * columns, 1.7 * rows + 0.3))
    figure.suptitle(textwrap.fill(repeats[0].title + f" ({len(repeats)} runs)" * (len(repeats) > 1), 25 * columns))
    for k, name in enumerate(names):
        ax = figure.add_subplot(rows, columns, k + 1)
        for run in repeats:
            ax.plot(*series(run, name, last["phase"]), ".-", color=COLOURS[name not in titles], lw=1, markersize=3)
        words = re.sub(r"\b(vat|kl)\b", lambda match: match[0].upper(), name.replace("_", " "))
        loss = "Wasserstein estimate" if name == "wasserstein" else f"Loss: {words}"
        ax.set(title=titles.get(name, loss), xlabel="Step", xlim=(0, None))
        ax.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    return figure


def comparison(variants: Sequence[Sequence[Run]]) -> Figure:
    """Each method's mean over its runs, in a band from the worst to the best. DIRT-T follows its parent."""
    name = "target_accuracy" if variants[0][0].result["target_accuracy"] is not None else "confidence"
    figure = Figure((7.5, max(3.2, 0.3 * len(variants))))
    ax = figure.subplots()
    for k, repeats in enumerate(variants):
        lines, first = [line for run in repeats if (line := series(run, name))[0]], repeats[0]
        look: dict[str, Any] = {
            "color": COLOURS[k % 7],
            "linestyle": DASHES[k // 7 % 4],
            "label": textwrap.fill(first.title, 40),
        }
        if lines:  # runs can differ in --eval_every
            steps = np.unique(np.concatenate([theirs for theirs, _ in lines]))
            steps = steps[steps >= max(theirs[0] for theirs, _ in lines)]
            values = np.array([np.interp(steps, *line) for line in lines])
            x = steps + first.first["steps"] * first.refined
            ax.plot(x, values.mean(0), marker=MARKERS[k % 15], markersize=3, linewidth=1.2, **look)
            ax.fill_between(x, values.min(0), values.max(0), color=look["color"], alpha=0.15, linewidth=0)
        else:  # a method with no adaptation steps
            ax.axhline(100 * float(np.mean([run.result[name] for run in repeats])), linewidth=1, **look)
    ax.set(xlabel="Step", ylabel=f"Target {name.removeprefix('target_')} (%)", xlim=(0, None))
    figure.legend(loc="outside right center")
    return figure


def figures(runs: Sequence[Run], named: bool) -> Iterator[tuple[str, Figure]]:
    """The figures of one task. With `named`, a file's name ends in its run's variant."""
    grouped: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.order):
        settings = [{k: v for k, v in s.items() if k not in ("seed", "fold", "method", "first_stage")}
                    for s in (run.first, run.result["settings"])]  # fmt: skip
        grouped.setdefault(data.digest(run.variant, [sorted(s.items()) for s in settings]), []).append(run)
    panels: dict[str, Splits] = {}
    for key, repeats in grouped.items():
        run = next((run for run in repeats if run.saved), repeats[0])
        if sum(others[0].variant == run.variant for others in grouped.values()) > 1:  # the defaults changed
            for each in repeats:
                each.title += f" [{key[:4]}]"
        suffix = f"_{run.variant}{'-' + key[:4] if run.title.endswith(']') else ''}" * named
        if logged := [run for run in repeats if run.rows]:
            yield f"curves{suffix}", curves(logged)
        if not run.saved:
            data.warn(f"{run.folder} has no figures.pt, so only its curves can be drawn")
            continue
        pair = stages(run, runs)
        panels |= {run.title: run.saved["after"]} if panels else pair
        draw = confusion if "target_test" in run.saved["after"] else class_shares
        yield f"{draw.__name__}{suffix}", draw(pair, run.classes)
        if run.saved["generated"] is not None:
            yield f"generated{suffix}", samples(run.saved)
    pages = np.array_split(np.arange(len(panels)), math.ceil(len(panels) / 4)) if panels else []
    for number, page in enumerate(pages, 1):
        some = dict(list(panels.items())[page[0] : page[-1] + 1])
        yield "tsne" + f"_{number}" * (number > 1), tsne(some, runs[0].classes)
    if len(grouped) > 1:
        yield "curves", comparison(list(grouped.values()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUNS", help="runs, or folders that hold them")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: RUN/figures, or runs/report for several")
    args = parser.parse_args(argv)
    for place in args.runs:
        if not place.is_dir():
            raise data.InputError(f"{place} is not a folder. Give runs, or folders that hold them.")
    folders = {path.parent.resolve() for place in args.runs for path in place.rglob("result.json")}
    if not folders:
        raise data.InputError(f"there is no finished run in {', '.join(map(str, args.runs))}.")
    runs = [Run(folder) for folder in sorted(folders)]
    several = len(args.runs) > 1 or not (args.runs[0] / "result.json").exists()
    out = args.out or (Path("runs/report") if several else args.runs[0] / "figures")
    with matplotlib.rc_context(STYLE):
        for task, kind in sorted({run.task for run in runs}):
            folder = out / (f"demo-{kind}" if task == "demo" else task) if several else out
            folder.mkdir(parents=True, exist_ok=True)
            for name, figure in figures([run for run in runs if run.task == (task, kind)], several):
                figure.text(0, 0, REMARKS.get(task, ""), va="top", size=7)
                for form, metadata in {"png": {}, "pdf": {"CreationDate": None}}.items():
                    with data.atomic(folder / f"{name}.{form}") as file:
                        figure.savefig(file, format=form, metadata=metadata, bbox_inches="tight")
                print(f"{folder / name}.png and .pdf")


if __name__ == "__main__":
    with data.clean_errors():
        main()
