"""GADA: Tran, Ahn, Lee and Yi, "Enlarging Discriminative Power by Adding an Extra Class in
Unsupervised Domain Adaptation" (2020).

An image classifier learns from labelled source images while a discriminator aligns the two
domains (DANN), entropy and VAT move its boundaries away from the target images (VADA), and
generated images fill an extra class that pushes the real classes apart (GADA).

    python gada.py --task mnist-mnistm --steps 3000
    python gada.py --source studio/ --target phone/ --recipe plus

Defaults depend on the task, method and recipe; docs/gada.md lists them.
"""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import models

# lambda_d, lambda_s, lambda_t, lambda_u, lr. Other tasks take the MNIST-M row.
TABLE_S6 = {
    "mnist-svhn": (0.01, 1.0, 0.01, 1.0, 2e-4),
    "svhn-mnist": (0.01, 0.0, 0.0, 1.0, 2e-4),
    "mnist-mnistm": (0.01, 0.0, 0.01, 1.0, 2e-4),
    "digits-svhn": (0.01, 1.0, 0.01, 1.0, 2e-4),
    "cifar-stl": (0.0, 0.0, 0.0, 1.0, 1e-3),
    "stl-cifar": (0.0, 0.0, 0.1, 1.0, 1e-3),
}
RAMP_STEPS = 300  # the consistency loss comes in slowly, because the first predictions are poor


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    lambda_d, lambda_s, lambda_t, lambda_u, lr = TABLE_S6.get(args.task, TABLE_S6["mnist-mnistm"])
    objects = "stl" in args.task
    # Where the table zeroes the loss that defines a baseline, the baseline gets the usual weight.
    weights = {
        "gada": (lambda_d, lambda_s, lambda_t, lambda_u),
        "vada": (lambda_d, lambda_s, lambda_t or (0.1 if objects else 0.01), 0.0),
        "dann": (lambda_d or 0.01, 0.0, 0.0, 0.0),
        "source": (0.0, 0.0, 0.0, 0.0),
    }[args.method]
    plus = args.recipe == "plus"
    settings: dict[str, Any] = {
        "net": "large" if objects else "small",
        "lr": lr,
        "batch_size": 64,
        "steps": {"demo": 300, "own": 2000}.get(args.task, 200_000),
        "instance_norm": "svhn" in args.task,
        "lambda_c": 0.0,
    } | dict.fromkeys(("augment", "whiten", "muon", "schedule"), plus)
    if plus:  # the same for every task
        settings |= {"net": "fast", "lr": 3e-3, "steps": 6000, "instance_norm": False}
        settings["lambda_c"] = float(args.method != "source")
        weights = (0.0, 0.0, 0.0, 0.0) if args.method == "gada" else weights
    settings["even_odds"] = not plus and bool(weights[3] if args.lambda_u is None else args.lambda_u)
    pretraining = 70_313 if args.task == "stl-cifar" else 1055  # 100 epochs of CIFAR, or 15 of STL
    settings["pretrain_steps"] = pretraining if (args.net or settings["net"]) == "large" else 0
    return settings | dict(zip(("lambda_d", "lambda_s", "lambda_t", "lambda_u"), weights, strict=True))


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = data.flags(__doc__, ["demo", *TABLE_S6, "mnist-usps", "usps-mnist"])
    add = parser.add_argument_group("method").add_argument
    add("--method", choices=["gada", "vada", "dann", "source"], default="gada", help="sets the loss weights")
    add("--net", choices=["small", "large", "fast"], help="a classifier of Table S1, or that of --recipe plus")
    add("--lambda_d", type=data.WEIGHT, help="weight of the domain loss")
    add("--lambda_s", type=data.WEIGHT, help="weight of VAT on the source")
    add("--lambda_t", type=data.WEIGHT, help="weight of entropy and VAT on the target")
    add("--lambda_u", type=data.WEIGHT, help="weight of the extra class")
    add("--even_odds", action=data.SWITCH, help="start the extra class as likely as all the real ones together")
    add("--entropy", action=data.SWITCH, default=True, help="--no-entropy drops L_e")
    add("--vat", action=data.SWITCH, default=True, help="--no-vat drops L_v on both domains")
    add("--radius", type=data.RATE, default=3.5, help="L2 norm of the VAT perturbation (default: 3.5)")
    add("--instance_norm", action=data.SWITCH, help="standardise each channel of each image")
    add("--pretrain_steps", type=data.at_least(0), help="DCGAN updates of the generator before adaptation")
    add = parser.add_argument_group("parts of --recipe plus").add_argument
    add("--augment", action=data.SWITCH, help="random warps, colour filters, lighting and noise")
    add("--lambda_c", type=data.WEIGHT, help="weight of the consistency loss on the target")
    add("--threshold", type=data.SHARE, default=0.9, help="for that loss, relative to the source's confidence")
    add("--whiten", action=data.SWITCH, help="decorrelate the colours of each image")
    add("--muon", action=data.SWITCH, help="train the convolutions with Muon")
    add("--schedule", action=data.SWITCH, help="a one-cycle learning rate")
    return data.parse(parser, argv, defaults)


def binary_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """Cross-entropy of two batches of logits, one labelled 1 and one 0, each weighted a half."""
    return (F.softplus(-positive.float()).mean() + F.softplus(negative.float()).mean()) / 2


def extra_class_loss(real: Tensor, generated: Tensor) -> Tensor:
    """-L_u, Eq. 5 and 6. Class K+1 has logit 0, so P(real) = sigmoid(logsumexp(logits))."""
    return binary_loss(real.logsumexp(1), generated.logsumexp(1))


def start_at_even_odds(net: models.Classifier) -> None:
    """Lower all K logits alike, so that P(real) starts near a half. The softmax does not change.

    Batch norm gives them unit variance, so their logsumexp is about log K + 1/2 and every image looks real.
    Adam would take over 10,000 steps to move the bias that far, and meanwhile L_u lowers accuracy.
    """
    bias = list(net.output.parameters())[-1]
    nn.init.constant_(bias, -math.log(len(bias)) - 0.5)


def feature_matching(real: Tensor, generated: Tensor) -> Tensor:
    """L_g, Eq. 7, as the mean squared difference of the batch means."""
    return F.mse_loss(generated.float().mean(0), real.detach().float().mean(0))


def consistency_loss(augmented: Tensor, clean: Tensor, source: Tensor, threshold: float) -> Tensor:
    """Augmented target images learn the confident predictions on their clean copies.

    Confident means relative to the source batch, as in AdaMatch (Berthelot et al. 2022).
    """
    confidence, guesses = clean.detach().softmax(1).max(1)
    confident = confidence >= threshold * source.detach().softmax(1).amax(1).mean()
    return (F.cross_entropy(augmented, guesses, reduction="none") * confident).mean()


def latent(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, 100, device=device).uniform_(-1, 1)


def pretrain_generator(
    args: argparse.Namespace, run: data.Run, net: models.Classifier, generator: nn.Module, dtype: torch.dtype
) -> None:
    """Supplement S2: a DCGAN on the target images."""
    target = data.Sampler(run.task.target, run.device)
    judge = models.place(models.image_discriminator(), run.device)
    generator_optimizer, judge_optimizer = (
        models.adam(generator.parameters(), 1e-4),
        models.adam(judge.parameters(), 1e-3),
    )
    run.track(judge=judge, pretrain_optimizer=generator_optimizer, judge_optimizer=judge_optimizer)

    def step() -> dict[str, Tensor]:
        real = net.prepare(target.draw(args.batch_size)[0]).to(dtype)
        generated = generator(latent(args.batch_size, run.device).to(dtype))
        judge_loss = binary_loss(judge(real), judge(generated.detach()))
        models.backward(judge_loss, judge)
        judge_optimizer.step()
        generator_loss = F.softplus(-judge(generated).float()).mean()
        models.backward(generator_loss, generator)
        generator_optimizer.step()
        return {"gan_discriminator": judge_loss, "gan_generator": generator_loss}

    update = models.graphed(step, args.cuda_graphs and target.on_gpu)
    for _ in run.steps("generator", args.pretrain_steps):
        run.watch(update())
        if run.evaluation_due:
            run.log({})


def train(args: argparse.Namespace, task: data.Task, run: data.Run) -> None:
    device, dtype = run.device, models.set_up(run.device, args.precision)
    source, target = data.Sampler(task.source, device), data.Sampler(task.target, device)
    paper_losses = bool(args.lambda_d or args.lambda_t or args.lambda_u)
    adapts = paper_losses or args.lambda_c > 0
    domain_tap, matching_tap = ("logits", "maps") if args.task == "svhn-mnist" else ("maps", "hidden")

    run.seed("weights")
    net = models.place(models.ImageNet(len(task.classes), args.net, args.instance_norm, args.whiten), device)
    if args.lambda_u and args.even_odds:
        start_at_even_odds(net)
    average = models.Average(net)
    optimizers = models.optimizers(net, args.lr, 0.9 if args.schedule else 0.5, args.muon, dtype)
    run.track(net=net, average=average, **optimizers)
    if args.lambda_d:
        discriminator = models.place(models.domain_discriminator(net.widths[domain_tap]), device)
        discriminator_optimizer = models.adam(discriminator.parameters(), args.lr)
        run.track(discriminator=discriminator, discriminator_optimizer=discriminator_optimizer)
    if args.lambda_u:
        generator = models.place(models.generator(args.net), device)
        generator_optimizer = models.adam(generator.parameters(), 2e-5 if args.pretrain_steps else args.lr)
        run.track(generator=generator, generator_optimizer=generator_optimizer)
        if args.pretrain_steps:
            pretrain_generator(args, run, net, generator, dtype)

    def augmented(x: Tensor, recolour: float) -> Tensor:
        return (data.augment_images(x, recolour) if args.augment else x).to(dtype)

    def step() -> dict[str, Tensor]:
        """Algorithm 1. One pass each of source, target and generated images feeds all three updates."""
        images, labels = source.draw(args.batch_size)
        x_s = augmented(net.prepare(images), recolour=0.8)
        if adapts:
            clean = net.prepare(target.draw(args.batch_size)[0])
            x_t = clean.to(dtype)
            with torch.set_grad_enabled(paper_losses):
                t = net.taps(x_t)
        if args.lambda_c:  # plus: source and augmented target images share a pass, and its batch norm
            both = net.taps(torch.cat([x_s, augmented(clean, recolour=0.3)]))
            s, c = models.Taps(*(tap[: len(x_s)] for tap in both)), both.logits[len(x_s) :]
        else:
            s = net.taps(x_s)

        # 1. The classifier. The paper maximises with mixed signs; every term here is minimised.
        log = {"classification": F.cross_entropy(s.logits, labels)}  # Eq. 1
        loss = log["classification"]
        if args.lambda_d:
            d_s, d_t = discriminator(torch.cat([getattr(s, domain_tap), getattr(t, domain_tap)])).chunk(2)
            log["domain"] = binary_loss(d_t, d_s)  # Eq. 2 and 3 with the labels flipped
            loss = loss + args.lambda_d * log["domain"]
        if args.lambda_u:
            g = net.taps(generator(latent(args.batch_size, device).to(dtype)))
            log["extra_class"] = extra_class_loss(t.logits, g.logits)
            loss = loss + args.lambda_u * log["extra_class"]
        if args.lambda_s and args.vat:
            log["source_vat"] = models.vat(net, x_s, s.logits, args.radius)
            loss = loss + args.lambda_s * log["source_vat"]
        if args.lambda_t and args.vat:
            log["target_vat"] = models.vat(net, x_t, t.logits, args.radius)
            loss = loss + args.lambda_t * log["target_vat"]
        if args.lambda_t and args.entropy:
            log["entropy"] = models.entropy(t.logits)
            loss = loss + args.lambda_t * log["entropy"]
        if args.lambda_c:
            log["consistency"] = consistency_loss(c, t.logits, s.logits, args.threshold)
            ramp = (average.updates / RAMP_STEPS).clamp_max(1)
            loss = loss + args.lambda_c * ramp * log["consistency"]
        models.backward(loss, net, retain_graph=bool(args.lambda_d or args.lambda_u))

        # 2. The domain discriminator.
        if args.lambda_d:
            log["discriminator"] = binary_loss(d_s, d_t)  # Eq. 2 and 3
            models.backward(log["discriminator"], discriminator)
            discriminator_optimizer.step()

        # 3. The generator.
        if args.lambda_u:
            log["feature_matching"] = feature_matching(getattr(t, matching_tap), getattr(g, matching_tap))
            models.backward(log["feature_matching"], generator)
            generator_optimizer.step()

        for optimizer in optimizers.values():  # last, because block 3 differentiates through the classifier
            optimizer.step()
        average.update(net)
        return log

    def averaged() -> models.Classifier:
        """The model to use. Its batch norm is set on the target, unless the run is source-only."""
        return average.calibrated((task.target if adapts else task.source).random_batches(8, 256))

    update = models.graphed(step, args.cuda_graphs and source.on_gpu and target.on_gpu)
    for done in run.steps("adapt", args.steps):
        if args.schedule:
            models.schedule(optimizers.values(), done, args.steps)
        run.watch(update())
        if run.evaluation_due:
            run.log(models.evaluate(averaged(), task.probe()))

    run.seed("samples")
    samples = generator(latent(64, device)).detach().cpu() if args.lambda_u else None
    run.finish(models.export(averaged()), models.evaluate(averaged(), task.scored()), generated=samples)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    task = data.load_task(args, "image")
    with data.Run("gada.py", args, task, extendable=not args.schedule) as run:
        if not run.finished:
            train(args, task, run)
    if args.method != "source":
        print("For the unadapted figures, add --method source (and change any --out).")


if __name__ == "__main__":
    with data.clean_errors():
        main()
