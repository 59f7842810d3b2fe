"""Every backend's CUDA path, on two ranks of the pretend device, against plain loops on the CPU.

The cases cover pairs of settings. All of them share one launch.
"""

import json
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.session import rank_session
from shardtrain.training.lifecycle import RunOptions, run_recipe
from tests.pretend_cuda import pretend_environment
from tests.support.oracle import assert_matches, largest_gap, plain_loop, share_of_movement, train
from tests.support.ranks import BACKENDS, Run, recipe, train_all, write_recipe
from tests.support.simulated_demo import simulated_demo

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

# Rank-deficient factors amplify rounding, hence the large eps.
BLOCKS = {"lr": 0.01, "max_preconditioner_dim": 5, "precondition_frequency": 2, "eps": 1e-4}
OPTIMIZERS = {
    "adamw": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1},
    "shampoo": {"name": "shampoo", "start_preconditioning_step": 2} | BLOCKS,
    "soap": {"name": "soap"} | BLOCKS,
    "muon": {"name": "muon", "weight_decay": 0.1},
}
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}  # the others amplify 16-bit rounding
DEMO = {
    "lr": 0.01,
    "weight_decay": 0,
    "compression_decay": 0.9,
    "compression_topk": 3,
    "compression_chunk": 4,
}
LABELS = list(BACKENDS)


def case(label, optimizer, precision="fp32", turn=0):
    """As `turn` counts up, a backend meets each kind of offload, with and without recomputation."""
    offloads = ["none", "optimizer", *(["all"] if label in ("fsdp", "zero3") else [])]
    settings = {
        "precision": precision,
        "offload": offloads[turn % len(offloads)],
        "activation_checkpointing": turn % 4 > 1,
    }
    if label == "fsdp":
        settings["reshard_after_forward"] = turn % 2 == 0
    if label in ("zero1", "zero2", "zero3"):  # several buckets, in place of one that takes long to fill
        settings["deepspeed"] = {"zero_optimization": {"reduce_bucket_size": 256}}
    return recipe(
        backend=BACKENDS[label] | settings,
        optimizer=optimizer,
        data={"workers": 0},  # forking them would be most of a case's time
        batch={"micro_batch_size": 3},
        train={"checkpoint_every": 2},
    )


EXACT = {
    f"{label}-{name}": case(label, OPTIMIZERS[name], turn=row + column)
    for (row, label), (column, name) in product(enumerate(LABELS), enumerate(OPTIMIZERS))
}
ROUNDED = {
    f"{label}-{precision}": case(label, SGD, precision, turn=row + column)
    for (row, label), (column, precision) in product(enumerate(LABELS), enumerate(["bf16", "fp16"]))
}
ROUNDED["ddp-bf16"]["data"]["workers"] = "auto"
# As a share of the weights' movement: about four rounding steps of each format.
TOLERANCES = {"bf16": 3e-2, "fp16": 4e-3}
COMPRESSED = {
    f"{label}-demo": recipe(case(label, {"name": "demo"} | DEMO, turn=n), backend={"replicas": 2 - n % 2})
    for n, label in enumerate(LABELS)
}

# Each backend writes one of these checkpoints and reads another, and each optimizer's state travels.
MOVES = [(label, LABELS[n - 1], list(OPTIMIZERS)[n % len(OPTIMIZERS)]) for n, label in enumerate(LABELS)]
FROM_THE_CPU = ["ddp-shampoo", "fsdp-adamw", "zero2-soap", "zero3-muon"]
TO_THE_CPU = ["ddp-adamw", "fsdp-muon", "zero1-shampoo", "zero3-soap"]

QWEN = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": 256,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
}
CHATS = [("why" * (1 + n % 3), "because"[: 1 + n]) for n in range(7)]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"


def packed(folder, label):
    chats = str(folder / "chats.jsonl")
    return {
        "model": {"hf": str(folder / "qwen")},
        "data": {"format": "chat", "train": chats, "eval": chats, "tokenizer": "bytes"}
        | {"chat_template": TEMPLATE, "pack": True, "seq_len": 48, "workers": 0},
        "batch": {"train_batch_size": 8, "micro_batch_size": 2},  # one batch has every chat
        "backend": case(label, None, "bf16", turn=LABELS.index(label) + 1)["backend"],
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": 2},
    }


def write_model_and_chats(folder):
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN)).save_pretrained(folder / "qwen")
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in CHATS]
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))


def on_the_cpu(folder, name, content, **options):
    """On one ddp rank, in this process."""
    path = write_recipe(folder, content | {"backend": {}}, name)
    with rank_session(timeout_s=60) as world:
        run_recipe(plan_recipe(path, [], detect_ranks(1)), world, RunOptions(**options))
    return Run(folder / name)


def halfway(run_folder):
    return str(run_folder / "checkpoints" / "step-00000002")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda")


@pytest.fixture(scope="module")
def runs(folder):
    environment = pretend_environment(gpus=2)
    write_model_and_chats(folder)
    cases = EXACT | ROUNDED | COMPRESSED | {f"{label}-packed": packed(folder, label) for label in LABELS}
    for source, target, name in MOVES:
        options = {"resume": halfway(folder / f"{source}-{name}")}
        cases[f"{source}-to-{target}"] = EXACT[f"{target}-{name}"] | {"options": options}
    for name in FROM_THE_CPU:
        begun = on_the_cpu(folder, f"cpu-{name}", EXACT[name], stop_after=2)
        cases[f"cpu-to-{name}"] = EXACT[name] | {"options": {"resume": halfway(begun.folder)}}
    return train_all(folder, 2, cases, env=environment)


def test_every_case_ran_on_the_device(runs):
    for name, run in runs.items():
        assert run.error is None, name
        assert "cuda" in next(line for line in run.log.splitlines() if line.startswith("device")), name


def tolerance_for(content):
    """SOAP amplifies fp32 rounding, so it is held to the gap that reordering the plain loop's sums makes."""
    if content["optimizer"]["name"] != "soap":
        return 1e-5
    reordered = max(largest_gap(plain_loop(content, n).weights, plain_loop(content).weights) for n in (1, 5))
    assert reordered < 1e-4
    return max(1e-5, 5 * reordered)


@pytest.mark.parametrize("name", EXACT)
def test_training_evaluation_and_export_match_a_plain_loop(runs, name):
    assert_matches(runs[name], plain_loop(EXACT[name]), tolerance_for(EXACT[name]))


@pytest.mark.parametrize("name", ROUNDED)
def test_16_bit_passes_stay_within_their_rounding(runs, name):
    expected, tolerance = plain_loop(ROUNDED[name]), TOLERANCES[ROUNDED[name]["backend"]["precision"]]
    assert 1e-5 < share_of_movement(runs[name].weights, expected) < tolerance
    assert runs[name].column("eval_loss") == pytest.approx([expected.eval_loss], rel=tolerance)
    assert torch.equal(runs[name].weights["frozen.weight"], expected.initial["frozen.weight"])


@pytest.mark.parametrize("label", LABELS)
def test_demo_matches_replicas_simulated_in_one_process(runs, label):
    expected, _ = simulated_demo(COMPRESSED[f"{label}-demo"]["backend"]["replicas"], DEMO)
    assert largest_gap(runs[f"{label}-demo"].weights, expected) < 1e-5


def assert_finished_the_run(run, content):
    assert run.column("step") == [3, 4]
    assert largest_gap(run.weights, plain_loop(content).weights) < tolerance_for(content)


@pytest.mark.parametrize(("source", "target", "name"), MOVES)
def test_a_run_resumes_on_another_backend(runs, source, target, name):
    assert_finished_the_run(runs[f"{source}-to-{target}"], EXACT[f"{target}-{name}"])


@pytest.mark.parametrize("name", FROM_THE_CPU)
def test_a_run_from_the_cpu_resumes_on_the_device(runs, name):
    assert_finished_the_run(runs[f"cpu-to-{name}"], EXACT[name])


@pytest.mark.parametrize("name", TO_THE_CPU)
def test_a_run_from_the_device_resumes_on_the_cpu(runs, tmp_path, name):
    resumed = on_the_cpu(tmp_path, "resumed", EXACT[name], resume=halfway(runs[name].folder))
    assert_finished_the_run(resumed, EXACT[name])


def loss_on_replies(model):
    """Each chat goes through the model alone."""
    total = count = 0
    for question, reply in CHATS:
        ids, scored = torch.tensor(list(f"u:{question};a:{reply};".encode())), len(reply) + 1
        total += F.cross_entropy(model(ids[None]).logits[0, -scored - 1 : -1], ids[-scored:], reduction="sum")
        count += scored
    return total / count


@pytest.fixture(scope="module")
def unpacked(runs, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "qwen")
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1), [model], 2, loss_on_replies)


@pytest.mark.parametrize("label", LABELS)
def test_packed_chats_in_bf16_train_as_separate_ones_and_load_in_transformers(runs, unpacked, label):
    run = runs[f"{label}-packed"]
    assert run.column("samples")[0] < len(CHATS)
    final = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "final")
    assert share_of_movement(final.state_dict(), unpacked) < TOLERANCES["bf16"]
    assert run.column("loss") == pytest.approx(unpacked.losses, rel=2e-3)
    assert run.column("eval_loss") == pytest.approx([loss_on_replies(final).item()], rel=2e-3)
