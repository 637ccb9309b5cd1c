"""Checks on real data. Each skips unless its dataset is in ./datasets already, and none downloads."""

import collections
import csv
from pathlib import Path
from statistics import mean

import pytest
from conftest import ROOT, metrics, result

import data
import wgan_asc

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("work")]


def linked(*names):
    """Put these datasets in the test's own data folder, so that nothing cached earlier is used."""
    for name in names:
        if not (ROOT / "datasets" / name).exists():
            pytest.skip(f"needs datasets/{name}")
        Path("datasets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("datasets", name).symlink_to(ROOT / "datasets" / name)
    return Path("datasets", names[0])


def test_the_tau_2020_lists(monkeypatch):
    folder = linked(f"dcase/{data.DCASE['tau2020'][0]}")
    with (folder / "meta.csv").open() as file:
        meta = {Path(row["filename"]).name: row for row in csv.DictReader(file, delimiter="\t")}
    monkeypatch.setattr(data.os.path, "isfile", lambda path: Path(path).name in meta)  # the audio is 27 GB
    train, test = (
        data.read_list(folder / "evaluation_setup" / f"fold1_{part}.csv", "audio", True)
        for part in ("train", "evaluate")
    )
    assert (len(train), len(test), len(meta.keys() - {entry.path.name for entry in train + test})) == (
        13_962,
        2968,
        6105,
    )
    seen, tested = (collections.Counter(entry.device for entry in entries) for entries in (train, test))
    assert (seen["a"], sorted(seen)) == (10_215, ["a", "b", "c", "s1", "s2", "s3"])
    assert sorted(tested.keys() - seen.keys()) == ["s4", "s5", "s6"]
    assert sorted({entry.label for entry in train}) == data.SCENES.split()
    for entry in train + test:
        assert (entry.label, entry.device) == (
            meta[entry.path.name]["scene_label"],
            meta[entry.path.name]["source_label"],
        )


def test_a_48_khz_24_bit_stereo_clip_gives_the_papers_431_frames():
    clips = sorted(linked("dcase/clips").glob("*.wav"))
    assert {data.read_file(clip, "audio").shape for clip in clips} == {(431, 64)}


def test_adaptation_gains_on_esc10():
    """The gain is usually near 15 points. Single evaluations swing by 10, so the bar is on their mean."""
    linked("ESC-10", "micirp")
    wgan_asc.main(
        ["--task", "esc10", "--pretrain_steps", "400", "--steps", "100", "--eval_every", "25", "--out", "run"]
    )
    summary, rows = result("run"), [row for row in metrics("run") if row["phase"] == "adapt"]
    print(summary["target_accuracy_before"], [(row["target_accuracy"], row["source_accuracy"]) for row in rows])
    assert mean(row["target_accuracy"] for row in rows) >= summary["target_accuracy_before"] + 0.07
    assert min(mean(row["source_accuracy"] for row in rows), summary["source_accuracy_before"]) >= 0.7
    assert not summary["collapsed"]
