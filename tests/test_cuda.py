"""What only a GPU can show."""

import csv

import pytest
import torch
from conftest import CLASSES, RECIPES, checkpoint, crash_at, metrics, own, result, same, train

import data
import models
import predict

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.usefixtures("work")]


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    set_up = models.set_up

    def without_tuning(device, precision):
        dtype = set_up(device, precision)
        torch.backends.cudnn.benchmark = False
        return dtype

    monkeypatch.setattr(models, "set_up", without_tuning)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        yield


@pytest.mark.parametrize("muon", [False, True])
def test_a_graphed_step_equals_the_eager_one(muon):
    device = torch.device("cuda")
    batches, labels = torch.randn(8, 16, 3, 32, 32, device=device), torch.randint(3, (16,), device=device)

    def run(graphs):
        torch.manual_seed(0)
        net, x = models.place(models.ImageNet(3), device), torch.empty_like(batches[0])
        for layer in net.modules():
            layer.training = not isinstance(layer, models.Noise)
        average, optimizers = models.Average(net), models.optimizers(net, 1e-3, 0.5, muon, torch.float32)

        def step():
            loss = torch.nn.functional.cross_entropy(net(x), labels)
            models.backward(loss, net)
            for optimizer in optimizers.values():
                optimizer.step()
            average.update(net)
            return {"loss": loss}

        update, losses = models.graphed(step, graphs), []
        for done, batch in enumerate(batches):
            x.copy_(batch)
            models.schedule(optimizers.values(), done, len(batches))
            losses.append(update()["loss"].item())
        return losses, net.state_dict(), average.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)


def test_replays_draw_fresh_random_numbers_from_the_seed():
    update, drawn = models.graphed(lambda: {"x": torch.rand(4, device="cuda")}, True), []
    for seed in (0, 1, 2, 3, 4, 0, 1):
        torch.cuda.manual_seed(seed)
        drawn.append(tuple(update()["x"].tolist()))
    assert len(set(drawn[:5])) == 5
    assert drawn[5:] == drawn[:2]


@pytest.mark.parametrize(("script", "recipe"), [*RECIPES, ("dirtt", "paper")])
def test_each_script_logs_the_same_losses_with_and_without_graphs(script, recipe, folders, trained):
    inputs = ["--init", trained("gada")] if script == "dirtt" else [*own(folders[script]), "--recipe", recipe]
    flags = [*inputs, "--device", "cuda", "--precision", "fp32", "--steps", 6, "--eval_every", 1]
    graphs, eager = (metrics(train(script, *flags, f"--{how}", out=how)) for how in ("cuda_graphs", "no-cuda_graphs"))
    assert [row["step"] for row in graphs if row["phase"] == "adapt"] == [1, 2, 3, 4, 5, 6]
    for ours, theirs in zip(graphs, eager, strict=True):
        losses = [name for name, value in ours.items() if isinstance(value, float) and "accuracy" not in name]
        assert {k: ours[k] for k in losses} == pytest.approx({k: theirs[k] for k in losses}, rel=0.02, abs=2e-3)


@pytest.mark.parametrize(("script", "recipe"), [*RECIPES, ("dirtt", "paper")])
def test_a_checkpoint_moves_from_gpu_to_cpu_and_back(script, recipe, folders, trained):
    inputs = ["--init", trained("gada")] if script == "dirtt" else [*own(folders[script]), "--recipe", recipe]
    flags, states = [*inputs, "--steps", 14, "--eval_every", 2, "--save_every", 0], []
    for device, done in (("cuda", 6), ("cpu", 8)):
        with crash_at("adapt", done + 1):
            train(script, *flags, "--device", device)
        assert checkpoint("run")["phases"]["adapt"]["done"] == done
        states.append(checkpoint("run")["states"]["net"])
    train(script, *flags, "--device", "cuda")
    final = checkpoint("run")["states"]
    assert not same(*states) and not same(states[1], final["net"])
    optimizer = final["optimizer" if "optimizer" in final else "adam"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {14}
    assert [row["step"] for row in metrics("run") if row["phase"] == "adapt"] == list(range(2, 15, 2))
    assert result("run")["hardware"] == torch.cuda.get_device_name()


@pytest.mark.parametrize(("script", "recipe"), RECIPES)
def test_a_model_trained_on_a_gpu_predicts_alike_on_both(script, recipe, folders, work):
    def table(path):
        with open(path, newline="") as file:
            return torch.tensor([[float(row[name]) for name in CLASSES] for row in csv.DictReader(file)])

    run = train(script, *own(folders[script]), "--recipe", recipe, "--device", "cuda", "--steps", 6)
    assert {t.device.type for t in torch.load(run / "model.pt", weights_only=True)["weights"].values()} == {"cpu"}
    for device in ("cpu", "cuda"):
        predict.main([str(run), str(folders[script] / "target"), "--device", device, "--out", f"{device}.csv"])
        torch.testing.assert_close(table(f"{device}.csv"), table(run / "predictions.csv"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("script, flags", [("wgan_asc", ["--method", "audasc"]), ("gada", ["--net", "large"])])
def test_the_other_graphed_steps_run(script, flags, folders):
    flags = [*flags, "--pretrain_steps", 6, "--steps", 45, "--device", "cuda", "--cuda_graphs"]
    run = train(script, *own(folders[script]), *flags)
    assert result(run)["steps"] == 45
    assert data.all_finite(checkpoint(run)["states"])
