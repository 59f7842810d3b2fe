"""An evaluation leaves a run as it found it, whatever a model does in `train()` and `eval()`."""

import pytest
import torch
from torch import nn

from shardtrain.models.modes import begin_training, evaluating
from tests.support import mode_habits
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all, weights_in

HABITS = mode_habits.__file__
LAYERS, LABELS = ("Cached", "SteadyNorm", "Adapted"), ("ddp", "fsdp", "zero3")
COMMON = {
    "batch": {"train_batch_size": 8, "micro_batch_size": 4},
    "optimizer": {"name": "sgd", "lr": 0.3},
    "train": {"steps": 4, "eval_every": 1},
}


def having(layer, label="ddp", held_out=True):
    return recipe(
        COMMON,
        model={"factory": f"{HABITS}:model", "loss": f"{HABITS}:loss", "args": {"layer": layer}},
        data={"factory": f"{HABITS}:samples", "args": {"held_out": held_out}, "shuffle": False},
        backend=BACKENDS[label],
        train={"eval_every": 1 if held_out else None},
    )


def plain_run(layer, evaluates=True):
    model, held_out, losses = mode_habits.model(layer), torch.stack(mode_habits.samples("eval")), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for batch in 2 * torch.stack(mode_habits.samples("train")).split(8):
        optimizer.zero_grad()
        mode_habits.loss(model.train(), batch).backward()
        optimizer.step()
        if evaluates:
            with torch.no_grad():
                losses.append(mode_habits.loss(model.eval(), held_out).item())
    return model.state_dict(), losses


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modes")
    (text := folder / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(200)))
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "rescale_every": 1}
    rwkv = recipe(
        COMMON,
        model={"architecture": "rwkv", "args": sizes},
        data={"format": "text", "train": str(text), "seq_len": 8, "eval_fraction": 0.02},
        optimizer={"name": "adamw", "lr": 0.01},
        train={"steps": 2, "best": {"mode": "max"}},  # the first step, which is saved once it is evaluated
    )
    cases = {f"{layer}-{label}": having(layer, label) for layer in (*LAYERS, "Folded") for label in LABELS}
    cases |= {f"rwkv-{label}": recipe(rwkv, backend=BACKENDS[label]) for label in LABELS[:2]}
    cases["rwkv-once"] = recipe(rwkv, train={"steps": 1})
    resumed = {"output_dir": str(folder / "Cached-resumed")}
    cases["stopped"] = having("Cached", "fsdp") | resumed | {"options": {"stop_after": 2}}
    cases["Cached-resumed"] = having("Cached", "zero3") | resumed
    return train_all(folder, 2, cases | {"unevaluated": having("Folded", "fsdp", held_out=False)})


@pytest.mark.slow
@pytest.mark.parametrize("case", [*(f"{x}-{label}" for x in LAYERS for label in LABELS), "Cached-resumed"])
def test_weights_and_held_out_losses_are_a_plain_loops(runs, case):
    weights, losses = plain_run(case.split("-")[0])
    assert largest_gap(runs[case].weights, weights) < 1e-5
    assert runs[case].column("eval_loss") == pytest.approx(losses, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS)
def test_an_eval_that_writes_to_a_weight_is_refused_before_training(runs, label):
    run = runs[f"Folded-{label}"]
    assert "its eval() writes to the parameter 0.weight" in run.error
    assert not (run.folder / "metrics.jsonl").exists()


@pytest.mark.slow
def test_such_a_model_trains_where_nothing_evaluates_it(runs):
    assert largest_gap(runs["unevaluated"].weights, plain_run("Folded", evaluates=False)[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS[:2])
def test_rwkvs_weights_are_the_same_after_an_evaluation(runs, label):
    assert largest_gap(weights_in(runs[f"rwkv-{label}"].folder / "best"), runs["rwkv-once"].weights) < 1e-5


def test_layers_that_alone_were_put_in_a_mode_keep_it():
    model = nn.Sequential(nn.Dropout(), nn.Sequential(nn.Dropout(), nn.Dropout()).eval())
    model[1][1].train()
    before = [module.training for module in model.modules()]
    begin_training(model)
    with evaluating(model):
        assert not any(module.training for module in model.modules())
    assert [module.training for module in model.modules()] == before
