"""The feature cache, and the cache of source models."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import own, train, write

import data

ROOT = Path("datasets")


@pytest.fixture
def files(work):
    return [write(work / f"{n}.wav", n, n) for n in range(3)]


@pytest.fixture
def reads(monkeypatch):
    """The files that have been decoded."""
    seen, read_audio = [], data.read_audio
    monkeypatch.setattr(data, "read_audio", lambda path: seen.append(path) or read_audio(path))
    return seen


def is_current(split, files):
    return np.array_equal(split.rows, np.concatenate([data.read_file(file, "audio") for file in files]))


def test_files_are_decoded_once(files, reads):
    first, second = (data.read_files(ROOT, "audio", files) for _ in range(2))
    assert reads == files
    assert first.content == second.content
    assert is_current(second, files)


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(files):
    before, stamp = data.read_files(ROOT, "audio", files), files[1].stat()
    while files[1].stat().st_ctime_ns == stamp.st_ctime_ns:  # some file systems have a coarse clock
        os.utime(write(files[1], 0, 9), ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = data.read_files(ROOT, "audio", files)
    assert is_current(after, files) and after.content != before.content
    assert len(list(ROOT.rglob("*.rows"))) == 1


def test_another_list_of_files_is_noticed(files):
    for some in (files, files[:2], files[::-1]):
        assert is_current(data.read_files(ROOT, "audio", some), some)


def test_changed_settings_and_code_are_noticed(files, reads, monkeypatch):
    data.read_files(ROOT, "audio", files)
    monkeypatch.setitem(data.PREPROCESSING["audio"], "floor", 1e-3)
    data.read_files(ROOT, "audio", files)
    Path("edited.py").write_text(Path(data.__file__).read_text() + "# an edit\n")
    monkeypatch.setattr(data, "__file__", "edited.py")
    data.read_files(ROOT, "audio", files)
    assert reads == files * 3


@pytest.mark.parametrize("size", [0, 20, 1000])
def test_a_truncated_cache_is_rebuilt(size, files):
    data.read_files(ROOT, "audio", files)
    os.truncate(next(ROOT.rglob("*.rows")), size)
    assert is_current(data.read_files(ROOT, "audio", files), files)


def test_two_jobs_fill_it_once(files):
    together, made = threading.Barrier(2, timeout=60), []

    def make(file):
        made.append(file)
        return data.read_file(file, "audio")

    def job(_):
        together.wait()
        return data.cached(ROOT, "audio", files * 20, make, files)

    with ThreadPoolExecutor(2) as pool:
        assert all(is_current(split, files * 20) for split in pool.map(job, range(2)))
    assert len(made) == 60


def test_threads_keep_the_order_and_pass_errors_on(monkeypatch):
    def double(n):
        if n == 70:
            raise data.InputError("seventy")
        return 2 * n

    monkeypatch.setattr(data.torch, "get_num_threads", lambda: 3)
    assert list(map(str, data.in_threads(double, range(203)))) == [
        "seventy" if n == 70 else str(2 * n) for n in range(203)
    ]


def test_a_source_model_is_not_reused_across_settings_that_shape_it(folders, work, capsys):
    changes = ["", "--seed 1", "--pretrain_steps 3", "--pretrain_lr 0.01", "--augment", "--muon", "--schedule"]
    for n, flags in enumerate([*changes, "--smoothing 0.2", "--net kaggle", "--precision bf16"]):
        base = ["--method", "source", "--net", "fast", "--precision", "fp32"]
        train("wgan_asc", *own(folders["wgan_asc"]), *base, *flags.split(), out=f"run{n}")
        assert "Reusing" not in capsys.readouterr().out, flags
