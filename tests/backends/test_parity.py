"""The promise for AdamW and SGD: every backend and rank count against one plain loop."""

from functools import cache
from itertools import product

import pytest
import torch

from tests.support.oracle import assert_matches, largest_gap, plain_loop, share_of_movement
from tests.support.pairs import covering_pairs
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

slow = pytest.mark.slow

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
LAYOUTS = BACKENDS | {f"{label}-hybrid": BACKENDS[label] | {"replicas": 2} for label in ("fsdp", "zero2")}
METHODS = {
    "adamw": recipe(),
    # Unclipped SGD shows a wrong scale, which Adam and clipping would both hide.
    "sgd": recipe(
        optimizer=SGD,
        batch={"train_batch_size": 11, "micro_batch_size": 2, "uneven": True},
        train={"max_grad_norm": None},
    ),
}
# Three ranks divide nothing evenly, so they get every case, and are the ones in the quick subset.
ON_THREE = list(product([3], BACKENDS, METHODS))
ON_OTHERS = covering_pairs(
    (1, 2, 4), LAYOUTS, METHODS, where=lambda ranks, layout, _: ranks == 4 or layout in BACKENDS
)


@pytest.fixture(scope="module")
def runs_on(tmp_path_factory):
    @cache
    def train(ranks):
        cases = {
            f"{method}-{layout}": recipe(METHODS[method], backend=LAYOUTS[layout])
            for size, layout, method in ON_THREE + ON_OTHERS
            if size == ranks
        }
        return train_all(tmp_path_factory.mktemp("parity"), ranks, cases)

    return train


@pytest.mark.parametrize(
    ("ranks", "layout", "method"), [*ON_THREE, *(pytest.param(*case, marks=slow) for case in ON_OTHERS)]
)
def test_matches_a_plain_loop_with_ragged_counts_and_a_short_last_batch(runs_on, ranks, layout, method):
    run = runs_on(ranks)[f"{method}-{layout}"]
    assert_matches(run, plain_loop(METHODS[method]))
    assert run.column("eval_samples") == [5]


OFFLOADS = {
    f"{label}-optimizer": backend | {"offload": "optimizer"} for label, backend in BACKENDS.items()
} | {f"{label}-all": BACKENDS[label] | {"offload": "all"} for label in ("fsdp", "zero3")}
EXACT = OFFLOADS | {
    f"{label}-recomputed": backend | {"activation_checkpointing": True} for label, backend in BACKENDS.items()
}
EXACT |= {
    f"{label}-compiled": BACKENDS[label] | {"compile": "aot_eager", "activation_checkpointing": True}
    for label in ("ddp", "fsdp", "zero2", "zero3")
}
EXACT["zero2-tuned"] = BACKENDS["zero2"] | {"deepspeed": {"zero_optimization": {"reduce_bucket_size": 64}}}
LOW_PRECISION = {
    f"{label}-{precision}": backend | {"precision": precision}
    for label, backend in (
        BACKENDS | {key: OFFLOADS[key] for key in ("zero1-optimizer", "zero2-optimizer", "zero3-all")}
    ).items()
    for precision in ("bf16", "fp16")
}
# As a share of the weights' movement: about four rounding steps of each format.
TOLERANCES = {"bf16": 3e-2, "fp16": 4e-3}
BATCH_NORM = {
    "model": {"args": {"batch_norm": True, "dropout": 0.2}},
    "batch": {"micro_batch_size": 2},
    "optimizer": SGD,
}
NOISY = {label: BACKENDS[label] for label in BACKENDS} | {"recomputed": {"activation_checkpointing": True}}
NOISY_BF16 = ("fsdp", "zero2", "zero3")


def on_sgd(backend):
    size = 1 if "compile" in backend else 2  # a short batch's second shape would be compiled too
    return recipe(backend=backend, optimizer=SGD, batch={"micro_batch_size": size})


def option_cases():
    return (
        {name: on_sgd(backend) for name, backend in (EXACT | LOW_PRECISION).items()}
        | {f"noisy-{name}": recipe(backend=backend, **BATCH_NORM) for name, backend in NOISY.items()}
        | {
            f"noisy-bf16-{name}": recipe(backend=BACKENDS[name] | {"precision": "bf16"}, **BATCH_NORM)
            for name in NOISY_BF16
        }
        | {"loader": recipe(data={"factory": f"{TASKS}:ragged_loader"}, backend=BACKENDS["zero3"])}
    )


@pytest.fixture(scope="module")
def option_runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("options"), 2, option_cases())


@slow
@pytest.mark.parametrize("case", EXACT)
def test_offload_recomputation_and_compilation_change_nothing(option_runs, case):
    assert_matches(option_runs[case], plain_loop(option_cases()[case]))


@slow
@pytest.mark.parametrize("case", LOW_PRECISION)
def test_16_bit_passes_stay_within_their_rounding(option_runs, case):
    expected, weights = plain_loop(option_cases()[case]), option_runs[case].weights
    assert 1e-5 < share_of_movement(weights, expected) < TOLERANCES[LOW_PRECISION[case]["precision"]]
    for name in ("frozen.weight", "unused.weight"):  # no engine may round what is not trained
        assert torch.equal(weights[name], expected.initial[name])


@pytest.fixture(scope="module")
def noisy_on_one_rank(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("one"), 1, {"one": recipe(**BATCH_NORM)})["one"].weights


@slow
@pytest.mark.parametrize("case", [*NOISY, *(f"bf16-{name}" for name in NOISY_BF16)])
def test_dropout_and_batch_norm_agree_across_layouts_at_one_micro_batch_size(
    option_runs, noisy_on_one_rank, case
):
    def parameters(weights):
        return {
            name: weight
            for name, weight in weights.items()
            if "running" not in name and "tracked" not in name
        }

    gap = largest_gap(parameters(option_runs[f"noisy-{case}"].weights), parameters(noisy_on_one_rank))
    assert gap < (1e-2 if "bf16" in case else 1e-5)


@slow
def test_recomputation_does_not_count_a_batch_twice(option_runs):
    assert largest_gap(option_runs["noisy-recomputed"].weights, option_runs["noisy-ddp"].weights) < 1e-6


@slow
def test_a_users_data_loader_is_sharded_and_the_run_says_what_it_overrode(option_runs):
    assert_matches(option_runs["loader"], plain_loop(recipe()))
    assert "99" in option_runs["loader"].log
