"""Whatever a user's code does, each backend gives DDP's result or says by name why it cannot."""

import pytest

from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, ROOT, recipe, train_all

pytestmark = pytest.mark.slow
HABITS = ROOT / "tests" / "support" / "habits.py"


def having(habit, label="ddp", **backend):
    return {
        "model": {"factory": f"{HABITS}:Model", "loss": f"{HABITS}:loss", "args": {"habit": habit}},
        "data": {"factory": f"{HABITS}:samples", "shuffle": False},
        "batch": {"train_batch_size": 4, "micro_batch_size": 2},
        "backend": BACKENDS[label] | backend,
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": 3},
    }


WORKS = {
    **{
        f"{habit}-{label}": having(habit, label)
        for habit in ("empty", "encoder", "overwrites", "borrows", "balances", "hooks")
        for label in list(BACKENDS)[1:]
    },
    **{f"{habit}-zero1": having(habit, "zero1") for habit in ("experts", "reorders")},
    **{f"{habit}-fsdp": having(habit, "fsdp", blocks=[]) for habit in ("experts", "reorders", "penalty")},
    "penalty-zero3": having("penalty", "zero3", blocks=[]),
    "remembers-zero3": having("remembers", "zero3"),
    "assigns-zero0": having("assigns", "zero0"),
}
REFUSED = {
    ("aliases", "ddp"): "first.weight and layers.0.0.weight are two parameters in the same memory",
    ("remembers", "fsdp"): "first.weight is used through a reference",
    ("scripted", "ddp"): "layers.0.0 is TorchScript",
    ("compiled", "zero3"): "cannot shard what torch.compile has wrapped",
    ("experts", "fsdp"): "rank 0 calls layers.0 where rank 1 calls layers.1",
    ("reorders", "fsdp"): "rank 0 calls layers.0 where rank 1 calls layers.1",
    ("experts", "zero2"): "rank 0 uses layers.0.0.weight where rank 1 skips",
    ("reorders", "zero2"): "rank 0 reaches layers.1.0",
    **{("assigns", label): "writes to the parameter first.weight" for label in ("fsdp", "zero2", "zero3")},
}
RESUMABLE = {
    "buffer": having("late-buffer"),
    "optimizer": recipe(having("none"), optimizer={"factory": f"{HABITS}:CountsOnItself"}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    cases = {habit: having(habit) for habit in {case.split("-")[0] for case in WORKS}} | WORKS | RESUMABLE
    for name, content in RESUMABLE.items():
        content = content | {"output_dir": str(folder / f"{name}-resumed")}
        cases |= {f"{name}-stopped": content | {"options": {"stop_after": 1}}, f"{name}-resumed": content}
    cases["pools"] = recipe(having("none"), optimizer={"factory": f"{HABITS}:PoolsInItsGroup"})
    return train_all(
        folder, 2, cases | {f"refused-{habit}-{label}": having(habit, label) for habit, label in REFUSED}
    )


@pytest.mark.parametrize("case", WORKS)
def test_gives_ddps_weights(runs, case):
    def filled(run):
        return {name: weight for name, weight in run.weights.items() if weight.numel()}

    assert largest_gap(filled(runs[case]), filled(runs[case.split("-")[0]])) < 1e-6


def test_a_weight_that_the_model_assigns_to_goes_on_training(runs):
    largest = runs["assigns"].weights["first.weight"].abs().max()
    assert 0.3 < largest < 0.35  # clamped in the last pass, then stepped


@pytest.mark.parametrize(("habit", "label"), REFUSED)
def test_is_refused_by_name_where_the_engine_would_be_silently_wrong(runs, habit, label):
    assert REFUSED[habit, label] in runs[f"refused-{habit}-{label}"].error


@pytest.mark.parametrize("name", RESUMABLE)
def test_state_in_unusual_places_survives_a_resume(runs, name):
    assert largest_gap(runs[f"{name}-resumed"].weights, runs[name].weights) == 0


def test_an_optimizer_that_pools_over_tensors_gets_all_of_them(runs):
    assert "model (found by trial: its largest depends on which tensors it is given)" in runs["pools"].log
