"""Optimizers that need whole tensors give one process's result, however an engine cuts them."""

from functools import cache
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.update.methods import choose_method
from shardtrain.update.routes import cut_chunks
from shardtrain.verify.comparison import verify_backends
from tests.optim import experts
from tests.support import tasks
from tests.support.oracle import assert_matches, largest_gap, plain_loop, share_of_movement
from tests.support.pairs import covering_pairs
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all, write_recipe

pytestmark = pytest.mark.slow

BLOCKS = {"max_preconditioner_dim": 5, "precondition_frequency": 2}
# Rank-deficient factors amplify rounding: SOAP's always, and Shampoo's at its default eps.
OPTIMIZERS = {
    "shampoo": {
        "name": "shampoo",
        "lr": 0.01,
        "weight_decay": 0.1,
        "start_preconditioning_step": 2,
        "eps": 1e-4,
    }
    | BLOCKS,
    "soap": {"name": "soap", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-4} | BLOCKS,
    "muon": {"name": "muon", "weight_decay": 0.1},
    "adafactor": {"factory": "torch.optim:Adafactor", "lr": 0.05},
    "third-party": {"factory": f"{TASKS}:CountingMomentum"},
    "whole-model": {"factory": f"{TASKS}:GloballyNormalised", "needs": "model"},
    "elementwise": {"factory": "torch.optim:RMSprop", "lr": 1e-3, "needs": "elements"},
}
DEFAULTS = {f"default-{name}": {"name": name} for name in ("shampoo", "soap")}
TINY_BUCKETS = {"exchange_bucket_mb": 0.0003}  # 75 elements, for several rounds
SQUARE = {
    "model": {"factory": f"{TASKS}:square", "loss": f"{TASKS}:squared_error"},
    "data": {"factory": f"{TASKS}:gaussian", "shuffle": False},
    "batch": {"train_batch_size": 24, "micro_batch_size": 4},
    "train": {"steps": 1},
}
ALTERNATING = {
    "model": {"factory": f"{TASKS}:TwoHeads", "loss": f"{TASKS}:head_loss"},
    "data": {"factory": f"{TASKS}:heads_in_runs", "args": {"run": 3}},
    "batch": {"train_batch_size": 3},
    "train": {"steps": 5},
}
PRECISIONS = ("fp32", "bf16", "fp16")
SHARDED = ("fsdp", "zero1", "zero2", "zero3")
TUNED = covering_pairs(OPTIMIZERS, BACKENDS, ("none", "optimizer"))  # the last is what is offloaded
# These take 14 steps to precondition. Every optimizer meets every backend above.
UNTUNED = list(zip(cycle(DEFAULTS), BACKENDS))


@cache
def cases():
    found = {}
    for name, label, offload in TUNED:
        backend = BACKENDS[label] | TINY_BUCKETS | {"offload": offload}
        found[f"{name}-{label}"] = recipe(
            backend=backend, optimizer=OPTIMIZERS[name], batch={"micro_batch_size": 2}
        )
    for name, label in UNTUNED:
        found[f"{name}-{label}"] = recipe(
            backend=BACKENDS[label],
            optimizer=DEFAULTS[name],
            batch={"micro_batch_size": 4},
            train={"steps": 14},
        )
    for label, backend in BACKENDS.items():
        for precision in PRECISIONS:
            found[f"square-{precision}-{label}"] = recipe(
                SQUARE, backend=backend | {"precision": precision}, optimizer={"name": "muon"}
            )
        found[f"idle-owner-{label}"] = recipe(backend=backend, optimizer=OPTIMIZERS["shampoo"], **ALTERNATING)
        found[f"bf16-{label}"] = recipe(found[f"soap-{label}"], backend={"precision": "bf16"})
    for label in SHARDED:
        alone = {
            key: value for key, value in OPTIMIZERS["shampoo"].items() if key not in ("name", "weight_decay")
        }
        control = {"factory": "shardtrain.optim:Shampoo", "needs": "elements"} | alone
        found[f"control-{label}"] = recipe(
            backend=BACKENDS[label], optimizer=control, batch={"micro_batch_size": 4}
        )
    found["no-matrix"] = recipe(SQUARE, model={"factory": f"{TASKS}:Vector"}, optimizer={"name": "muon"})
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("owners"), 3, cases())


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "soap"])
def test_matches_one_process_on_three_ranks_with_odd_shapes(runs, name, label):
    assert_matches(runs[f"{name}-{label}"], plain_loop(cases()[f"{name}-{label}"]))


@pytest.mark.parametrize(("name", "label"), [*(("soap", label) for label in BACKENDS), *UNTUNED])
def test_where_the_method_amplifies_rounding_the_gap_is_that_of_a_reordered_sum(runs, name, label):
    case = cases()[f"{name}-{label}"]
    expected = plain_loop(case)
    reordered = max(
        largest_gap(plain_loop(case, together).weights, expected.weights) for together in (1, 4, 5)
    )
    assert reordered < 1e-3
    assert largest_gap(runs[f"{name}-{label}"].weights, expected.weights) < max(1e-5, 5 * reordered)


@pytest.mark.parametrize("label", SHARDED)
def test_preconditioning_each_shard_alone_is_refused(runs, label):
    assert "Remove the key" in runs[f"control-{label}"].error


@pytest.mark.parametrize("label", BACKENDS)
def test_an_owner_with_no_gradient_keeps_in_step(runs, label):
    assert_matches(runs[f"idle-owner-{label}"], plain_loop(cases()[f"idle-owner-{label}"]))


@pytest.mark.parametrize("label", BACKENDS)
def test_soap_takes_bf16_gradients(runs, label):
    assert share_of_movement(runs[f"bf16-{label}"].weights, plain_loop(cases()[f"bf16-{label}"])) < 0.1


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_matrix_on_three_ranks_gets_torchs_muon_update(runs, precision, label):
    torch.manual_seed(0)
    model = tasks.square()
    before = model[0].weight.detach().clone()
    tasks.squared_error(model, torch.stack(tasks.gaussian("train")[:24])).backward()
    torch.optim.Muon(model.parameters(), lr=0.02, weight_decay=0).step()
    run = runs[f"square-{precision}-{label}"]
    # torch iterates in bf16, which is most of this gap. A plain gradient step would be off by about 1.
    assert (run.weights["0.weight"] - model[0].weight).norm() < 0.05 * (model[0].weight - before).norm()
    assert "Muon: 64 in 1 tensor" in run.log


def test_muon_reports_its_routing_and_refuses_a_model_with_no_matrix(runs):
    assert "AdamW: 135 in 9 tensors; Muon: 533 in 7 tensors" in runs["muon-zero3"].log
    assert "muon would get no parameter" in runs["no-matrix"].error


def gpt(**sections):
    base = {
        "model": {"name": "gpt", "args": {"dim": 32, "layers": 12, "heads": 2, "vocab_size": 4099}},
        "data": {"format": "text", "train": TASKS, "seq_len": 8},
        "batch": {"micro_batch_size": 1},
        "train": {"steps": 3},
    }
    return recipe(base, **sections)


BALANCED = {
    "shampoo": OPTIMIZERS["shampoo"] | {"max_preconditioner_dim": 64},
    "soap": {"name": "soap", "max_preconditioner_dim": 64, "eps": 1e-4},
    "muon": {"name": "muon", "adamw_eps": 1e-4},
}
HYBRID = {"fsdp": {"name": "fsdp", "replicas": 2}, "zero3": BACKENDS["zero3"] | {"replicas": 2}}
FUSED = {"shampoo": "fsdp", "soap": "zero2", "muon": "zero3", "demo": "ddp"}


def mixture(name, fused):
    model = {"factory": f"{experts.__name__}:mixture", "loss": f"{experts.__name__}:loss"}
    return recipe(
        SQUARE,
        model=model | {"args": {"fused": fused}},
        optimizer=OPTIMIZERS.get(name, {"name": "demo", "compression_topk": 5}),
        backend=BACKENDS[FUSED[name]],
        batch={"micro_batch_size": 6},
        train={"steps": 4},
    )


@pytest.fixture(scope="module")
def runs_on_four(tmp_path_factory):
    hybrid = {
        f"hybrid-{label}": recipe(backend=backend | TINY_BUCKETS, optimizer=OPTIMIZERS["shampoo"])
        for label, backend in HYBRID.items()
    }
    balanced = {
        f"{name}-{label}": gpt(optimizer=optimizer, backend=BACKENDS[label])
        for name, optimizer in BALANCED.items()
        for label in ("ddp", "zero2")
    }
    mixtures = {f"fused-{name}": mixture(name, True) for name in FUSED} | {"apart": mixture("demo", False)}
    mixtures |= {name: recipe(mixtures[name], backend={"replicas": 4}) for name in ("fused-demo", "apart")}
    return train_all(tmp_path_factory.mktemp("four"), 4, hybrid | balanced | mixtures)


@pytest.mark.parametrize("name", FUSED)
def test_fused_experts_train_as_separate_matrices_do(runs_on_four, name):
    # The plain loop has no replicas for DeMo to differ between.
    apart = dict((runs_on_four["apart"] if name == "demo" else plain_loop(mixture(name, False))).weights)
    apart["3.weights"] = torch.stack([apart.pop(f"3.weights.{expert}") for expert in range(4)])
    assert largest_gap(runs_on_four[f"fused-{name}"].weights, apart) < 1e-5


@pytest.mark.parametrize("label", HYBRID)
def test_hybrid_sharding_matches_one_process(runs_on_four, label):
    assert_matches(runs_on_four[f"hybrid-{label}"], plain_loop(recipe(optimizer=OPTIMIZERS["shampoo"])))


@pytest.mark.parametrize("label", ["ddp", "zero2"])
@pytest.mark.parametrize("name", BALANCED)
def test_no_rank_holds_much_more_than_its_share_of_the_state(runs_on_four, name, label):
    files = sorted((runs_on_four[f"{name}-{label}"].folder / "checkpoints").glob("*/rank-*"))
    held = [
        sum(tensor.nbytes for key, tensor in load_file(file).items() if key.startswith("state/"))
        for file in files
    ]
    assert len(held) == 4
    assert max(held) <= 1.3 * sum(held) / 4


@pytest.mark.parametrize("name", BALANCED)
def test_cutting_an_embedding_into_pieces_changes_nothing(world, tmp_path, name):
    plan = plan_recipe(write_recipe(tmp_path, gpt(optimizer=BALANCED[name])), [], detect_ranks(1))
    options = {"tokens.weight": {"use_muon": False}}
    pieces = cut_chunks({"tokens.weight": (4099, 32)}, options, choose_method(plan.recipe.optimizer))
    assert len(pieces) > 4
    assert verify_backends(plan, world, steps=3, backends=["ddp"])  # its plain loop cuts nothing
