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
    net = args.net or ("large" if objects else "small")
    return dict(zip(("lambda_d", "lambda_s", "lambda_t", "lambda_u"), weights, strict=True)) | {
        "net": "large" if objects else "small",
        "lr": lr,
        "batch_size": 64,
        "steps": {"demo": 300, "own": 2000}.get(args.task, 200_000),
        "instance_norm": "svhn" in args.task,
        # 15 epochs of STL, or 100 of CIFAR
        "pretrain_steps": 0 if net != "large" else 70_313 if args.task == "stl-cifar" else 1055,
    }


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = data.flags(__doc__, ["demo", *TABLE_S6, "mnist-usps", "usps-mnist"])
    add = parser.add_argument_group("method").add_argument
    add("--method", choices=["gada", "vada", "dann", "source"], default="gada", help="sets the loss weights")
    add("--net", choices=["small", "large"], help="the classifier of Table S1, and its generator")
    add("--lambda_d", type=data.WEIGHT, help="weight of the domain loss")
    add("--lambda_s", type=data.WEIGHT, help="weight of VAT on the source")
    add("--lambda_t", type=data.WEIGHT, help="weight of entropy and VAT on the target")
    add("--lambda_u", type=data.WEIGHT, help="weight of the extra class")
    add("--entropy", action=data.SWITCH, default=True, help="--no-entropy drops L_e")
    add("--vat", action=data.SWITCH, default=True, help="--no-vat drops L_v on both domains")
    add("--radius", type=data.RATE, default=3.5, help="L2 norm of the VAT perturbation (default: 3.5)")
    add("--instance_norm", action=data.SWITCH, help="standardise each channel of each image")
    add("--pretrain_steps", type=data.at_least(0), help="DCGAN updates of the generator before adaptation")
    return data.parse(parser, argv, defaults)


def binary_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """Cross-entropy of two batches of logits, one labelled 1 and one 0, each weighted a half."""
    return (F.softplus(-positive.float()).mean() + F.softplus(negative.float()).mean()) / 2


def extra_class_loss(real: Tensor, generated: Tensor) -> Tensor:
    """-L_u, Eq. 5 and 6. Class K+1 has logit 0, so P(real) = sigmoid(logsumexp(logits))."""
    return binary_loss(real.logsumexp(1), generated.logsumexp(1))


def feature_matching(real: Tensor, generated: Tensor) -> Tensor:
    """L_g, Eq. 7, as the mean squared difference of the batch means."""
    return F.mse_loss(generated.float().mean(0), real.detach().float().mean(0))


def latent(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, 100, device=device).uniform_(-1, 1)


def pretrain_generator(
    args: argparse.Namespace, run: data.Run, net: models.Classifier, generator: nn.Module, dtype: torch.dtype
) -> None:
    """Supplement S2: a DCGAN on the target images."""
    target = data.Sampler(run.task.target, run.device)
    judge = models.place(models.image_discriminator(), run.device)
    generator_optimizer, judge_optimizer = models.adam(generator.parameters(), 1e-4), models.adam(judge.parameters(), 1e-3)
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
    adapts = bool(args.lambda_d or args.lambda_t or args.lambda_u)
    domain_tap, matching_tap = ("logits", "maps") if args.task == "svhn-mnist" else ("maps", "hidden")

    run.seed("weights")
    net = models.place(models.ImageNet(len(task.classes), args.net, args.instance_norm), device)
    average, optimizer = models.Average(net), models.adam(net.parameters(), args.lr)
    run.track(net=net, average=average, optimizer=optimizer)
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

    def step() -> dict[str, Tensor]:
        """Algorithm 1. One pass each of source, target and generated images feeds all three updates."""
        images, labels = source.draw(args.batch_size)
        x_s = net.prepare(images).to(dtype)
        s = net.taps(x_s)
        if adapts:
            x_t = net.prepare(target.draw(args.batch_size)[0]).to(dtype)
            t = net.taps(x_t)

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

        optimizer.step()  # last, because block 3 differentiates through the classifier's weights
        average.update(net)
        return log

    def averaged() -> models.Classifier:
        """The model to use. Its batch norm is set on the target, unless the run is source-only."""
        return models.recalibrate(average.net, (task.target if adapts else task.source).random_batches(8, 256))

    update = models.graphed(step, args.cuda_graphs and source.on_gpu and target.on_gpu)
    for _ in run.steps("adapt", args.steps):
        run.watch(update())
        if run.evaluation_due:
            run.log(models.evaluate(averaged(), task.probe()))

    run.seed("samples")
    samples = generator(latent(64, device)).detach().cpu() if args.lambda_u else None
    run.finish(models.export(averaged()), models.evaluate(average.net, task.scored()), generated=samples)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    task = data.load_task(args, "image")
    with data.Run("gada.py", args, task, extendable=True) as run:
        if not run.finished:
            train(args, task, run)


if __name__ == "__main__":
    with data.clean_errors():
        main()
