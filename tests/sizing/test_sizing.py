"""`check-config --deep` against the bytes that real runs hold."""

import json

import pytest
import torch

from scripts.benchmarks.head_loss import peak_bytes
from shardtrain.backends.objective import Objective
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import RunError
from shardtrain.sizing import size_job
from shardtrain.tasks import choose_task
from shardtrain.training.inputs import open_task
from tests.support.forked import module_on_ranks
from tests.support.pairs import covering_pairs
from tests.support.ranks import BACKENDS, TASKS, recipe, write_recipe

GPT = {
    "model": {"name": "gpt", "args": {"dim": 64, "layers": 4, "heads": 2}},
    "data": {"format": "text", "train": TASKS, "seq_len": 8},
    "batch": {"micro_batch_size": 1},
    "train": {"steps": 2},
}
OPTIMIZERS = {name: {"name": name} for name in ("adamw", "sgd", "shampoo", "soap", "muon", "demo")} | {
    "adafactor": {"factory": "torch.optim:Adafactor"}
}
CASES = {
    f"{name}-{label}-{precision}": recipe(
        GPT, optimizer=OPTIMIZERS[name], backend=BACKENDS[label] | {"precision": precision}
    )
    for name, label, precision in covering_pairs(OPTIMIZERS, BACKENDS, ("fp32", "bf16"))
}


def sized(path, ranks=1, gpu_memory=None):
    return size_job(plan_recipe(path, [], detect_ranks(ranks)), gpu_memory).as_json()


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    paths = [write_recipe(folder, content, name) for name, content in CASES.items()]
    module_on_ranks(2, "tests.support.live_bytes", *paths)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_weights_gradients_and_state_are_within_a_tenth_of_a_real_ranks(measured, case):
    estimate = sized(measured / f"{case}.yaml", ranks=2)["memory"][case.split("-")[1]]
    real = json.loads((measured / f"{case}.json").read_text())
    assert {key: estimate[key] for key in real} == pytest.approx(real, rel=0.1)


def peak_allocated(work):
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    return peak_bytes(profiler)


@pytest.mark.parametrize("recompute", [False, True])
def test_activations_are_within_a_tenth_of_the_allocators_peak(tmp_path, recompute):
    content = recipe(
        GPT,
        data={"seq_len": 128},
        batch={"micro_batch_size": 16},
        backend={"activation_checkpointing": recompute},
    )
    plan = plan_recipe(path := write_recipe(tmp_path, content), [], detect_ranks(1))
    data, blueprint = open_task(plan.recipe)
    blueprint.fill(blueprint.module.parameters(), torch.device("cpu"))
    objective = Objective(
        choose_task(plan.recipe, blueprint.module), plan.recipe.backend, torch.device("cpu")
    )
    batch = data.collate([data.train[index] for index in range(16)])
    objective(batch, 16, 1.0)[0].backward()  # so that the gradients exist already
    real = peak_allocated(lambda: objective(batch, 16, 1.0)[0].backward())
    assert sized(path)["memory"]["ddp"]["activations"] == pytest.approx(real, rel=0.1)


def test_the_largest_micro_batch_fits_and_a_larger_one_does_not(tmp_path):
    def memory(micro):
        content = recipe(GPT, data={"seq_len": 128}, batch={"micro_batch_size": micro})
        return sized(write_recipe(tmp_path, content), gpu_memory=50_000_000)["memory"]["ddp"]

    largest = memory(8)["largest_micro_batch"]
    assert memory(largest)["fits"] and not memory(largest + 2)["fits"]


def test_running_out_of_memory_names_the_settings_that_help(train_here):
    content = recipe(model={"loss": f"{TASKS}:exhausting_loss"}, batch={"micro_batch_size": 12})
    with pytest.raises(RunError, match=r"(?s)Out of memory.*micro_batch_size=6.*activation_checkpointing"):
        train_here(content)


def test_a_users_model_is_sized_without_its_weights(tmp_path):
    model = {"factory": f"{TASKS}:square", "loss": f"{TASKS}:squared_error", "args": {"size": 2**18}}
    content = recipe(model=model, data={"factory": f"{TASKS}:gaussian", "args": {"size": 2**18}})
    found = sized(write_recipe(tmp_path, content))
    assert found["parameters"] == 2**36
    assert found["memory"]["ddp"]["activations"] > 0
