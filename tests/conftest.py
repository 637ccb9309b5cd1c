"""Tiny datasets, ways to run the scripts on them, and a guard that keeps the tests off the network."""

import contextlib
import http.server
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import data
import wgan_asc

ROOT = Path(__file__).parents[1]
CLASSES = ["bell", "drum", "horn"]
KIND = {"wgan_asc": "audio", "gada": "image"}
RECIPES = [(script, recipe) for script in KIND for recipe in ("paper", "plus")]

# One thread for each worker and for what it starts, which also makes their results comparable.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "real: needs the real data in ./datasets, and skips without it")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Fail any test that looks up or connects to a host other than this one."""
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def check(host):
        if host not in ("127.0.0.1", "::1", "localhost"):
            pytest.fail(f"the test tried to reach {host}")

    def guarded_look_up(host, *args, **options):
        check(host)
        return look_up(host, *args, **options)

    def guarded_connect(self, address):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            check(address[0])
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setenv("no_proxy", "*")  # a proxy on this host would be a way out


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty working directory. Checkpoints are large, so they do not outlive the test."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for path in tmp_path.rglob("*.pt"):
        path.unlink()


# Files


def sound(label, seed, seconds=0.3, rate=44100):
    """A tone whose pitch is the class, in noise."""
    rng, time = np.random.default_rng([label, seed]), np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * 400 * 2**label * rng.uniform(0.95, 1.05) * time)
    return rng.uniform(0.2, 0.3) * tone + 0.02 * rng.standard_normal(len(time))


def picture(label, seed, side=32):
    """A bright bar whose place is the class, in noise."""
    pixels = np.random.default_rng([label, seed]).integers(0, 100, (side, side, 3), np.uint8)
    pixels[label * side // 3 : (label + 1) * side // 3] += 150
    return pixels


def write(path, label=0, seed=0, device=""):
    """A recording or an image, by the suffix of `path`. A `device` colours it."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".png", ".jpg"):
        pixels = picture(label, seed)
        Image.fromarray(pixels // 2 + 60 if device else pixels).save(path)
    else:
        response = {"": [1], "phone": [0.1, 0.09, 0.05], "tablet": [1.5, -1.2], "watch": [0.01, 0, 0, 0, -0.009]}
        soundfile.write(path, np.convolve(sound(label, seed), response[device], "same"), 44100)
    return path


def make_folders(root, kind):
    """source/<class>/ (4 files each), target/<device>/ (10 each) and test/<class>/ (2 each)."""
    suffix = "wav" if kind == "audio" else "png"
    for label, name in enumerate(CLASSES):
        for n in range(4):
            write(root / "source" / name / f"{n}.{suffix}", label, n)
        for n, device in enumerate(("phone", "tablet")):
            write(root / "test" / name / f"{n}.{suffix}", label, 50 + n, device)
    for k, device in enumerate(("phone", "tablet")):
        for n in range(10):
            write(root / "target" / device / f"{n}.{suffix}", n % 3, 100 + 10 * k + n, device)
    return root


def own(root):
    return ["--source", root / "source", "--target", root / "target", "--target_test", root / "test"]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The folders for each script. Shared: a test that changes files calls `make_folders` itself."""
    return {script: make_folders(tmp_path_factory.mktemp(kind), kind) for script, kind in KIND.items()}


# Running the scripts


def brief(script, *flags):
    """The flags of a very short run. Later flags override earlier ones."""
    short = ["--steps", 2, "--batch_size", 4, "--eval_every", 1000, "--device", "cpu"]
    return [str(flag) for flag in (*short, *["--pretrain_steps", 2] * (script == "wgan_asc"), *flags)]


@contextlib.contextmanager
def small_constants():
    """Shrink the two costs that have no flag."""
    with mock.patch.multiple(wgan_asc, SOURCE_BATCH=6, CRITIC_WARM_UP=3):
        yield


def train(script, *flags, out="run"):
    """Run a script's `main` briefly in this process, and return the run folder."""
    with small_constants():
        importlib.import_module(script).main(brief(script, *flags, *(["--out", out] if out else [])))
    return Path(out) if out else None


def command(*words, **options):
    """Run a program to its end. It is outside the guard, so it must be given data that needs no download."""
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)


@pytest.fixture(scope="session")
def trained(folders, tmp_path_factory):
    """`trained(script, recipe)` is a finished run on `folders`. Shared: copy it before changing it."""
    root = tmp_path_factory.mktemp("trained")

    def get(script, recipe="paper"):
        out = root / f"{script}-{recipe}"
        if not (out / "result.json").exists():
            train(script, *own(folders[script]), "--recipe", recipe, "--data_dir", root / "datasets", out=out)
        return out

    yield get
    shutil.rmtree(root)


# Reading a run


def result(run):
    return json.loads(Path(run, "result.json").read_text())


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return torch.load(Path(run, "model.pt"), weights_only=True)["weights"]


def checkpoint(run):
    return torch.load(Path(run, "checkpoint.pt"), "cpu", weights_only=True)


def same(these, those):
    """Whether two state dicts are bit-identical."""
    return these.keys() == those.keys() and all(torch.equal(these[name], those[name]) for name in these)


def assert_same_run(run, other):
    """Everything but the timings is identical."""
    assert same(weights(run), weights(other))
    assert metrics(run) == metrics(other)
    assert Path(run, "predictions.csv").read_bytes() == Path(other, "predictions.csv").read_bytes()
    timings = {"train_seconds": 0, "steps_per_second": 0}
    assert result(run) | timings == result(other) | timings


def snapshot(folder):
    return {path.name: data.md5(path) for path in Path(folder).iterdir() if path.name != ".lock"}


class Crash(BaseException):
    """Ends a run with no chance to save."""


@contextlib.contextmanager
def crash_at(phase, step):
    """Expect a run inside this block to reach that step, and end it there."""
    watch = data.Run.watch

    def watch_or_crash(run, losses):
        if (run.phase, run.progress["phases"][run.phase]["done"]) == (phase, step):
            raise Crash
        watch(run, losses)

    with mock.patch.object(data.Run, "watch", watch_or_crash), pytest.raises(Crash):
        yield


class Payload:
    """When unpickled freely, it makes the folder `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


# A download site


@pytest.fixture
def server():
    """Serves `files` (path to bytes) at `url`, notes each of its `requests`, and cuts off the paths in `cut`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self.path)
            if self.path not in site.files:
                return self.send_error(404)
            content = site.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if self.path in site.cut else content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.requests, site.cut, site.url = {}, [], set(), f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()
