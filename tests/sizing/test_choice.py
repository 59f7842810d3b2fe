"""`backend.name: auto` and `micro_batch_size: fit`: what is chosen, and what is left alone."""

from functools import cache

import pytest

from shardtrain.cli.ranks import plan_elastic
from shardtrain.config.loading import dump_recipe
from shardtrain.config.plan import plan_recipe
from shardtrain.config.problems import InvalidConfig
from shardtrain.config.ranks import Cluster, Ranks
from shardtrain.sizing import repeats, size_job
from shardtrain.sizing.choice.search import Search
from shardtrain.sizing.choice.shortages import Shortage
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.training.inputs import open_recipe_data
from tests.support.ranks import TASKS, recipe, write_recipe

GPT = {
    "model": {"name": "gpt", "args": {"dim": 256, "layers": 2, "heads": 4}},
    "data": {"format": "text", "train": TASKS, "seq_len": 128},
    "batch": {"train_batch_size": 32, "micro_batch_size": "fit"},
    "backend": {"name": "auto"},
    "train": {"steps": 2},
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    path = write_recipe(tmp_path_factory.mktemp("choice"), GPT)
    return lambda *overrides, ranks=4: plan_recipe(path, overrides, Ranks(ranks, "a test"))


def traced_models_of(plan):
    data = open_recipe_data(plan.recipe)
    return TracedModels(data, data.train[0], Devices.of_size(1, "bf16"))


@pytest.fixture(scope="module")
def search(planned):
    traced_models = traced_models_of(planned())

    @cache
    def of(megabytes, *overrides):
        return Search(planned(*overrides), traced_models, Devices.of_size(int(megabytes * 1e6), "bf16"))

    of.traced_models = traced_models
    return of


@pytest.mark.parametrize("override", ["batch.train_batch_size=auto", "batch.grad_accum_steps=2"])
def test_fit_needs_a_global_batch_and_no_accumulation(planned, override):
    with pytest.raises(InvalidConfig, match=r"micro_batch_size: `fit` needs batch\.train_batch_size"):
        planned(override)


def test_less_memory_gets_a_slower_layout_and_the_same_global_batch(search):
    options = [search(megabytes).best()[0] for megabytes in (1000, 50, 30, 20)]
    assert options[0].layout.overrides == ["backend.name=ddp", "batch.micro_batch_size=8"]
    assert [option.seconds for option in options] == sorted({option.seconds for option in options})
    assert all(
        option.layout.plan.train_batch_size == 32 and option.layout.plan.batch.even for option in options
    )


def test_keys_that_are_set_stay_even_at_their_defaults(search):
    assert search(20).best()[0].layout.settings.keys() > {"backend.name", "batch.micro_batch_size"}
    kept = "backend.activation_checkpointing=false", "backend.offload=none", "backend.replicas=2"
    for option in search(40, *kept).best(3) or pytest.fail("nothing fits"):
        backend = option.layout.plan.recipe.backend
        assert (backend.activation_checkpointing, backend.offload, backend.replicas) == (False, "none", 2)
    assert search(50, "backend.name=fsdp").best()[0].layout.settings.keys() == {"batch.micro_batch_size"}
    assert search(50, "batch.micro_batch_size=1").best()[0].layout.plan.micro_batch_size == 1


def test_replicas_that_decide_the_result_are_not_chosen(search):
    for megabytes in (1000, 50):
        plan = search(megabytes, "sync.name=diloco").best()[0].layout.plan
        assert plan.replicas == plan.dims.dp_outer == 1


def test_each_shortage_leads_to_another_layout_until_none_is_left(planned, search):
    devices, shortages = Devices.of_size(10**9, "bf16"), []
    plan = planned("backend.offload=none", ranks=1)
    while found := Search(plan, search.traced_models, devices, shortages).next():
        shortages.append(Shortage.of(found[0].layout, found[0].peak, devices.memory))
        assert len(shortages) < 12
    assert len({tuple(each.overrides) for each in shortages}) == len(shortages) > 2
    assert shortages[1].activations < shortages[0].activations / 1.5
    assert shortages[-1].micro_batch_size == 1


def test_a_dumped_recipe_leaves_open_what_was_open(planned, tmp_path):
    (path := tmp_path / "again.yaml").write_text(dump_recipe(planned("backend.offload=none").recipe))
    assert plan_recipe(path, [], Ranks(4, "a test")).recipe.backend.model_fields_set == {"name", "offload"}


def test_an_elastic_job_fits_its_micro_batch_to_each_count_of_nodes(tmp_path):
    _, pinned = plan_elastic(write_recipe(tmp_path, GPT), [], Cluster(1, nodes=3, min_nodes=2))
    assert "batch.train_batch_size=32" in pinned and not any("micro_batch_size" in each for each in pinned)


def test_the_printed_overrides_give_the_same_batch_in_a_layout_that_fits(tmp_path):
    batch = {"train_batch_size": None, "micro_batch_size": 4, "grad_accum_steps": 2}
    path = write_recipe(tmp_path, recipe(GPT, batch=batch, backend={"name": "deepspeed", "stage": 1}))
    found = size_job(plan_recipe(path, [], Ranks(4, "a test")), 10**9).as_json()
    pasted = plan_recipe(path, found["choice"]["overrides"], Ranks(4, "a test"))
    assert (pasted.recipe.backend.name, pasted.micro_batch_size, pasted.train_batch_size) == ("ddp", 8, 32)
    assert found["next_best"]["relative_step_time"] > 1


def test_if_nothing_fits_it_says_how_many_gpus_would(planned):
    def found(ranks):
        return size_job(planned("backend.offload=none", ranks=ranks), 24_000_000).as_json()

    needed = found(1)["gpus_needed"]
    assert needed > 1 and found(needed)["choice"]


@pytest.mark.parametrize("recomputes", ["false", "true"])
def test_replaying_alike_layers_finds_the_peak_of_running_them(planned, monkeypatch, recomputes):
    keys = "backend.name=ddp", "batch.micro_batch_size=2", f"backend.activation_checkpointing={recomputes}"
    plan = planned("model.args.layers=8", *keys)
    replayed = traced_models_of(plan).trace(plan)
    monkeypatch.setattr(repeats, "FEWEST_ALIKE", 100)
    whole = traced_models_of(plan).trace(plan)
    assert replayed.peak == pytest.approx(whole.peak, rel=0.01)
    assert (replayed.flops, replayed.moments[-1].gradients) == (whole.flops, whole.moments[-1].gradients)
