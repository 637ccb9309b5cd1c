"""Runs in, tables out: both papers' tables with our figures beside theirs, in Markdown, LaTeX and CSV.

    python report.py runs --out runs/report

Needs only each run's result.json. Runs are averaged if they differ in nothing but seed and fold.
"""

import argparse
import csv
import dataclasses
import io
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import data

METHODS = {
    "source": "Source only", "bands": "Band matching", "audasc": "AUDASC", "wgan": "Wasserstein",
    "dann": "DANN", "vada": "VADA", "gada": "GADA",
}  # fmt: skip
GADA_TASKS = ("mnist-svhn", "svhn-mnist", "mnist-mnistm", "digits-svhn", "cifar-stl", "stl-cifar")
GADA_TABLE_1 = {
    "DANN": (35.7, 71.1, 81.5, 90.3, None, None),
    "DSN": (None, 82.7, 83.2, 91.2, None, None),
    "ATT": (52.8, 86.2, 94.2, 92.9, None, None),
    "MSTN": (None, 91.7, None, None, None, None),
    "MCD": (None, 96.2, None, None, None, None),
    "VADA": (73.3, 97.9, 97.7, 94.9, 80.0, 73.5),
    "VADA + DIRT-T": (76.5, 99.4, 98.9, 96.2, None, 75.3),
    "CoDA": (81.7, 98.8, 99.0, 96.1, 81.4, 76.4),
    "CoDA + DIRT-T": (88.0, 99.4, 99.1, 96.5, None, 77.6),
    "GADA": (83.6, 99.0, 98.8, 95.9, 79.7, 75.1),
    "GADA + DIRT-T": (90.0, 99.6, 99.2, 96.7, None, 76.5),
}
GADA_TABLE_2 = {"c": None, "cd": 66.3, "cde": 68.1, "cdv": 69.9, "cdu": 78.7, "cdev": 70.6, "cdevu": 83.6}
AUDIO_TABLE_1 = {"AUDASC": (65, 20, 65, 32), "Wasserstein": (65, 21, 64, 45)}
REMARKS = {"demo": "The demo task is synthetic.", "esc10": "Devices b and c of esc10 are simulated."} | dict.fromkeys(
    data.DCASE, "The source model is the epoch with the best source validation accuracy."
)


class Cell(NamedTuple):
    """Percentages that we measured, or one that is quoted, or the reasons why there are none."""

    values: Sequence[float] = ()
    reasons: Sequence[str] = ()
    quoted: float | None = None


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[Any]]  # of text and Cells


NOT_RUN = Cell(reasons=["not run"])


# Grouping


@dataclasses.dataclass
class Group:
    """The runs of one task that differ only in seed and fold."""

    kind: str
    task: str
    own: bool
    variant: str
    results: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    reasons: list[str] = dataclasses.field(default_factory=list)  # one for each run that did not finish
    steps: str = ""
    extra: str = ""  # settings that tell it from another group with the same variant

    @property
    def first(self) -> dict[str, Any]:
        return first_stage(self.results[0]) if self.results else {}

    @property
    def stages(self) -> list[list[str]]:
        """The variant's words: the method and its flags, then the flags of each DIRT-T stage."""
        return [re.split(r"-(?=[a-z])", stage) for stage in self.variant.split("+dirtt")]

    @property
    def flags(self) -> list[list[str]]:
        """Each stage's words, less those that a row shows in other ways."""
        shown = r"plus|steps\d+" + r"|pretrain_steps\d+" * (self.kind == "audio")
        return [[word for word in words[1:] if not re.fullmatch(shown, word)] for words in self.stages]

    @property
    def standard(self) -> bool:
        """Whether only the lengths differ from the defaults."""
        return not self.extra and all(word.startswith("interval") for words in self.flags for word in words)

    @property
    def label(self) -> str:
        def spell(word: str) -> str:
            flag = re.sub(r"^(precision|net|released|[a-z_]+)", r"--\1 ", word)
            return "validation" if word == "validate" else f"--no-{word[3:]}" if word[:3] == "no_" else flag.strip()

        method, *words = self.stages[0]
        names = [METHODS.get(method, method) + ", plus" * ("plus" in words)] + ["DIRT-T"] * (len(self.stages) - 1)
        details = [", ".join(map(spell, words)) for words in self.flags]
        return " + ".join(f"{a} ({b})" if b else a for a, b in zip(names, details, strict=True)) + self.extra

    @property
    def order(self) -> tuple[Any, ...]:
        method, *words = self.stages[0]
        lengths = [int(number) for number in re.findall(r"\d+", self.steps.replace(",", ""))] or [sys.maxsize]
        return "plus" in words, [*METHODS, method].index(method), self.flags[0], lengths, self.label

    def cell(self, value: str | Callable[[dict[str, Any]], float | None]) -> Cell:
        values = [result.get(value) if isinstance(value, str) else value(result) for result in self.results]
        return Cell([100 * v for v in values if v is not None], self.reasons if self.results else self.reasons[:1])


def first_stage(result: dict[str, Any]) -> dict[str, Any]:
    return result["settings"].get("first_stage", result["settings"])


def bare(variant: str) -> str:
    return re.sub(r"-(fold\d|image|audio)(?=[-+]|$)", "", variant)


def shared(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that averaged runs must share, flattened."""
    flat: dict[str, Any] = {name: bare(value) if name == "method" else value for name, value in settings.items()}
    parent = shared(flat.pop("first_stage")) if "first_stage" in flat else {}
    return {k: v for k, v in flat.items() if k not in ("seed", "fold")} | {f"first {k}": v for k, v in parent.items()}


def repeat(result: dict[str, Any]) -> tuple[int, int, int | None]:
    return result["settings"]["seed"], first_stage(result)["seed"], first_stage(result).get("fold")


def steps_of(result: dict[str, Any]) -> str:
    first, audio = first_stage(result), result["kind"] == "audio"
    lengths = [first["pretrain_steps"]] if audio and not first.get("released") else []
    lengths += [] if audio and first["method"] in ("source", "bands") else [first["steps"]]
    return " + ".join(f"{n:,}" for n in lengths + [result["steps"]] * (result["script"] == "dirtt.py")) or "0"


def find(places: Iterable[Path], name: str) -> list[Path]:
    return sorted({path.resolve() for place in places for path in place.rglob(name)})


def collect(places: Sequence[Path]) -> list[Group]:
    for place in places:
        if not place.is_dir():
            raise data.InputError(f"{place} is not a folder. Give runs, or folders that hold them.")
    keyed: dict[str, Group] = {}
    for path in find(places, "result.json"):
        result = data.load(path)
        try:
            key = json.dumps([result["script"], result["task"], shared(result["settings"])], sort_keys=True)
            identity = result["kind"], result["task"], first_stage(result)["task"] == "own", bare(result["variant"])
            group = keyed.setdefault(key, Group(*identity, steps=steps_of(result)))
            if repeat(result) in map(repeat, group.results):
                data.warn(f"{path.parent} repeats the settings and seed of another run, and is left out")
            else:
                group.results.append(result)
        except (KeyError, TypeError, AttributeError) as error:
            raise data.InputError(f"{path} is damaged ({error!r}).") from None
    groups = list(keyed.values())
    for group in groups:  # defaults can change between versions, and a long variant is cut short
        twins = [g for g in groups if (g.kind, g.task, g.variant) == (group.kind, group.task, group.variant)]
        own, others = shared(group.results[0]["settings"]), [shared(g.results[0]["settings"]) for g in twins]
        names = sorted({name for other in others for name in own | other if own.get(name) != other.get(name)})
        group.extra = f" [{', '.join(f'{name} {own.get(name)}' for name in names)}]" if names else ""

    for path in find(places, "not_run.txt"):  # run_all.sh's note in <task>/<variant>/seed<k>
        if not path.with_name("result.json").exists():
            head, _, reason = path.read_text("utf-8", "replace").partition("\n")
            identity = head.split(" ")[0], path.parents[2].name, head.endswith(" own"), bare(path.parents[1].name)
            alike = [g for g in groups if (g.kind, g.variant) == (identity[0], identity[3])]
            if not (same := [g for g in alike if g.task == identity[1]]):
                given = " + ".join(f"{int(n):,}" for n in re.findall(r"steps(\d+)", identity[3]))
                same = [Group(*identity, steps=alike[0].steps if alike and identity[0] == "image" else given)]
                groups += same
            same[0].reasons.append(reason.strip() or "not run")
    if not groups:
        raise data.InputError(f"there is no finished run in {', '.join(map(str, places))}.")
    return sorted(groups, key=lambda group: group.order)


def unadapted(group: Group, groups: Sequence[Group], name: str) -> Cell:
    """An audio run's own source model, or else the nearest source-only runs with the same network."""
    if group.kind == "audio" and len(group.stages) == 1 or not group.results:
        return group.cell(f"{name}_before")
    peers = [g for g in groups if (g.kind, g.task) == (group.kind, group.task) and g.results and len(g.stages) == 1]
    if group.kind == "audio":
        parents = [r for g in peers if shared(g.first) == shared(group.first) for r in g.results]
        parents = [r for r in parents if repeat(r)[1:] in [repeat(ours)[1:] for ours in group.results]]
        return Group("", "", False, "", parents).cell(f"{name}_before") if parents else NOT_RUN

    def distance(other: Group) -> tuple[int, int]:
        differences = sum(other.first.get(key) != value for key, value in group.first.items() if key != "seed")
        return differences, abs(other.first["steps"] - group.first["steps"])

    alike = [g for g in peers if all(g.first.get(k) == group.first.get(k) for k in ("recipe", "validate", "net"))]
    sources = [g for g in alike if g.first["method"] == "source"]
    return min(sources, key=distance).cell(name) if sources else NOT_RUN


# The tables


def caption(text: str, groups: Sequence[Group]) -> str:
    hardware = sorted({result["hardware"] for group in groups for result in group.results})
    collapsed = [f"{g.label} on {g.task}" for g in groups if any(result["collapsed"] for result in g.results)]
    return " ".join([
        text,
        "Ours are percentages at the last checkpoint: mean ± standard deviation (number of runs).",
        "Steps lists each stage's length.",
        *dict.fromkeys(REMARKS[group.task] for group in groups if group.task in REMARKS),
        *["The plus recipe uses augmentation, which the papers do not."] * any("plus" in g.stages[0] for g in groups),
        *["Validation rows score held-out training data."] * any("validate" in g.stages[0] for g in groups),
        *[f"Predictions collapsed in runs of: {'; '.join(collapsed)}."] * bool(collapsed),
        *[f"Hardware: {'; '.join(hardware)}."] * bool(hardware),
    ])  # fmt: skip


def task_table(title: str, text: str, chosen: Sequence[Group], groups: Sequence[Group]) -> Table:
    """One task, laid out as the audio paper's Table 1: each method before and after adaptation."""
    results = [result for group in chosen for result in group.results]
    own = any(group.own for group in chosen)
    domains = ["source"] + ["target"] * (not own or any(r["target_accuracy"] is not None for r in results))
    devices = sorted({d for result in results for d in result.get("device_accuracy", {}) if own or d != "a"})
    header = ["Method", "Steps", *(f"Unadapted {d}" for d in domains), *(d.capitalize() for d in domains)]
    header += [f"Device {d}" for d in devices] + ["Confidence", "Agreement", "Largest class share", "Collapsed"] * own
    rows = []
    for group in chosen:
        row: list[Any] = [group.label, group.steps, *(unadapted(group, groups, f"{d}_accuracy") for d in domains)]
        row += [group.cell(f"{domain}_accuracy") for domain in domains]
        by_device = [result.get("device_accuracy", {}) for result in group.results]
        row += [dataclasses.replace(group, results=by_device).cell(device) for device in devices]
        if own:
            row += [*map(group.cell, ("confidence", "agreement")), group.cell(lambda r: max(r["class_shares"]))]
            row += [f"{sum(r['collapsed'] for r in group.results)} of {len(group.results)}"]
        rows.append(row)
    return Table(title, caption(text, chosen), header, rows)


def audio_table_1(chosen: Sequence[Group], groups: Sequence[Group]) -> Table:
    text = "Quoted rows are from Drossos et al. (2019), Table 1."
    table = task_table("Audio Table 1: tut2018", text, chosen, groups)
    width = len(table.header) - 2
    for name in AUDIO_TABLE_1:
        if not any(group.label == name for group in chosen):
            table.rows.append([name, "", *[NOT_RUN] * width])
    for name, figures in AUDIO_TABLE_1.items():
        table.rows.append([f"{name} (quoted)", "", *(Cell(quoted=f) for f in figures), *[Cell()] * (width - 4)])
    return table


def across(members: Iterable[Group], tasks: Sequence[str]) -> list[Cell]:
    cells = {group.task: group.cell("target_accuracy") for group in members}
    return [cells.get(task, NOT_RUN) for task in tasks]


def arrow(task: str) -> str:
    return task.upper().replace("-", " → ").replace("MNISTM", "MNIST-M") if "-" in task else task


def gada_table_1(chosen: Sequence[Group]) -> Table:
    tasks = [*GADA_TASKS, *sorted({group.task for group in chosen} - set(GADA_TASKS))]
    ran = {group.label.split(" (")[0] for group in chosen}
    wanted = [Group("image", "", False, v) for v in ("source", "dann", "vada", "vada+dirtt", "gada", "gada+dirtt")]
    lines: dict[tuple[str, str], list[Group]] = {}
    for group in sorted([*chosen, *(g for g in wanted if g.label not in ran)], key=lambda group: group.order):
        lines.setdefault((group.label, group.steps), []).append(group)
    rows = [[*line, *across(members, tasks)] for line, members in lines.items()]
    for name, figures in GADA_TABLE_1.items():
        rows.append([f"{name} (quoted)", "", *(Cell(quoted=f) for f in figures), *[Cell()] * (len(tasks) - 6)])
    text = (
        "Accuracy on the target's test set; source only is the unadapted figure. Quoted rows are from Tran et al."
        " (2020), Table 1, whose released code runs 200,000 steps a stage and keeps the best checkpoint on that set."
    )
    return Table("GADA Table 1", caption(text, chosen), ["Method", "Steps", *map(arrow, tasks)], rows)


def losses(group: Group) -> str:
    """The letters of the losses that were in effect. A run that did not finish has only its name to go by."""
    if s := group.first:
        on = [s["lambda_d"], s["lambda_t"] and s["entropy"], (s["lambda_s"] or s["lambda_t"]) and s["vat"]]
        return "c" + "".join(letter for letter, used in zip("devu", [*on, s["lambda_u"]], strict=True) if used)
    off = {"no_entropy": "e", "no_vat": "v", "lambda_d0": "d", "lambda_u0": "u"}
    letters = {"source": "c", "dann": "cd", "vada": "cdev"}.get(group.stages[0][0], "cdevu")
    return "".join(letter for letter in letters if letter not in map(off.get, group.flags[0]))


def gada_table_2(images: Sequence[Group]) -> Table:
    switches = r"(source|dann|vada|gada)(-(steps\d+|no_entropy|no_vat|lambda_[dstu]0))*"
    chosen = [group for group in images if re.fullmatch(switches, group.variant) and not group.extra]
    ablated = {g.task for g in chosen if len({losses(h) for h in chosen if h.task == g.task} - {"c"}) > 1}
    tasks = ["mnist-svhn", *sorted(ablated - {"mnist-svhn"})]
    chosen = [group for group in chosen if group.task in tasks]
    rows = []
    for letters in dict.fromkeys([*GADA_TABLE_2, *map(losses, chosen)]):
        members = [group for group in chosen if losses(group) == letters]
        for line in dict.fromkeys((group.label, group.steps) for group in members) or [("", "")]:
            ticks = ["✓" * (letter in letters) for letter in "cdevu"]
            cells = across((group for group in members if (group.label, group.steps) == line), tasks)
            rows.append([*ticks, *line, Cell(quoted=GADA_TABLE_2.get(letters)), *cells])
    header = [*(f"L_{letter}" for letter in "cdevu"), "Method", "Steps", "MNIST → SVHN (quoted)", *map(arrow, tasks)]
    text = (
        "Target accuracy by loss: classification, domain, entropy, VAT and the extra class. The first row is"
        " unadapted. The quoted column is from Tran et al. (2020), Table 2."
    )
    return Table("GADA Table 2: ablation", caption(text, chosen), header, rows)


def tables(groups: Sequence[Group]) -> Iterator[Table]:
    by_task: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        by_task.setdefault((group.kind, group.task), []).append(group)
    builtin = [group for group in groups if not group.own]
    if any(group.kind == "audio" for group in builtin):
        yield audio_table_1([g for g in by_task.get(("audio", "tut2018"), []) if g.standard], groups)
    for (kind, task), members in sorted(by_task.items()):
        chosen = [group for group in members if group.standard and not group.own]
        if kind == "audio" and task != "tut2018" and chosen:
            yield task_table(f"Audio Table 1: {task}", "Accuracy before and after adaptation.", chosen, groups)
    if images := [group for group in builtin if group.kind == "image"]:
        yield gada_table_1([group for group in images if group.standard])
        yield gada_table_2(images)
    for (kind, task), members in sorted(by_task.items()):
        if members[0].own:
            text = (
                "The last four columns need no target labels, and can show a failure but not prove a success."
                " Agreement is with the model that the run started from."
            )
            yield task_table(f"Your data: {task}", text, members, groups)
        elif not all(group.standard for group in members):
            names = {(group.stages[0][0], "plus" in group.stages[0]) for group in members if not group.standard}
            chosen = [group for group in members if (group.stages[0][0], "plus" in group.stages[0]) in names]
            yield task_table(
                f"Variations: {task} ({kind})", "Runs with other flags, beside their defaults.", chosen, groups
            )


# Writing


def as_words(table: Table) -> tuple[list[list[str]], str]:
    """The header and rows as plain text, and the caption with a numbered note for each reason."""
    notes: dict[str, int] = {}

    def words(cell: Cell | str) -> str:
        if isinstance(cell, str):
            return cell
        if cell.quoted is not None:
            return str(cell.quoted)
        parts = []
        if values := cell.values:
            deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
            parts.append(f"{statistics.mean(values):.1f}{deviation} ({len(values)})")
        for reason in dict.fromkeys(cell.reasons):
            status, _, detail = reason.partition(": ")
            mark = f" [{notes.setdefault(detail, len(notes) + 1)}]" if detail else ""
            parts.append(f"{cell.reasons.count(reason)} " * bool(values) + status + mark)
        return ", ".join(parts) or "–"

    rows = [[words(cell) for cell in row] for row in [table.header, *table.rows]]
    return rows, " ".join([table.caption, *(f"[{number}] {detail}" for detail, number in notes.items())])


def markdown(table: Table) -> str:
    def escape(text: str) -> str:  # an underscore inside a word is not markup
        return re.sub(r"([\\`*|<>&$~#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[]))", r"\\\1", " ".join(text.split()))

    rows, note = as_words(table)
    rows = [[escape(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([f"## {escape(table.title)}", "", *lines, "", escape(note), ""])


LATEX = str.maketrans({sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "→": r"$\to$", "✓": r"\checkmark{}", "–": "--",
})  # fmt: skip


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        if re.fullmatch("L_[cdevu]", text):
            return rf"$\mathcal{{L}}_{text[-1]}$"
        return "-{}-".join(part.translate(LATEX) for part in " ".join(text.split()).split("--"))

    rows, note = as_words(table)
    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in rows)
    columns = "".join("l" if isinstance(cell, str) else "c" for cell in table.rows[0])
    return "\n".join([
        r"\begin{table*}", r"\centering", rf"\caption{{{escape(table.title)}. {escape(note)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", r"\end{table*}", "",
    ])  # fmt: skip


def spreadsheet(everything: Iterable[Table]) -> str:
    """A line for each cell, so that the figures stay numbers."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["table", "method", "steps", "losses", "column", "mean", "deviation", "count", "quoted", "note"])
    for table in everything:
        for row in table.rows:
            named = {name: cell for name, cell in zip(table.header, row, strict=True) if isinstance(cell, str)}
            ticks = " ".join(name for name, cell in named.items() if cell == "✓")
            for name, cell in list(zip(table.header, row, strict=True))[table.header.index("Steps") + 1 :]:
                values, reasons, quoted = Cell(reasons=[cell]) if isinstance(cell, str) else cell
                if values or reasons or quoted is not None:
                    words = map(data.as_text, (table.title, named["Method"], named["Steps"], ticks, name))
                    mean = round(statistics.mean(values), 3) if values else quoted
                    deviation = round(statistics.stdev(values), 3) if len(values) > 1 else None
                    note = data.as_text("; ".join(dict.fromkeys(reasons)))
                    writer.writerow([*words, mean, deviation, len(values) or None, int(quoted is not None), note])
    return text.getvalue()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUNS", help="runs, or folders that hold them")
    parser.add_argument("--out", type=Path, default="runs/report", metavar="DIR", help="default: runs/report")
    parser.add_argument("--budget", help="the name of the budget, for the captions")
    args = parser.parse_args(argv)
    budget = f" Budget: {args.budget}." if args.budget else ""
    everything = [table._replace(caption=table.caption + budget) for table in tables(collect(args.runs))]
    texts = {
        "md": "\n".join(map(markdown, everything)),
        "tex": "\n".join([r"% Needs \usepackage{amssymb,booktabs,graphicx}", *map(latex, everything)]),
        "csv": spreadsheet(everything),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for suffix, text in texts.items():
        with data.atomic(args.out / f"tables.{suffix}") as file:
            file.write(text.encode(errors="replace"))
    print(f"{texts['md']}\nThe tables are in {args.out / 'tables'}.md, .tex and .csv")


if __name__ == "__main__":
    with data.clean_errors():
        main()
