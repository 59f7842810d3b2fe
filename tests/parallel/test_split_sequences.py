"""`context_parallel` on four ranks, against a plain loop that reads one document at a time."""

from pathlib import Path

import pytest

from tests.pretend_cuda import pretend_environment
from tests.support.oracle import assert_matches, share_of_movement
from tests.support.ranks import BACKENDS, recipe, train_all

long_rows, frozen = map(pytest.importorskip, ("tests.support.long_rows", "tests.support.frozen"))
pytestmark = pytest.mark.slow

CODE = str(Path(long_rows.__file__))
# At the default eps, a gradient of 5e-8 turns its rounding into a hundredth of a step.
ADAMW = {"name": "adamw", "lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6}
MUON = {"name": "muon", "lr": 1e-3, "weight_decay": 0.1}
SGD = {"name": "sgd", "lr": 0.1}
ADAFACTOR = {"factory": "torch.optim:Adafactor", "lr": 0.01}
# Rank-deficient factors amplify rounding, hence the large eps.
SHAMPOO = {
    "name": "shampoo",
    "lr": 1e-3,
    "eps": 1e-4,
    "precondition_frequency": 1,
    "start_preconditioning_step": 2,
}


def case(model, collate, label, ranks, optimizer=ADAMW, **backend):
    """11 rows in batches of 8, so that the second step leaves some ranks without a sample."""
    return {
        "model": {"factory": f"{CODE}:build", "args": {"name": model}},
        "data": {"factory": f"{CODE}:rows", "collate": f"{CODE}:{collate}", "shuffle": False, "workers": 0}
        | {"args": {"documents": 3} if collate == "packed" else {}},
        "batch": {"train_batch_size": 8, "micro_batch_size": 2},
        "backend": BACKENDS[label] | {"context_parallel": ranks, "precision": "fp32"} | backend,
        "optimizer": optimizer,
        "train": {"steps": 3, "max_grad_norm": 1.0, "checkpoint_every": 2},
    }


EXACT = {
    "llama-adamw": case("llama", "packed", "fsdp", 4),
    "llama-muon": case("llama", "padded_left", "ddp", 2, MUON),
    "llama-shampoo": case("llama", "padded", "zero1", 2, SHAMPOO),
    "qwen3-adamw": case("qwen3", "padded", "zero3", 4, activation_checkpointing=True),
    "qwen3-muon": case("qwen3", "packed", "fsdp", 2, MUON, replicas=2),
    "qwen3-adafactor": case("qwen3", "packed", "zero2", 2, ADAFACTOR),
    "moe-adamw": case("qwen3_moe", "padded_left", "fsdp", 2, activation_checkpointing=True),
    "moe-muon": case("qwen3_moe", "padded", "ddp", 4, MUON | {"stacked": True}),
    "window": case("window", "packed", "zero0", 4, SGD),
    "gpt": case("gpt", "packed", "fsdp", 4, SGD, replicas=2),
    "stream": recipe(case("llama", "padded", "ddp", 2, SGD), data={"factory": f"{CODE}:stream"}),
    "compiled": case("llama", "padded", "fsdp", 2, SGD, compile="aot_eager", activation_checkpointing=True),
}
# Only rows longer than 8 take the long frequencies, and only their last slice has such positions.
EXACT["longrope"] = recipe(case("longrope", "padded", "ddp", 4, SGD), batch={"micro_batch_size": 1})
REFUSED = {
    "in layers.0.conv.conv": case("convolution", "padded", "ddp", 2),
    "outside attention, in model.layers.1.mlp.0": case("token_shift", "padded", "fsdp", 2),
    "positions from position_ids": case("own_positions", "padded", "ddp", 2),
    "s_aux": case("sinks", "padded", "ddp", 2),
    "6 attention heads. Use 1, 2, 3 or 6": case("six_heads", "padded", "ddp", 4),
    "loaded different ones": case("llama", "with_own_noise", "ddp", 2),
    "shard it by rank // 2": recipe(
        case("llama", "padded", "ddp", 2), data={"factory": f"{CODE}:stream", "args": {"by_rank": True}}
    ),
}
DEMO = {"name": "demo", "lr": 1e-3, "compression_topk": 3, "compression_chunk": 4}
DILOCO = {"sync": {"name": "diloco", "every": 2}}


def resumed(folder, first, label, ranks, **backend):
    checkpoint = folder / first / "checkpoints" / "step-00000002"
    backend = BACKENDS[label] | {"context_parallel": ranks} | backend
    return EXACT[first] | {"backend": backend, "options": {"resume": str(checkpoint)}}


@pytest.fixture(scope="module")
def with_frozen(tmp_path_factory):
    bases = frozen.base_recipes(tmp_path_factory.mktemp("frozen"))
    return {
        "dpo": recipe(bases["dpo"], backend=BACKENDS["fsdp"] | {"context_parallel": 2}),
        "distill": recipe(bases["distill"], backend={"context_parallel": 4}),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, with_frozen):
    folder = tmp_path_factory.mktemp("sequences")
    lora = recipe(with_frozen["dpo"], model={"lora": {"r": 2}}, train={"steps": 2})
    cases = EXACT | {f"refused-{n}": content for n, content in enumerate(REFUSED.values())}
    cases |= with_frozen | {
        "lora": lora,
        "lora-unsplit": recipe(lora, backend={"context_parallel": 1}),
        "demo": case("llama", "packed", "fsdp", 2, DEMO, replicas=2),
        "demo-unsplit": case("llama", "packed", "fsdp", 1, DEMO, replicas=2),
        "diloco": case("llama", "packed", "ddp", 2, SGD, replicas=2) | DILOCO,
        "diloco-unsplit": case("llama", "packed", "ddp", 1, SGD, replicas=2) | DILOCO,
        "to-ddp": resumed(folder, "qwen3-muon", "ddp", 1),
        "to-zero3": resumed(folder, "llama-muon", "zero3", 4),
    }
    return train_all(folder, 4, cases)


@pytest.mark.parametrize("name", EXACT)
def test_split_sequences_train_the_plain_loops_model(runs, name):
    assert_matches(runs[name], long_rows.plain_loop(EXACT[name]))
    assert runs[name].column("eval_samples") == [3]


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_split_is_refused(runs, reason):
    run = runs[f"refused-{list(REFUSED).index(reason)}"]
    assert reason in run.error and not (run.folder / "metrics.jsonl").exists()


@pytest.mark.parametrize(("name", "first"), [("to-ddp", "qwen3-muon"), ("to-zero3", "llama-muon")])
def test_a_checkpoint_resumes_with_sequences_split_otherwise(runs, name, first):
    assert runs[name].column("step") == [3]
    assert share_of_movement(runs[name].weights, long_rows.plain_loop(EXACT[first])) < 1e-3


@pytest.mark.parametrize("task", ["dpo", "distill"])
def test_a_frozen_model_is_split_too(runs, with_frozen, task):
    assert_matches(runs[task], frozen.plain_loop(with_frozen[task])[0])


@pytest.mark.parametrize("name", ["demo", "diloco", "lora"])
def test_these_train_as_they_do_unsplit(runs, name):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert runs[name].column(key) == pytest.approx(runs[f"{name}-unsplit"].column(key), abs=1e-5)


ON_CUDA = {
    "llama-muon": EXACT["llama-muon"],
    "qwen3-adamw": EXACT["qwen3-adamw"],
    "moe-adamw": EXACT["moe-adamw"],
    "window-bf16": case("window", "packed", "fsdp", 4, SGD, precision="bf16"),
    "qwen3-bf16": case("qwen3", "padded", "ddp", 2, SGD, precision="bf16"),
}


def test_split_sequences_on_the_pretend_device(tmp_path):
    for name, run in train_all(tmp_path, 4, ON_CUDA, env=pretend_environment(gpus=4)).items():
        expected = long_rows.plain_loop(ON_CUDA[name])
        if name.endswith("bf16"):  # about four of its rounding steps
            assert 1e-5 < share_of_movement(run.weights, expected) < 3e-2, name
        else:
            assert_matches(run, expected)
