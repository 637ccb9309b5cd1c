"""Each built-in task on small files in its real format, and downloads from a server on this host."""

import bz2
import collections
import gzip
import hashlib
import io
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import soundfile
import torch
import torch.nn.functional as F
from conftest import Payload, metrics, result, sound, train, weights
from PIL import Image
from torchvision import datasets

import data
import gada
import predict
import wgan_asc

pytestmark = pytest.mark.usefixtures("work")
DATA = Path("datasets")
DIGITS = [3, 0, 9, 1]


def load(script, *flags):
    return data.load_task(script.parse_args(flags), "audio" if script is wgan_asc else "image")


def put(path, content):
    """Write a file and return its md5."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return hashlib.md5(content).hexdigest()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def encoded(samples, kind="WAV", subtype="PCM_24"):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, 44100, subtype, format=kind)
    return buffer.getvalue()


# Images


def marked(labels, side, channels):
    """(n, side, side, channels): dark, but for 100 + label in the first channel of the top right quarter."""
    images = np.zeros((len(labels), side, side, channels), np.uint8)
    images[:, : side // 2, side // 2 :, 0] = 100 + np.array(labels)[:, None, None]
    return images


def marks(split, grey=False):
    """The labels drawn by `marked`, after checking orientation and channel order."""
    images = torch.cat([batch for batch, _ in split])
    assert (images.shape[1:], images.dtype) == ((32, 32, 3), torch.uint8)
    assert not images[:, 20:].any() and not images[:, :, :12].any()
    assert torch.equal(images[..., 2], images[..., 0]) if grey else not images[..., 1:].any()
    return (images[:, 4, 28, 0] - 100).tolist()


def idx_files():
    files = {}
    for part, labels in {"train": DIGITS, "t10k": DIGITS[:2]}.items():
        header = struct.pack(">4I", 2051, len(labels), 28, 28)
        files[f"{part}-images-idx3-ubyte"] = header + marked(labels, 28, 1).tobytes()
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">2I", 2049, len(labels)) + bytes(labels)
    return files


def write_mnist(_):
    for name, content in idx_files().items():
        put(DATA / "MNIST" / "raw" / name, content)


def write_usps(_):
    for name, labels in {"usps.bz2": DIGITS, "usps.t.bz2": DIGITS[:2]}.items():
        rows = (marked(labels, 16, 1).reshape(len(labels), -1) + 0.01) / 127.5 - 1
        cells = [" ".join(f"{i}:{value:.6f}" for i, value in enumerate(row, 1)) for row in rows]
        put(DATA / name, bz2.compress("".join(f"{k + 1} {c}\n" for k, c in zip(labels, cells, strict=True)).encode()))


def mat(labels, stored):
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, {"X": marked(labels, 32, 3).transpose(1, 2, 3, 0), "y": np.uint8(stored)[:, None]})
    return buffer.getvalue()


def write_svhn(monkeypatch):
    for part, labels in {"train": DIGITS, "test": DIGITS[:2]}.items():
        checksum = put(DATA / f"{part}_32x32.mat", mat(labels, [label or 10 for label in labels]))
        monkeypatch.setitem(datasets.SVHN.split_list, part, [*datasets.SVHN.split_list[part][:2], checksum])


def write_digits(_):
    for part, labels in {"train": DIGITS, "test": DIGITS[:2]}.items():
        put(DATA / f"synth_{part}_32x32.mat", mat(labels, labels))


def write_mnistm(_):
    for part, labels in {"train": DIGITS, "test": DIGITS[:2]}.items():
        folder = DATA / "mnist_m" / f"mnist_m_{part}"
        folder.mkdir(parents=True)
        for n, image in enumerate(marked(labels, 32, 3)):
            Image.fromarray(image).save(folder / f"{n:08}.png")
        Path(f"{folder}_labels.txt").write_text("".join(f"{n:08}.png {k}\n" for n, k in enumerate(labels)))


WRITERS = {"mnist": write_mnist, "usps": write_usps, "svhn": write_svhn, "digits": write_digits, "mnistm": write_mnistm}


@pytest.mark.parametrize(
    "name", ["mnist-svhn", "svhn-mnist", "mnist-mnistm", "digits-svhn", "mnist-usps", "usps-mnist"]
)
def test_digit_tasks(name, monkeypatch):
    source, target = name.split("-")
    for domain in (source, target):
        WRITERS[domain](monkeypatch)
    task, grey = load(gada, "--task", name), ("mnist", "usps")
    assert task.classes == list("0123456789")
    assert marks(task.source, source in grey) == task.source.labels.tolist() == DIGITS
    assert marks(task.source_test, source in grey) == task.source_test.labels.tolist() == DIGITS[:2]
    assert marks(task.target_test, target in grey) == task.target_test.labels.tolist() == DIGITS[:2]
    assert (marks(task.target, target in grey), task.target.labels.tolist()) == (DIGITS, [-1] * 4)


def test_svhn_to_mnist_discriminates_on_the_logits(monkeypatch):
    write_svhn(monkeypatch)
    write_mnist(monkeypatch)
    for name, width in {"svhn-mnist": 10, "mnist-svhn": 1600}.items():
        run = train("gada", "--task", name, "--steps", 1, out=name)
        assert data.load(run / "checkpoint.pt")["states"]["discriminator"]["0.weight"].shape == (500, width)


def test_cifar_and_stl_share_nine_classes_by_name(monkeypatch):
    cifar = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    stl = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]
    folder, labels = DATA / "cifar-10-batches-py", list(range(10))
    batch = pickle.dumps({"data": marked(labels, 32, 3).transpose(0, 3, 1, 2).reshape(10, -1), "labels": labels}, 2)
    for listed in ("train_list", "test_list"):
        files = [[name, put(folder / name, batch)] for name, _ in getattr(datasets.CIFAR10, listed)]
        monkeypatch.setattr(datasets.CIFAR10, listed, files)
    monkeypatch.setitem(
        datasets.CIFAR10.meta, "md5", put(folder / "batches.meta", pickle.dumps({"label_names": cifar}))
    )
    folder = DATA / "stl10_binary"  # column-major images, and labels from 1
    content = {"X.bin": marked(labels, 96, 3).transpose(0, 3, 2, 1).tobytes(), "y.bin": bytes(range(1, 11))}
    for listed in ("train_list", "test_list"):
        files = [[name, put(folder / name, content[name[-5:]])] for name, _ in getattr(datasets.STL10, listed)]
        monkeypatch.setattr(datasets.STL10, listed, files)
    put(folder / "class_names.txt", "\n".join(stl).encode())

    task = load(gada, "--task", "cifar-stl")
    assert task.classes == [name for name in cifar if name != "frog"]
    assert [len(split) for split in (task.source, task.target, task.source_test, task.target_test)] == [45, 9, 9, 9]
    for split, names in ((task.source_test, cifar), (task.target_test, stl)):
        assert [task.classes[k] for k in split.labels] == [names[k].replace("car", "automobile") for k in marks(split)]
    assert marks(load(gada, "--task", "stl-cifar").source) == [0, 1, 2, 3, 4, 5, 6, 8, 9]


def test_mnist_is_downloaded_once(server, monkeypatch):
    server.files = {f"/{name}.gz": gzip.compress(content) for name, content in idx_files().items()}
    resources = [(name[1:], hashlib.md5(content).hexdigest()) for name, content in server.files.items()]
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{server.url}/"])
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    assert data.images("mnist", DATA, True).labels.tolist() == DIGITS
    server.files.clear()
    assert data.images("mnist", DATA, False).labels.tolist() == DIGITS[:2]


@pytest.mark.parametrize(
    ("name", "file"), [("mnistm", "mnist_m_train_labels.txt"), ("digits", "synth_train_32x32.mat")]
)
def test_a_dataset_that_is_fetched_by_hand_says_how(name, file):
    with pytest.raises(data.InputError, match=f"{file} is missing from datasets.*ganin"):
        data.images(name, DATA, True)


def test_damaged_hand_placed_datasets_are_named():
    write_mnistm(None)
    (DATA / "mnist_m" / "mnist_m_train" / "00000002.png").unlink()
    with pytest.raises(data.InputError, match="00000002.png"):
        data.images("mnistm", DATA, True)
    for content in (b"<html>Not found</html>" * 20, mat(DIGITS, DIGITS)[:3000]):
        put(DATA / "synth_train_32x32.mat", content)
        with pytest.raises(data.InputError, match="synth_train_32x32.mat is damaged"):
            data.images("digits", DATA, True)


def test_the_image_demo_is_announced_and_validation_leaves_its_test_split_alone(capsys):
    task, validating = load(gada), load(gada, "--validate")
    assert "synthetic" in capsys.readouterr().out
    assert task.source.labels.bincount().tolist() == [500] * 10
    assert validating.target_test.content == task.target.content != task.target_test.content
    assert len(validating.target) + len(validating.target_test) == len(task.target)
    assert not set(validating.target.starts.tolist()) & set(validating.target_test.starts.tolist())


def test_the_audio_demo_is_announced_and_keeps_its_devices_and_splits_apart(monkeypatch, capsys):
    def placeholders(root, kind, items, make, files):
        assert make(items[0]).shape[0] >= data.MIN_FRAMES
        return data.Split.of(torch.zeros(len(items), 64))

    monkeypatch.setattr(data, "cached", placeholders)
    task = load(wgan_asc)
    splits = task.source, task.source_test, task.target, task.target_test
    assert "synthetic" in capsys.readouterr().out
    assert [set(split.devices) for split in splits] == [{"a"}, {"a"}, {"b", "c"}, {"b", "c"}]
    assert len({start for split in splits for start in split.starts.tolist()}) == sum(map(len, splits))


# DCASE


def dcase_files(name):
    """A release as {path: bytes}. Only parks are silent, and device s4 is only in the test list."""
    title, files, extra = data.DCASE[name][0], {}, "-3" * (name == "tau2022")
    others = ["b", "c"] + ["s1"] * (name != "tut2018")
    for part, devices in {"train": ["a"] * 4 + others, "evaluate": ["a", *others] + ["s4"] * (len(others) > 2)}.items():
        lines = [] if name == "tut2018" else ["filename\tscene_label"]
        for scene in ("street_traffic", "park"):
            for n, device in enumerate(devices):
                clip = f"audio/{scene}-lyon-{len(part)}-{n}{extra}-{device}.wav"
                files[f"{title}/{clip}"] = encoded(sound(0, n, 0.1) * (scene != "park"))
                lines.append(f"{clip}\t{scene}")
        text = "".join(line + ("\r\n" if name == "tau2022" else "\n") for line in lines)
        files[f"{title}/evaluation_setup/fold1_{part}.{'txt' if name == 'tut2018' else 'csv'}"] = text.encode()
    return files


@pytest.fixture
def zenodo(server, monkeypatch):
    """tut2018 as three archives on the server. Returns their paths there."""
    (title, record, gigabytes, _), files = data.DCASE["tut2018"], dcase_files("tut2018")
    for part, word in {"meta": "/evaluation_setup/", "audio.1": "/park", "audio.2": "/street"}.items():
        server.files[f"/{record}/files/{title}.{part}.zip"] = zipped({k: v for k, v in files.items() if word in k})
    checksums = " ".join(hashlib.md5(content).hexdigest() for content in server.files.values())
    monkeypatch.setitem(data.DCASE, "tut2018", (title, record, gigabytes, checksums))
    monkeypatch.setattr(data, "ZENODO", server.url)
    return list(server.files)


@pytest.mark.parametrize(
    ("name", "frames", "seen", "tested"),
    [
        ("tut2018", 431, {"b", "c"}, {"b", "c"}),
        ("tau2020", 431, {"b", "c", "s1"}, {"b", "c", "s1", "s4"}),
        ("tau2022", 187, {"b", "c", "s1"}, {"b", "c", "s1", "s4"}),
    ],
)
def test_dcase_unpacked_by_hand(name, frames, seen, tested):
    for path, content in dcase_files(name).items():
        put(DATA / "dcase" / path, content)
    task = load(wgan_asc, "--task", name)
    assert (task.classes, task.source.frames) == (["park", "street_traffic"], frames)
    assert [len(split) for split in (task.source, task.source_validation, task.source_test)] == [6, 2, 2]
    assert {*task.source.devices, *task.source_validation.devices, *task.source_test.devices} == {"a"}
    assert (set(task.target.devices), set(task.target_test.devices)) == (seen, tested)
    for split in (task.source, task.source_test, task.target_test):
        assert split.labels.tolist() == (split.rows[split.starts, 10] > -11).tolist()


def test_dcase_keeps_the_source_epoch_with_the_best_validation_accuracy(zenodo, monkeypatch):
    accuracies, scores = iter([0.5, 0.9, 0.7]), data.scores

    def scripted(splits, outputs):
        return scores(splits, outputs) | ({"validation_accuracy": next(accuracies)} if "validation" in splits else {})

    monkeypatch.setattr(data, "scores", scripted)
    run = train("wgan_asc", "--task", "tut2018", "--method", "source", "--pretrain_steps", 3, "--net", "fast")
    assert [row["validation_accuracy"] for row in metrics(run)] == [0.5, 0.9, 0.7]
    assert {int(value) for name, value in weights(run).items() if name.endswith("num_batches_tracked")} == {2}
    assert result(run)["device_accuracy"].keys() == {"a", "b", "c"}


def test_the_size_is_stated_before_the_download(zenodo, server, monkeypatch, capsys):
    said, download = [], data.download
    monkeypatch.setattr(data, "download", lambda *args: (said.append(capsys.readouterr().out), download(*args)))
    for _ in range(2):
        assert len(data.dcase("tut2018", DATA).target) == 4
    assert "11.3 GB" in said[0]
    assert server.requests == zenodo


def test_an_interrupted_download_keeps_the_finished_archives(zenodo, server):
    server.cut.add(zenodo[2])
    with pytest.raises(data.InputError, match="audio.2.zip.*closed early"):
        data.dcase("tut2018", DATA)
    assert sorted(path.name for path in DATA.rglob("*.zip*")) == sorted(Path(path).name for path in zenodo[:2])
    server.cut.clear()
    assert len(data.dcase("tut2018", DATA).target) == 4
    assert server.requests == [*zenodo, zenodo[2]]


def test_a_download_with_the_wrong_checksum_is_discarded(zenodo, server):
    server.files[zenodo[0]] += b"!"
    with pytest.raises(data.InputError, match="meta.zip.*wrong md5"):
        data.dcase("tut2018", DATA)
    assert not list(DATA.rglob("*.zip*"))


def test_archives_placed_by_hand_are_checked_and_need_no_network(zenodo, server):
    for path in zenodo:
        put(DATA / "dcase" / Path(path).name, server.files[path][:-1] if path == zenodo[1] else server.files[path])
    with pytest.raises(data.InputError, match="audio.1.zip is damaged"):
        data.dcase("tut2018", DATA)
    put(DATA / "dcase" / Path(zenodo[1]).name, server.files[zenodo[1]])
    assert len(data.dcase("tut2018", DATA).target) == 4
    assert not server.requests


# ESC-10


@pytest.fixture
def esc10(server, monkeypatch):
    """Two classes in five folds. Microphone b is a plain gain, and c removes the low end."""
    clips = {
        f"ESC-10-{data.ESC10_COMMIT}/{name}/{fold}-1000{label}-A.ogg": encoded(sound(label, fold), "OGG", "VORBIS")
        for label, name in enumerate(["001 - Dog bark", "002 - Rain"])
        for fold in range(1, 6)
    }
    server.files["/esc.zip"] = zipped(clips)
    monkeypatch.setattr(data, "ESC10_URL", f"{server.url}/esc.zip")
    monkeypatch.setattr(data, "ESC10_DIGEST", data.digest(sorted(hashlib.md5(c).hexdigest() for c in clips.values())))
    monkeypatch.setattr(data, "MICIRP_URL", server.url)
    for device, response in {"b": [0.1, 0], "c": [0.5, -0.5]}.items():
        content = server.files[f"/{device}.wav"] = encoded(np.array(response))
        monkeypatch.setitem(data.MICROPHONES, device, (f"{device}.wav", hashlib.md5(content).hexdigest()))


def test_esc10(esc10, server, capsys):
    task = load(wgan_asc, "--task", "esc10", "--fold", "2")
    assert "simulated" in capsys.readouterr().out
    assert task.classes == ["Dog bark", "Rain"]
    assert (task.source.frames, set(task.source.lengths.tolist())) == (216, {216})
    assert (task.source.labels.tolist(), task.source_test.labels.tolist()) == ([0] * 4 + [1] * 4, [0, 1])
    assert (task.source_test.starts // 216).tolist() == [1, 6]  # the second clip of each class
    assert (task.target.devices.tolist(), task.target_test.devices.tolist()) == (["b"] * 8 + ["c"] * 8, list("bbcc"))
    a, (b, c) = next(iter(task.source_test))[0].float(), next(iter(task.target_test))[0].float().chunk(2)
    assert 0 < (b - a).abs().mean() < 0.05  # unit energy undoes the gain; the noise is each device's own
    assert (c - a)[..., :10].mean() < -2

    validating = load(wgan_asc, "--task", "esc10", "--fold", "2", "--validate", "--seed", "1")
    assert (validating.source_test.starts // 216).tolist() == [2, 7]
    assert (validating.source.starts // 216).tolist() == [0, 3, 4, 5, 8, 9]
    assert sorted(server.requests) == sorted(server.files)


def test_an_esc10_archive_with_other_clips_is_refused(esc10, monkeypatch):
    monkeypatch.setattr(data, "ESC10_DIGEST", "0" * 16)
    with pytest.raises(data.InputError, match="ESC-10.zip has the wrong clips"):
        data.esc10_files(DATA)
    assert not (DATA / "ESC-10").exists()


# The released features and weights


@pytest.fixture
def released(work):
    """Writes them, and returns the test features and the weights."""
    folder = DATA / "released"
    for part in ("training", "validation", "test"):
        features = {
            device: torch.randn(n, 1, 64, 431).half().double() for device, n in {"A": 3, "B": 2, "C": 1}.items()
        }
        labels = {
            device: torch.eye(10)[first:][: len(features[device])]
            for device, first in zip("ABC", (7, 2, 5), strict=True)
        }
        put(folder / f"{part}_features.p", pickle.dumps(features, 2))
        put(folder / f"{part}_scene_labels.p", pickle.dumps(labels, 2))
    sizes = [(1, 48, 11), (48, 128, 5), (128, 192, 3), (192, 192, 3), (192, 128, 3)]
    layers = {f"cnn_{n}": torch.nn.Conv2d(*size) for n, size in enumerate(sizes, 1)}
    extractor = collections.OrderedDict(torch.nn.ModuleDict(layers).state_dict())
    for n, width in enumerate((48, 128, 128), 1):
        extractor |= {f"bn_{n}.{k}": 0.5 + torch.rand(width) for k in ("weight", "bias", "running_mean", "running_var")}
    classifier = torch.nn.Module()
    classifier.linear_layers = torch.nn.ModuleList([torch.nn.Linear(1536, 256), torch.nn.Linear(256, 256)])
    classifier.output_layer = torch.nn.Linear(256, 10)
    for name, state in {"non_adapted_cnn": extractor, "label_classifier": classifier.state_dict()}.items():
        torch.save(state, folder / f"{name}.pytorch", _use_new_zipfile_serialization=False)
    return features, extractor | classifier.state_dict()


def released_network(x, state):
    """The authors' network, by the names in their files."""

    def layer(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def pool(x, stride, name):
        x = F.max_pool2d(x, 3, stride)
        return F.batch_norm(x, state[f"{name}.running_mean"], state[f"{name}.running_var"], *layer(name))

    x = pool(F.conv2d(x, *layer("cnn_1"), (2, 3), 5).relu(), (1, 2), "bn_1")
    x = pool(F.conv2d(x, *layer("cnn_2"), (2, 3), 2).relu(), 2, "bn_2")
    x = F.conv2d(F.conv2d(x, *layer("cnn_3"), 1, 1).relu(), *layer("cnn_4"), 1, 1).relu()
    x = pool(F.conv2d(x, *layer("cnn_5")).relu(), (1, 2), "bn_3").flatten(1)
    x = F.linear(F.linear(x, *layer("linear_layers.0")).relu(), *layer("linear_layers.1")).relu()
    return x, F.linear(x, *layer("output_layer"))


def test_released_weights_are_evaluated_and_adapted(released):
    features, state = released
    for method in ("source", "wgan"):
        run = train("wgan_asc", "--task", "tut2018", "--released", "--method", method, out=method)
        before = data.load(run / "figures.pt")["before"]
        hidden, logits = released_network(torch.cat([features["B"], features["C"]]).float(), state)
        torch.testing.assert_close(before["target_test"]["features"].float(), hidden, rtol=2e-3, atol=1e-4)
        assert before["target_test"]["predicted"].tolist() == logits.argmax(1).tolist()
        assert [before[name]["labels"].tolist() for name in ("source_test", "target_test")] == [[7, 8, 9], [2, 3, 5]]
        assert torch.equal(weights(run)["extractor.0.weight"], state["cnn_1.weight"]) == (method == "source")
    with pytest.raises(data.InputError, match="released features"):
        predict.main(["wgan", "clip.wav"])


def nested(payload):
    """A pickle that hands `payload` to torch's own loader, as a pickled tensor does with its storage."""

    class Storage:
        def __reduce__(self):
            buffer = io.BytesIO()
            torch.save(payload, buffer, _use_new_zipfile_serialization=False)
            return torch.storage._load_from_bytes, (buffer.getvalue(),)

    return Storage()


@pytest.mark.parametrize(
    ("name", "wrap"), [("test_features.p", dict), ("test_features.p", nested), ("label_classifier.pytorch", dict)]
)
def test_released_files_cannot_run_code(name, wrap, released, work):
    put(DATA / "released" / name, pickle.dumps(wrap({"A": Payload(work / "ran")}), 2))
    with pytest.raises(data.InputError, match=name):
        train("wgan_asc", "--task", "tut2018", "--released")
    assert not (work / "ran").exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_released_weights_keep_their_views_and_types_and_a_cut_file_is_named(zipped, released):
    whole, path = torch.randn(4, 6), DATA / "released" / "target_cnn.pytorch"
    state = {"whole": whole, "view": whole.T[2:, 1::2], "count": torch.tensor(7), "wide": whole.double()}
    state["bytes"] = torch.eye(3, dtype=torch.uint8)
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(data.released_weights(DATA, path.name)[0], state, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(data.InputError, match="target_cnn.pytorch cannot be read"):
        data.released_weights(DATA, path.name)


def test_missing_or_mismatched_released_weights_are_named(released):
    with pytest.raises(data.InputError, match="adapted_cnn.pt is missing.*2649151"):
        train("wgan_asc", "--task", "tut2018", "--released", "adapted_cnn.pt")
    shutil.copy(DATA / "released" / "label_classifier.pytorch", DATA / "released" / "adapted_cnn.pt")
    with pytest.raises(data.InputError, match="cnn_1"):
        train("wgan_asc", "--task", "tut2018", "--released", "adapted_cnn.pt")
