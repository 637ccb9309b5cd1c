"""Defaults against the papers, the names of runs, and what each method trains with."""

import pytest
import torch
from conftest import checkpoint, metrics, own, result, same, train, weights

import data
import dirtt
import gada
import wgan_asc


def loss_weights(*flags):
    args = gada.parse_args(flags)
    return args.lambda_d, args.lambda_s, args.lambda_t, args.lambda_u


@pytest.mark.parametrize(
    ("task", "row", "lr", "net", "instance_norm"),
    [
        ("mnist-svhn", (0.01, 1, 0.01, 1), 2e-4, "small", True),
        ("svhn-mnist", (0.01, 0, 0, 1), 2e-4, "small", True),
        ("mnist-mnistm", (0.01, 0, 0.01, 1), 2e-4, "small", False),
        ("digits-svhn", (0.01, 1, 0.01, 1), 2e-4, "small", True),
        ("cifar-stl", (0, 0, 0, 1), 1e-3, "large", False),
        ("stl-cifar", (0, 0, 0.1, 1), 1e-3, "large", False),
        ("mnist-usps", (0.01, 0, 0.01, 1), 2e-4, "small", False),
        ("usps-mnist", (0.01, 0, 0.01, 1), 2e-4, "small", False),
    ],
)
def test_table_s6(task, row, lr, net, instance_norm):
    args = gada.parse_args(["--task", task])
    assert loss_weights("--task", task) == row
    assert (args.lr, args.net, args.instance_norm) == (lr, net, instance_norm)
    assert (args.steps, args.batch_size, args.radius) == (200_000, 64, 3.5)


@pytest.mark.parametrize(
    ("task", "method", "expected"),
    [
        ("mnist-svhn", "vada", (0.01, 1, 0.01, 0)),
        ("svhn-mnist", "vada", (0.01, 0, 0.01, 0)),
        ("cifar-stl", "vada", (0, 0, 0.1, 0)),
        ("mnist-svhn", "dann", (0.01, 0, 0, 0)),
        ("stl-cifar", "dann", (0.01, 0, 0, 0)),
        ("mnist-svhn", "source", (0, 0, 0, 0)),
    ],
)
def test_a_baseline_keeps_its_defining_loss(task, method, expected):
    assert loss_weights("--task", task, "--method", method) == expected


@pytest.mark.parametrize(("task", "images", "epochs"), [("cifar-stl", 4500, 15), ("stl-cifar", 45_000, 100)])
def test_generator_pretraining_lasts_the_papers_epochs(task, images, epochs):
    assert gada.parse_args(["--task", task]).pretrain_steps == pytest.approx(images * epochs / 64, abs=1)


def test_the_audio_defaults_are_the_papers():
    args, audasc = (wgan_asc.parse_args(["--task", "tut2018", "--method", method]) for method in ("wgan", "audasc"))
    assert (args.lr, args.clip, args.n_critic, args.batch_size, args.steps) == (5e-5, 0.01, 5, 16, 21_000)
    assert (args.net, args.pretrain_lr, wgan_asc.SOURCE_BATCH, wgan_asc.CRITIC_WARM_UP) == ("kaggle", 1e-4, 38, 115)
    assert not any((args.augment, args.muon, args.schedule, args.shift_bands, args.imitate, args.smoothing))
    assert (audasc.lr, audasc.steps) == (1e-4, 165_000)


def dirtt_after(work, *flags):
    settings = data.settings_of(gada.parse_args(flags))
    config = {"settings": settings, "locations": {"data_dir": str(work)}, "kind": "image", "variant": "gada"}
    for name, content in {"config.json": config, "model.pt": {}, "result.json": {}}.items():
        data.save(work / name, content)
    return dirtt.parse_args(["--init", str(work)])


@pytest.mark.parametrize(
    ("task", "lr", "lambda_t", "beta"),
    [("mnist-svhn", 2e-4, 0.01, 0.01), ("svhn-mnist", 2e-4, 0.01, 0.01), ("stl-cifar", 1e-3, 0.1, 0.1)],
)
def test_dirtt_takes_its_defaults_from_the_run(task, lr, lambda_t, beta, work):
    args = dirtt_after(work, "--task", task, "--seed", "3")
    assert (args.lr, args.lambda_t, args.beta, args.steps, args.interval) == (lr, lambda_t, beta, 200_000, 5000)
    assert (args.seed, args.variant, args.data_dir) == (3, "gada+dirtt", str(work))


def test_dirtt_is_gentler_after_plus(work):
    paper, plus = (dirtt_after(work, "--recipe", recipe) for recipe in ("paper", "plus"))
    assert (paper.lr, paper.radius, plus.lr, plus.radius) == (2e-4, 3.5, 2e-5, 0.5)


@pytest.mark.parametrize(
    ("script", "flags", "variant"),
    [
        (wgan_asc, "--lr 5e-5 --clip 0.01 --n_critic 5", "wgan"),
        (wgan_asc, "--seed 2 --device cpu --save_every 1 --eval_every 3 --data_dir elsewhere", "wgan"),
        (wgan_asc, "--task esc10 --fold 2 --recipe plus --no-muon", "wgan-plus-fold2-no_muon"),
        (gada, "--method vada --lambda_s 1 --no-entropy", "vada-no_entropy-lambda_s1"),
    ],
)
def test_the_variant_names_what_differs_from_the_defaults(script, flags, variant):
    assert script.parse_args(flags.split()).variant == variant


@pytest.mark.parametrize(
    ("flags", "losses"),
    [
        ("--method dann", "domain discriminator"),
        ("--method vada --lambda_s 1 --no-vat", "domain discriminator entropy"),
        ("--method vada --lambda_s 1 --no-entropy --lambda_d 0", "source_vat target_vat"),
        ("--lambda_t 0 --lambda_d 0", "extra_class feature_matching"),
    ],
)
def test_any_loss_of_table_2_can_be_switched_off(flags, losses, folders, work):
    (row,) = metrics(train("gada", *own(folders["gada"]), *flags.split()))
    scores = {"phase", "step", "source_accuracy", "target_accuracy", "confidence", "class_shares"}
    assert row.keys() - scores == {"classification", *losses.split()}


@pytest.mark.parametrize(
    ("flags", "bias"),
    [("", -1.6), ("--method dann --lambda_u 1", -1.6), ("--no-even_odds", 0), ("--method dann --even_odds", 0)],
)
def test_even_odds_come_with_the_extra_class(flags, bias, folders, work):
    run = train("gada", *own(folders["gada"]), *flags.split(), "--steps", 1)
    assert weights(run)["output.1.bias"].tolist() == pytest.approx([bias] * 3, abs=0.01)


def test_the_large_generator_is_pretrained_then_fine_tuned_slowly(folders, work):
    run = train("gada", *own(folders["gada"]), "--net", "large", "--pretrain_steps", 2, "--steps", 1)
    states = checkpoint(run)["states"]
    rates = {name: state["param_groups"][0]["lr"] for name, state in states.items() if "param_groups" in state}
    assert (rates["pretrain_optimizer"], rates["judge_optimizer"], rates["generator_optimizer"]) == (1e-4, 1e-3, 2e-5)
    assert [(row["phase"], row["step"]) for row in metrics(run)] == [("generator", 2), ("adapt", 1)]
    assert data.load(run / "figures.pt")["generated"].shape == (64, 3, 32, 32)


def test_one_source_model_serves_every_audio_method(folders, work, capsys):
    runs = {}
    for method in ("source", "bands", "wgan", "audasc"):
        runs[method] = train("wgan_asc", *own(folders["wgan_asc"]), "--method", method, "--steps", 11, out=method)
        assert ("Reusing the source model" in capsys.readouterr().out) == (method != "source")
    source = weights(runs.pop("source"))
    for method, run in runs.items():
        changed = {name.split(".")[0] for name, value in weights(run).items() if not torch.equal(value, source[name])}
        assert changed == ({"bands"} if method == "bands" else {"extractor"})  # the classifier stays frozen
        assert result(run)["confidence_before"] == result("source")["confidence"]
    states = checkpoint("audasc")["states"]  # the discriminator moves on every tenth step
    assert [states[name]["state"][0]["step"] for name in ("optimizer", "discriminator_optimizer")] == [11, 2]


def test_band_matching_gives_each_device_the_sources_statistics(folders, work):
    flags = [*own(folders["wgan_asc"]), "--method", "bands"]
    bands = weights(train("wgan_asc", *flags))
    task = data.load_task(wgan_asc.parse_args(list(map(str, flags))), "audio")
    for row, split in enumerate([task.source, *(task.target[task.target.devices == d] for d in ("phone", "tablet"))]):
        x = (torch.cat([batch for batch, _ in split]).flatten(0, 1) - bands["bands.mean"][row]) / bands["bands.std"][
            row
        ]
        assert x.mean(0).abs().max() < 1e-3
        assert (x.std(0) - 1)[bands["bands.std"][row] > 0.101].abs().max() < 1e-2  # 0.1 is the floor


def test_dirtt_replaces_the_teacher_by_the_average_at_each_interval(trained, work):
    flags = ["--init", trained("gada"), "--interval", 2]
    assert same(checkpoint(train("dirtt", *flags, "--steps", 1))["states"]["teacher"], weights(trained("gada")))
    assert same(checkpoint(train("dirtt", *flags, "--steps", 2))["states"]["teacher"], weights("run"))
    assert not same(weights("run"), weights(trained("gada")))


@pytest.mark.parametrize(("script", "recipe"), [("wgan_asc", "paper"), ("wgan_asc", "plus"), ("gada", "plus")])
def test_dirtt_refines_any_run_and_then_its_own(script, recipe, trained, work):
    parent = trained(script, recipe)
    for out in ("once", "twice"):
        run = train("dirtt", "--init", parent, out=out)
        assert result(run)["confidence_before"] == pytest.approx(result(parent)["confidence"])
        assert result(run)["target_accuracy_before"] == result(parent)["target_accuracy"]
        assert not same(weights(run), weights(parent))
        parent = run
