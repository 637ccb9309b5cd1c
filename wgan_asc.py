"""Wasserstein adaptation: Drossos, Magron and Virtanen, "Unsupervised Adversarial Domain
Adaptation Based on the Wasserstein Distance for Acoustic Scene Classification" (2019).

An extractor M_S and a classifier h are trained on the source device. A copy M_T of the extractor
then learns to make the other devices' recordings look, to a critic, as the source's look through
M_S, while h stays fixed and keeps classifying the source.

    python wgan_asc.py --lr 5e-5 --clip 0.01 --n_critic 5
    python wgan_asc.py --source studio/ --target phones/ --recipe plus

Defaults depend on the task, method and recipe; docs/wgan_asc.md lists them.
"""

import argparse
import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.nn.functional as F
from torch import Tensor

import data
import models

SOURCE_BATCH = 38
CRITIC_WARM_UP = 115
RELEASED = ("non_adapted_cnn.pytorch", "target_cnn.pytorch", "adapted_cnn.pt")


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    audasc, plus = args.method == "audasc", args.recipe == "plus"
    pretrain_steps, steps = (200, 300) if args.task == "demo" else (400, 400)
    if args.task in data.DCASE:
        pretrain_steps, steps = 50_000, 165_000 if audasc else 21_000
    parts = dict.fromkeys(("augment", "muon", "schedule", "shift_bands", "imitate"), plus) | {"batch_size": 16}
    if plus:
        lengths = {"pretrain_steps": 4000, "steps": 400, "shift_bands": args.method != "source"}
        return parts | lengths | {"net": "fast", "pretrain_lr": 3e-3, "lr": 1e-4, "lambda_d": 0.1, "smoothing": 0.1}
    lengths = {"pretrain_steps": pretrain_steps, "steps": steps, "lr": 1e-4 if audasc else 5e-5}
    return parts | lengths | {"net": "kaggle", "pretrain_lr": 1e-4, "lambda_d": 1.0, "smoothing": 0.0}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = data.flags(__doc__, ["demo", "esc10", *data.DCASE])
    add = parser.add_argument_group("method").add_argument
    add("--method", choices=["wgan", "audasc", "bands", "source"], default="wgan")
    add("--fold", type=int, choices=range(1, 6), default=5, help="the test fold of esc10 (default: 5)")
    add("--clip", type=data.RATE, default=0.01, help="bound on the critic's weights (default: 0.01)")
    add("--n_critic", type=data.at_least(1), default=5, help="critic updates in a step (default: 5)")
    add("--lambda_d", type=data.WEIGHT, help="weight of the critic's term; 0 switches it off")
    add("--pretrain_steps", type=data.at_least(1), help="updates on the source alone, before adaptation")
    add("--pretrain_lr", type=data.RATE, help="learning rate of those updates")
    add("--released", nargs="?", const=RELEASED[0], choices=RELEASED,
        help="tut2018 with the authors' features, starting from this extractor of theirs")  # fmt: skip
    add = parser.add_argument_group("parts of --recipe plus").add_argument
    add("--net", choices=["kaggle", "fast"], help="the paper's extractor, or a small one that pools over time")
    add("--augment", action=data.SWITCH, help="shift, stretch, equalise, low-pass, add noise, mask bands")
    add("--muon", action=data.SWITCH, help="train the source model's convolutions with Muon")
    add("--schedule", action=data.SWITCH, help="a one-cycle learning rate in both stages")
    add("--smoothing", type=data.SHARE, help="label smoothing")
    add("--shift_bands", action=data.SWITCH, help="move each device's mean spectrum to the source's")
    add("--imitate", action=data.SWITCH, help="give half the source clips a target device's level distribution")
    args = data.parse(parser, argv, defaults)
    if args.method == "audasc" and (args.augment or args.schedule or args.imitate):
        parser.error("--method audasc is a baseline, and has no plus recipe")
    if args.fold != 5 and args.task != "esc10":
        parser.error("--fold is for --task esc10")
    if args.released and (args.task != "tut2018" or args.net != "kaggle"):
        parser.error("--released is for --task tut2018 with the paper's network")
    return args


def wasserstein_loss(source_scores: Tensor, target_scores: Tensor) -> Tensor:
    """Eq. 13. Its negative estimates the distance between the domains."""
    return source_scores.float().mean() - target_scores.float().mean()


def domain_loss(logits: Tensor, n_source: int) -> Tensor:
    """Eq. 7, as a cross-entropy: the first `n_source` rows are labelled source, the rest target."""
    is_target = torch.arange(len(logits), device=logits.device) >= n_source
    return F.cross_entropy(logits.float(), is_target.long())


def augmented(args: argparse.Namespace, net: models.AudioNet, x: Tensor) -> Tensor:
    return data.augment_clips(x, net.bands.mean[0], net.bands.std[0], args.net == "fast") if args.augment else x


def load_released(net: models.AudioNet, extractor: dict[str, Tensor], classifier: dict[str, Tensor]) -> None:
    names = "cnn_1 bn_1 cnn_2 bn_2 cnn_3 cnn_4 cnn_5 bn_3 linear_layers.0 linear_layers.1 output_layer"
    layers = [layer for layer in net.modules() if list(layer.parameters(recurse=False))]
    for name, layer in zip(names.split(), layers, strict=True):
        own, state = layer.state_dict(), extractor | classifier
        try:  # the files are older than batch norm's counter
            layer.load_state_dict(
                {k: v if k == "num_batches_tracked" else state[f"{name}.{k}"] for k, v in own.items()}
            )
        except (KeyError, RuntimeError):
            raise data.InputError(f"the released weights have no layer '{name}' of the expected shape") from None


def train_source(args: argparse.Namespace, task: data.Task, run: data.Run, dtype: torch.dtype) -> models.AudioNet:
    """Eq. 9 and 10: M_S and h, from the source alone. Cached, so all methods of a seed share them."""
    run.seed("source weights")
    net = models.AudioNet(len(task.classes), task.source.frames or 0, args.net)
    if args.released:
        load_released(net, *data.released_weights(Path(args.data_dir), args.released))
        return models.place(net, run.device).eval()
    net.bands.mean[0], net.bands.std[0], _ = data.band_statistics(task.source)
    net = models.place(net, run.device)
    best, optimizers = copy.deepcopy(net), models.optimizers(net, args.pretrain_lr, 0.9, args.muon, dtype)
    source = data.Sampler(task.source, run.device)

    key = data.digest(
        data.code_digest(__file__, models.__file__), task.source.content, task.source.starts.tolist(),
        task.source.labels.tolist(), dtype, run.device.type, args.seed, args.pretrain_steps, args.pretrain_lr,
        args.net, args.augment, args.muon, args.schedule, args.smoothing,
    )  # fmt: skip
    shared = Path(args.data_dir, "cache", f"source-{key}.pt")
    if run.start_from(shared):
        print("Reusing the source model of an earlier run.")
    run.track(source_net=net, best_source_net=best, **optimizers)

    def step() -> dict[str, Tensor]:
        clips, labels = source.draw(SOURCE_BATCH)
        logits = net(augmented(args, net, net.prepare(clips)).to(dtype))
        loss = F.cross_entropy(logits, labels, label_smoothing=args.smoothing)
        models.backward(loss, net)
        for optimizer in optimizers.values():
            optimizer.step()
        return {"classification": loss}

    # The papers' tasks keep the epoch with the best source validation accuracy; others the last.
    splits = {name: split for name, split in task.probe().items() if name == "source_test"}
    splits |= {"validation": task.source_validation} if task.source_validation else {}
    epoch = math.ceil(len(task.source) / SOURCE_BATCH) if task.source_validation else None
    update = models.graphed(step, args.cuda_graphs and source.on_gpu)
    for done in run.steps("source", args.pretrain_steps, epoch):
        if args.schedule:
            models.schedule(optimizers.values(), done, args.pretrain_steps)
        run.watch(update())
        if run.evaluation_due:
            record = max((row.get("validation_accuracy", 0) for row in run.progress["history"]), default=0)
            if run.log(models.evaluate(net, splits), splits).get("validation_accuracy", 1) >= record:
                best.load_state_dict(net.state_dict())
    with filelock.FileLock(shared.with_suffix(".lock")):
        if list(run.progress["phases"]) == ["source"] and not shared.exists():
            run.save(shared)
    return best.eval()


def target_devices(task: data.Task) -> list[data.Split]:
    """The target's clips by device. A device needs ten clips to have statistics of its own."""
    devices = [task.target[task.target.devices == name] for name in sorted(set(task.target.devices))]
    return [device for device in devices if len(device) >= 10] or [task.target]


def match_bands(net: models.AudioNet, task: data.Task, shift_only: bool) -> None:
    """Mezza et al. 2020: give each band of each target device the source's mean and deviation.

    Matching the deviation amplifies noise in any band that a device removes, so plus only shifts.
    """
    statistics = map(data.band_statistics, [task.source, *target_devices(task)])
    mean, std, covariance = map(torch.stack, zip(*statistics, strict=True))
    scale, own = torch.ones_like(std) if shift_only else std / std[0], net.bands.cpu()
    bands = models.Bands(len(mean))
    bands.mean, bands.std = mean + scale * (own.mean - mean[0]), scale * own.std
    bands.whiten = torch.linalg.cholesky(torch.linalg.inv(covariance.mean(0) + 0.01 * std[0].square().diag()))
    net.bands, net.spec = bands.to(next(net.parameters()).device), net.spec | {"devices": len(mean)}


def level_tables(net: models.AudioNet, task: data.Task, device: torch.device) -> Tensor:
    """(devices, 1, 64, 1025): for source levels from -8 to 8, each device's level at the same quantile."""

    def levels(split: data.Split) -> Tensor:
        x = torch.cat([net.prepare(batch.to(device)) for batch in split.random_batches(16, 32)])
        return x.transpose(0, 2).flatten(1).sort().values

    source = levels(task.source)
    quantiles = torch.searchsorted(source, torch.linspace(-8, 8, 1025, device=device).repeat(64, 1)) / source.shape[1]
    targets = map(levels, target_devices(task))
    return torch.stack([target.gather(1, (quantiles * (target.shape[1] - 1)).long()) for target in targets])[:, None]


def imitate(x: Tensor, tables: Tensor) -> Tensor:
    """Histogram matching: half the clips take on the noise floor and range of a random target device."""
    chosen = tables[torch.randint(len(tables), (len(x),), device=x.device)]
    return torch.where(data.uniform(x, 0, 1) < 0.5, chosen.gather(3, (64 * x + 512.5).long().clamp(0, 1024)), x)


@torch.no_grad()
def source_maps(args: argparse.Namespace, run: data.Run, net: models.AudioNet, dtype: torch.dtype) -> Tensor:
    """M_S(x_S) for up to 65,536 source windows. M_S is fixed, so the critic never runs it again."""
    copies = 4 if args.augment else 1
    clips = (net.prepare(batch.to(run.device)) for batch in run.task.source.random_batches(2048 // copies, 32))
    return torch.cat([net.extractor(augmented(args, net, x).to(dtype)) for x in clips for _ in range(copies)])


def adapt_wgan(args: argparse.Namespace, run: data.Run, net: models.AudioNet, dtype: torch.dtype) -> None:
    """Algorithm 1. `net` arrives as M_S and h (line 1), and its extractor becomes M_T."""
    task, device, m = run.task, run.device, args.batch_size
    source, target = data.Sampler(task.source, device), data.Sampler(task.target, device)
    z_source = source_maps(args, run, net, dtype).flatten(1)
    tables = level_tables(net, task, device) if args.imitate else None
    critic = models.place(models.critic(net.maps_shape), device)
    optimizer, critic_optimizer = (
        torch.optim.RMSprop(part.parameters(), models.rate(args.lr, device), foreach=True, capturable=z_source.is_cuda)
        for part in (net.extractor, critic)
    )
    run.track(net=net, optimizer=optimizer, critic=critic, critic_optimizer=critic_optimizer)

    def update_critic(times: int) -> dict[str, Tensor]:
        """Lines 3 to 9. M_T does not change meanwhile, so all its batches go through it at once."""
        z_s = z_source[torch.randint(len(z_source), (times, m), device=device)]  # line 4
        x_t = augmented(args, net, net.prepare(target.draw(times * m)[0]))  # line 5
        with torch.no_grad():
            z_t = net.extractor.eval()(x_t.to(dtype)).flatten(1)
        for batch in torch.cat([z_s, z_t.view_as(z_s)], 1):
            loss = wasserstein_loss(*critic(batch).chunk(2))
            models.backward(loss, critic)  # line 6
            critic_optimizer.step()  # line 7
            for weight in critic.parameters():
                weight.detach().clamp_(-args.clip, args.clip)  # line 8
        return {"wasserstein": -loss}

    def step() -> dict[str, Tensor]:
        log = update_critic(args.n_critic)
        clips, labels = source.draw(m)  # line 10
        x_s = net.prepare(clips) if tables is None else imitate(net.prepare(clips), tables)
        x_t = net.prepare(target.draw(m)[0])  # line 11
        z_s, z_t = net.extractor.train()(augmented(args, net, torch.cat([x_s, x_t])).to(dtype)).flatten(1).chunk(2)
        logits = net.output(net.hidden(z_s)).float()
        log["critic"] = critic(z_t).float().mean()
        log["classification"] = F.cross_entropy(logits, labels, label_smoothing=args.smoothing)
        models.backward(args.lambda_d * log["critic"] + log["classification"], net.extractor)  # line 12, Eq. 14
        optimizer.step()  # line 13
        return log

    for _ in run.steps("critic warm-up", CRITIC_WARM_UP):
        run.watch(update_critic(1))
    update = models.graphed(step, args.cuda_graphs and source.on_gpu and target.on_gpu)
    for done in run.steps("adapt", args.steps):
        if args.schedule:
            models.schedule([optimizer], done, args.steps)
        run.watch(update())
        if run.evaluation_due:
            run.log(models.evaluate(net, task.probe()))


def adapt_audasc(args: argparse.Namespace, run: data.Run, net: models.AudioNet, dtype: torch.dtype) -> None:
    """The previous state of the art (Gharib et al. 2018; section 2.3): a GAN loss for the critic's."""
    task, device = run.task, run.device
    source, target = data.Sampler(task.source, device), data.Sampler(task.target, device)
    n_source = round(args.batch_size * 10 / 16)
    z_source = source_maps(args, run, net, dtype)
    discriminator = models.place(models.audasc_discriminator(net.maps_shape), device)
    optimizer, discriminator_optimizer = (
        models.adam(part.parameters(), args.lr, 0.9) for part in (net.extractor, discriminator)
    )
    run.track(
        net=net, optimizer=optimizer, discriminator=discriminator, discriminator_optimizer=discriminator_optimizer
    )

    def step(with_discriminator: bool) -> dict[str, Tensor]:
        clips, labels = source.draw(n_source)
        x = net.prepare(torch.cat([clips, target.draw(args.batch_size - n_source)[0]]))
        z_s, z_t = net.extractor.train()(x.to(dtype)).tensor_split([n_source])
        logits = discriminator(torch.cat([z_source[torch.randint(len(z_source), (n_source,), device=device)], z_t]))
        log = {
            "discriminator": domain_loss(logits, n_source),
            "domain": domain_loss(logits[n_source:], len(z_t)),  # the target, labelled as source
            "classification": F.cross_entropy(net.output(net.hidden(z_s.flatten(1))).float(), labels),
        }
        models.backward(args.lambda_d * log["domain"] + 10 * log["classification"], net.extractor, with_discriminator)
        if with_discriminator:
            models.backward(log["discriminator"], discriminator)
            discriminator_optimizer.step()
        optimizer.step()
        return log

    graphs = args.cuda_graphs and source.on_gpu and target.on_gpu
    both, extractor_only = models.graphed(lambda: step(True), graphs), models.graphed(lambda: step(False), graphs)
    for done in run.steps("adapt", args.steps):
        run.watch(extractor_only() if done % 10 else both())
        if run.evaluation_due:
            run.log(models.evaluate(net, task.probe()))


def train(args: argparse.Namespace, task: data.Task, run: data.Run) -> None:
    dtype = models.set_up(run.device, args.precision)
    net = copy.deepcopy(train_source(args, task, run, dtype))
    before = models.evaluate(net, task.scored())
    if args.method == "bands" or args.shift_bands:
        match_bands(net, task, args.shift_bands)
    run.seed("adaptation weights")
    if args.method == "wgan":
        adapt_wgan(args, run, net, dtype)
    if args.method == "audasc":
        adapt_audasc(args, run, net, dtype)
    after = before if args.method == "source" and not args.shift_bands else models.evaluate(net, task.scored())
    run.finish(models.export(net), after, before)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    task = data.load_task(args, "audio")
    with data.Run("wgan_asc.py", args, task, extendable=not args.schedule) as run:
        if not run.finished:
            train(args, task, run)


if __name__ == "__main__":
    with data.clean_errors():
        main()
