"""plot.py, on outputs with known content."""

import json

import pytest
import torch

import data
import plot


def outputs(classes, labelled=True, shift=0):
    labels = torch.arange(classes).repeat(2)
    split = {"labels": labels, "predicted": (labels + shift) % classes, "shown": torch.arange(len(labels))}
    split["features"] = torch.randn(len(labels), 4).half()
    return dict.fromkeys(["source_test", "target", *["target_test"] * labelled], split)


def write(root, method, labelled=True, shift=0):
    folder, classes = root / method / "seed0", ["$a_{", "_b", "c"]
    folder.mkdir(parents=True)
    settings = {"method": method, "seed": 0, "steps": 2}
    result = {"task": "t", "kind": "image", "variant": method, "settings": settings, "classes": classes}
    data.save(folder / "result.json", result | {"target_accuracy": None, "confidence": 0.5})
    data.save(folder / "figures.pt", {"before": {}, "after": outputs(3, labelled, shift), "generated": None})
    (folder / "metrics.jsonl").write_text(json.dumps({"phase": "adapt", "step": 2, "confidence": 0.5}))
    return folder


def test_the_unadapted_matrix_comes_from_the_source_run_beside(tmp_path):
    write(tmp_path, "source", shift=1)
    run = plot.Run(write(tmp_path, "gada"))
    before, after = plot.confusion(plot.stages(run, [run]), run.classes).axes[:2]
    assert before.get_title() == "Source only\n0.0% on the target"
    assert before.images[0].get_array().tolist() == [[0, 100, 0], [0, 0, 100], [100, 0, 0]]
    assert after.get_title() == "GADA\n100.0% on the target"


def test_a_run_without_target_labels(tmp_path):
    folder = write(tmp_path, "gada", labelled=False)
    plot.main([str(folder)])
    expected = {f"{name}.{form}" for name in ("class_shares", "curves", "tsne") for form in ("png", "pdf")}
    assert {path.name for path in (folder / "figures").iterdir()} == expected


def test_the_mean_curve_counts_seeds_that_were_scored_at_other_steps(tmp_path):
    folder = write(tmp_path, "gada")
    runs = [plot.Run(folder), plot.Run(folder)]
    for run, scores in zip(runs, [{2: 0.25, 6: 0.75}, {1: 0, 2: 0.75, 4: 1, 6: 1}], strict=True):
        run.rows = [{"phase": "adapt", "step": step, "confidence": score} for step, score in scores.items()]
    (line,) = plot.comparison([runs]).axes[0].lines
    assert line.get_xydata().tolist() == [[2, 50], [4, 75], [6, 87.5]]


@pytest.mark.parametrize("n", [2, 100])
def test_every_class_and_point_is_drawn(n):
    panels, classes = {"run": outputs(n)}, [f"class {k}" for k in range(n)]
    assert [label.get_text() for label in plot.confusion(panels, classes).axes[0].get_yticklabels()] == classes
    by_class, by_domain = plot.tsne(panels, classes).axes
    assert [len(points.get_offsets()) for points in by_class.collections] == [4] * n
    assert [len(points.get_offsets()) for points in by_domain.collections] == [2 * n] * 2
