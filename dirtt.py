"""DIRT-T: Shu, Bui, Narui and Ermon, "A DIRT-T Approach to Unsupervised Domain Adaptation" (2018).

Refines a finished run of gada.py or wgan_asc.py on the target alone. Entropy and VAT move the
decision boundaries out of dense regions, while a teacher, replaced now and then by the student's
moving average, keeps each move small. The data and preprocessing are the run's own.

    python dirtt.py --init runs/demo/gada/seed0

Defaults depend on the run; docs/dirtt.md lists them.
"""

import argparse
import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
import models


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    folder = data.finished(Path(args.init))
    config, saved = data.load(folder / "config.json"), data.load(folder / "model.pt")
    parent, places = config["settings"], config["locations"]
    first = parent.get("first_stage", parent)  # a DIRT-T run can be refined again
    image, plus = config["kind"] == "image", first["recipe"] == "plus"
    if first["task"] == "demo":
        steps, interval = 200, 50
    elif first["task"] in ("esc10", "own") or plus:
        steps, interval = 500, 100
    else:
        steps, interval = 200_000, 5000
    values = 32 * 32 * 3 if image else data.BANDS * saved["architecture"]["frames"]
    radius = first.get("radius", round(3.5 * math.sqrt(values / 3072), 2))  # the same for each value
    lr = parent["lr"]
    if plus and parent is first:  # that rate was the peak of a schedule
        lr = 2e-5 if image else 5e-5
    if plus and image:  # that network has not learnt to bear a large radius
        radius = 0.5
    return {name: places.get(name) for name in ("source", "target", "target_test")} | {
        "data_dir": places["data_dir"] if Path(places["data_dir"]).exists() else "datasets",
        "method": f"{config['variant']}+dirtt",
        "first_stage": first,
        "seed": parent["seed"],
        "steps": steps,
        "interval": interval,
        "batch_size": 64 if image else 32,
        "lr": lr,
        "lambda_t": parent.get("lambda_t") or (0.1 if "stl" in first["task"] else 0.01),
        "beta": 0.1 if first["task"] == "stl-cifar" else 0.01,
        "radius": radius,
    }


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = data.flags(__doc__)
    add = parser.add_argument_group("method").add_argument
    add("--init", metavar="RUN", default="runs/demo/gada/seed0", help="default: the demo run of gada.py")
    add("--beta", type=data.WEIGHT, help="weight of the KL divergence from the teacher")
    add("--interval", type=data.at_least(1), help="steps between replacements of the teacher")
    add("--lambda_t", type=data.WEIGHT, help="weight of entropy and VAT")
    add("--radius", type=data.RATE, help="L2 norm of the VAT perturbation")
    return data.parse(parser, argv, defaults)


def load_task(args: argparse.Namespace) -> data.Task:
    config = data.load(Path(args.init, "config.json"))
    places = {name: getattr(args, name) for name in data.LOCATIONS}
    if gone := [
        places[flag] for flag in ("source", "target", "target_test") if places[flag] and not Path(places[flag]).exists()
    ]:
        raise data.InputError(
            f"{gone[0]} is gone. Run the first stage's command again with its new place and --out {args.init}"
        )
    task = data.load_task(argparse.Namespace(**args.first_stage, **places), config["kind"])
    for flag, fingerprint in task.fingerprints.items():
        if fingerprint != config["inputs"][flag]:
            raise data.InputError(f"the files in {places[flag]} have changed since {args.init} was trained.")
    return task


def train(args: argparse.Namespace, task: data.Task, run: data.Run) -> None:
    device, dtype = run.device, models.set_up(run.device, args.precision)
    target = data.Sampler(task.target, device)
    teacher = models.place(models.restore(data.load(Path(args.init, "model.pt"))), device)
    before = models.evaluate(teacher, task.scored())
    net, teacher = copy.deepcopy(teacher).train(), models.quick_eval(teacher)
    average, optimizer = models.Average(net), models.adam(net.parameters(), args.lr)
    run.track(net=net, teacher=teacher, average=average, optimizer=optimizer)

    def step() -> dict[str, Tensor]:
        x = net.prepare(target.draw(args.batch_size)[0]).to(dtype)
        with torch.no_grad():
            taught = teacher(x)
        logits = net(x)
        log = {
            "entropy": models.entropy(logits),
            "target_vat": models.vat(net, x, logits, args.radius),
            "teacher_kl": models.kl(taught, logits),
        }
        loss = args.lambda_t * (log["entropy"] + log["target_vat"]) + args.beta * log["teacher_kl"]
        models.backward(loss, net)
        optimizer.step()
        average.update(net)
        return log

    def averaged() -> models.Classifier:
        return average.calibrated(task.target.random_batches(8, 64 if task.kind == "audio" else 256))

    update = models.graphed(step, args.cuda_graphs and target.on_gpu)
    for done in run.steps("adapt", args.steps):
        run.watch(update())
        if (done + 1) % args.interval == 0:
            teacher.load_state_dict(averaged().state_dict())
        if run.evaluation_due:
            run.log(models.evaluate(averaged(), task.probe()))
    run.finish(models.export(averaged()), models.evaluate(averaged(), task.scored()), before)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    task = load_task(args)
    with data.Run("dirtt.py", args, task, extendable=True, parent=Path(args.init)) as run:
        if not run.finished:
            train(args, task, run)


if __name__ == "__main__":
    with data.clean_errors():
        main()
