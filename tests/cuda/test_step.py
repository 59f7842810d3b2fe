"""The tuned step on the pretend device: what the host waits for, what is sent, and which kernels run."""

import json
from types import SimpleNamespace

import pytest

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.sizing import size_job
from tests.pretend_cuda import pretend_environment, read_events
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

pytestmark = pytest.mark.slow

GPT = {
    "model": {"name": "gpt", "args": {"dim": 32, "layers": 2, "heads": 2, "vocab_size": 259}},
    "data": {"format": "text", "train": TASKS, "seq_len": 16, "workers": 0},
    "batch": {"train_batch_size": 8, "micro_batch_size": 2},
    "backend": {"precision": "bf16"},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "train": {"steps": 3, "max_grad_norm": 1.0},
}
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
QWEN = GPT | {"model": {"architecture": "qwen3", "args": SIZES | HEADS}}
WINDOWED = GPT | {"model": {"architecture": "mistral", "args": SIZES | HEADS | {"sliding_window": 5}}}
FSDP, MUON = BACKENDS["fsdp"], {"name": "muon"}
FEW_PERSIST = {"stage3_param_persistence_threshold": 100, "stage3_prefetch_bucket_size": 5000}

TRAFFIC = {label: recipe(QWEN, backend=backend) for label, backend in BACKENDS.items()} | {
    "ddp-muon": recipe(QWEN, optimizer=MUON),
    "fsdp-muon": recipe(QWEN, backend=FSDP, optimizer=MUON),
    "zero3-large": recipe(
        QWEN,
        model={"args": SIZES | HEADS | {"num_hidden_layers": 8}},
        backend=BACKENDS["zero3"] | {"deepspeed": {"zero_optimization": FEW_PERSIST}},
    ),
    "fsdp-kept": recipe(QWEN, backend=FSDP | {"reshard_after_forward": False, "reduce_dtype": "bf16"}),
}
ONE_SYNC = {name: content for name, content in TRAFFIC.items() if "zero" not in name} | {
    "fsdp-own-model": recipe(backend=FSDP, data={"workers": 0}, train={"steps": 3}),
    "ddp-gpt": GPT,
}


def packed(content, chats, **backend):
    data = {"format": "chat", "train": str(chats), "seq_len": 96, "pack": True}
    return recipe(content, data=data, backend=backend)


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("step")
    turns = [{"user": "ab" * (1 + n % 3), "assistant": "cde" * (1 + n % 4)} for n in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns]
    (chats := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cases = TRAFFIC | ONE_SYNC
    cases["fp32"] = recipe(QWEN, backend={"precision": "fp32"})
    cases["one-pass-zero1"] = recipe(QWEN, backend=BACKENDS["zero1"], batch={"micro_batch_size": 4})
    for name, content in {"gpt": GPT, "windowed": WINDOWED}.items():
        cases[f"packed-{name}"] = packed(content, chats, **FSDP, activation_checkpointing=True)
        cases[f"masked-{name}"] = packed(content, chats, precision="fp32")
    env = pretend_environment(log=folder / "events")
    runs = train_all(folder, 2, cases, env=env, main="tests.cuda.step_ranks")
    events = read_events(folder / "events")

    def in_step(case, kind):
        assert runs[case].error is None
        return [event for event in events if event.mark == f"{case} 2" and event.kind == kind]

    return SimpleNamespace(runs=runs, folder=folder, in_step=in_step)


@pytest.mark.parametrize("case", [*ONE_SYNC, "packed-gpt", "packed-windowed"])
def test_the_host_waits_once_a_step_and_never_for_gloo(stepped, case):
    assert [event.where.partition(":")[0] for event in stepped.in_step(case, "sync")] == [
        "update/statistics.py"
    ]
    assert stepped.in_step(case, "gloo") == []


@pytest.mark.parametrize("case", [*BACKENDS, "fsdp-kept", "one-pass-zero1"])
def test_every_layout_is_within_bf16s_rounding_of_fp32(stepped, case):
    assert largest_gap(stepped.runs[case].weights, stepped.runs["fp32"].weights) < 5e-4


@pytest.mark.parametrize("case", [*BACKENDS, "fsdp-kept"])
def test_gradients_are_summed_in_fp32_unless_the_recipe_says_otherwise(stepped, case):
    sums = [event for event in stepped.in_step(case, "nccl") if "reduce" in event.what and event.bytes > 1000]
    assert {event.dtype for event in sums} == {"BFloat16" if case == "fsdp-kept" else "Float"}


@pytest.mark.parametrize("case", TRAFFIC)
def test_the_traffic_that_deep_prints_is_that_of_the_counted_collectives(stepped, case):
    # On a ring of two, a rank sends all of an all-reduce's bytes and half of any other's.
    counted = sum(
        event.bytes / (1 if "allreduce" in event.what else 2) for event in stepped.in_step(case, "nccl")
    )
    plan = plan_recipe(stepped.folder / f"{case}.yaml", [], detect_ranks(2))
    assert size_job(plan, None).as_json()["memory"][case.partition("-")[0]]["sent"] == pytest.approx(
        counted, rel=0.05
    )


@pytest.mark.parametrize("name", ["gpt", "windowed"])
def test_packed_samples_go_through_the_variable_length_kernel(stepped, name):
    packed, masked = stepped.runs[f"packed-{name}"], stepped.runs[f"masked-{name}"]
    assert len(stepped.in_step(f"packed-{name}", "kernel")) == 2 * 2 * 3  # passes, layers; twice forward
    assert stepped.in_step(f"masked-{name}", "kernel") == []
    assert largest_gap(packed.weights, masked.weights) < 5e-4
