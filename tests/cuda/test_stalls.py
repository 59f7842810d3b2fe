"""Chats of many lengths on the pretend device: what is compiled, planned, waited for and pinned."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.pretend_cuda import pretend_environment, read_events
from tests.support.oracle import largest_gap, share_of_movement
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

transformers = pytest.importorskip("transformers")
from tests.support.plain_chats import chat_data, exported_weights, plain_loop, write_chats  # noqa: E402

pytestmark = pytest.mark.slow

# A block is larger than DDP's first bucket, of 1 MB, and no size is a power of two.
MOE = {
    "vocab_size": 256,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 184,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.01,
}
TURNS = [("why" * (1 + n % 3), "because " * (1 + n * 5 % 7)) for n in range(24)]
STEPS, Z_LOSS = 3, 0.05
ON_FP32_WEIGHTS = ("compiled", "zero0")
OFFLOADS = {"ddp": "optimizer", "fsdp": "all", "zero2": "optimizer"}
SPLITS = {"tensors": {"name": "fsdp", "tensor_parallel": 2}, "sequences": {"context_parallel": 2}}


def cases_in(folder):
    chats = {
        "model": {"hf": str(folder / "moe")},
        "data": chat_data(write_chats(folder / "chats.jsonl", TURNS), 128),
        "batch": {"train_batch_size": 8, "micro_batch_size": 2},
        "backend": {"precision": "bf16", "activation_checkpointing": "selective"},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": STEPS},
    }
    windows = {"format": "text", "train": TASKS, "seq_len": 16, "workers": 0}
    short = recipe(chats, train={"steps": 2}, batch={"train_batch_size": 4})
    cases = {
        "compiled": recipe(chats, backend={"compile": "aot_eager"}),
        "zero0": recipe(chats, backend=BACKENDS["zero0"]),
        "windows": short | {"data": windows | {"tokenizer": "bytes"}},
        "saved": recipe(short, train={"checkpoint_every": 1}),
    }
    for label, offload in OFFLOADS.items():
        cases[f"offload-{label}"] = recipe(short, backend=BACKENDS[label] | {"offload": offload})
    for name, split in SPLITS.items():
        cases[name] = recipe(chats, backend=split | {"precision": "fp32"}, task={"z_loss": Z_LOSS})
    return cases


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stalls")
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**MOE))
    model.save_pretrained(folder / "moe")
    env = pretend_environment(log=folder / "events")
    runs = train_all(folder, 2, cases_in(folder), env=env, main="tests.cuda.stall_ranks")
    events = read_events(folder / "events")

    def in_steps(case, kind, steps=(1, 2, 3)):
        assert runs[case].error is None
        marks = [f"{case} {step}" for step in steps]
        return [event for event in events if event.mark in marks and event.kind == kind]

    def plainly(**options):
        return plain_loop(
            folder / "moe", TURNS, 8, STEPS, lambda m: torch.optim.SGD(m.parameters(), 0.1), **options
        )

    def counts(case):
        return json.loads((runs[case].folder / "counts.json").read_text())

    return SimpleNamespace(
        runs=runs, in_steps=in_steps, plainly=plainly, counts=counts, bytes=4 * model.num_parameters()
    )


@pytest.mark.parametrize("case", ON_FP32_WEIGHTS)
def test_a_mixture_in_bf16_matches_a_plain_loop(trained, case):
    run, expected = trained.runs[case], trained.plainly()
    assert share_of_movement(exported_weights(run), expected) < 3e-2
    assert run.column("loss") == pytest.approx(expected.losses, rel=2e-3)


def test_all_blocks_and_lengths_share_two_unbroken_graphs(trained):
    # One for the first length and one for any other; the rest are of the chunked loss.
    assert trained.counts("compiled")["graphs"] <= 2 + 3
    assert trained.counts("compiled")["breaks"] == []


def test_the_experts_never_make_the_host_wait(trained):
    assert [sync.where.partition(":")[0] for sync in trained.in_steps("compiled", "sync", [2])] == [
        "update/statistics.py"
    ]
    assert "aten::_grouped_mm" not in {sync.what for sync in trained.in_steps("zero0", "sync")}


@pytest.mark.parametrize("case", ON_FP32_WEIGHTS)
def test_only_the_first_length_has_a_plan_built_and_attention_is_not_recomputed(trained, case):
    shapes = [event.what for event in trained.in_steps(case, "attention", [1, 2])]
    assert len(shapes) == 2 * 2 * MOE["num_hidden_layers"]  # steps, passes
    assert len(set(shapes)) > 2
    assert {shape for shape in shapes if not shape.startswith("flash")} == {shapes[0]}


def test_windows_of_one_length_keep_cudnn(trained):
    (shape,) = {event.what for event in trained.in_steps("windows", "attention", [1])}
    assert shape.startswith("cudnn")


@pytest.mark.parametrize(
    ("case", "copies"),
    [("offload-ddp", 2), ("offload-fsdp", 0.5), ("offload-zero2", 1.25)],
)
def test_no_more_is_pinned_than_is_held(trained, case, copies):
    """`copies`: of the fp32 weights, on one of the two ranks."""
    assert 0.9 < trained.counts(case)["pinned"] / (copies * trained.bytes) < 1.1


def test_a_snapshot_pins_no_more_than_it_writes(trained):
    written = next(trained.runs["saved"].folder.glob("checkpoints/*/rank-00000.safetensors")).stat().st_size
    assert 0.9 < trained.counts("saved")["pinned"] / written < 1.1


@pytest.mark.parametrize("case", SPLITS)
def test_the_z_loss_is_the_same_with_a_split(trained, case):
    run, expected, without = trained.runs[case], trained.plainly(z_loss=Z_LOSS), trained.plainly()
    assert (
        largest_gap(exported_weights(run), expected.weights)
        < 1e-5
        < largest_gap(without.weights, expected.weights) / 100
    )
    assert run.column("loss") == pytest.approx(expected.losses, rel=1e-5)
    assert run.column("z_loss")[0] == pytest.approx(expected.losses[0] - without.losses[0], rel=1e-4)
