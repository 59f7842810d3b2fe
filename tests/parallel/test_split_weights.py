"""Tensor and expert parallelism on four ranks, against plain transformers and peft in one process."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.checkpoint.format import STATE
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.optim.demo import FLAG_BYTES
from tests.pretend_cuda import pretend_environment
from tests.support import frozen, oracle, split_models
from tests.support.oracle import assert_matches, largest_gap, share_of_movement
from tests.support.ranks import recipe, train_all
from tests.support.split_models import BATCH, SEQ_LEN, plain_loop, weights_of

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
pytestmark = pytest.mark.slow
load = transformers.AutoModelForCausalLM.from_pretrained

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
BLOCKS = {"max_preconditioner_dim": 8, "precondition_frequency": 2, "start_preconditioning_step": 2}
# Adam magnifies the rounding of a gradient near its eps: at 1e-6, the plain loop can be 1e-5 from itself.
EPS = 1e-5
OPTIMIZERS = {
    "adamw": {"name": "adamw", "lr": 0.003, "eps": EPS, "weight_decay": 0.0},
    "sgd": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "muon": {"name": "muon", "lr": 0.003, "adamw_eps": EPS, "weight_decay": 0.0},
    "shampoo": {"name": "shampoo", "lr": 0.003, "eps": 1e-4, "grafting_eps": EPS, "weight_decay": 0} | BLOCKS,
    "adafactor": {"factory": "torch.optim:Adafactor", "lr": 0.01},
    "demo": {"name": "demo", "lr": 0.003, "compression_topk": 3, "compression_chunk": 4},
}
# A case's name is its model, its optimizer, and these.
SETTINGS = {
    **{f"tp{size}": {"tensor_parallel": size} for size in (2, 4)},
    **{f"ep{size}": {"expert_parallel": size} for size in (2, 4)},
    "cp2": {"context_parallel": 2},
    "ddp": {"name": "ddp"},
    "replicas": {"replicas": 2},
    "recomputed": {"activation_checkpointing": True},
    "compiled": {"compile": "aot_eager"},
    "kept": {"reshard_after_forward": False},
    "buckets": {"exchange_bucket_mb": 0.001},
    "offload": {"offload": "all"},
    "host": {"offload": "optimizer"},
    "bf16": {"precision": "bf16"},
}
PLAIN = [
    "llama-adamw-tp4",
    "llama-muon-tp2-recomputed-buckets",
    "llama-adafactor-tp2-replicas",
    "qwen3-adamw-tp2-replicas",
    "qwen3-muon-tp4-kept",
    "qwen3-shampoo-tp2",
    "gemma2-sgd-tp2",
    "apertus-sgd-tp2",
    "olmo2-sgd-tp4",
    "moe-adamw-ep2-recomputed-kept",
    "moe-adamw-tp2-ep2-compiled-recomputed",
    "moe-muon-ep4",
    "moe-muon-tp2-ep2",
    "moe-muon-tp4",
    "moe-shampoo-ep2-replicas",
    "moe-adafactor-tp2-ep2",
    "qwen3-muon-tp2-cp2",
    "llama-shampoo-tp2-cp2-recomputed",
    "moe-muon-ep4-cp2",
    "moe-adamw-tp2-cp2-ep2",
    "sparse-sgd-ep4-recomputed",
    "gpt_oss-sgd-tp2-ep2",
]
ON_THE_PRETEND_DEVICE = ["llama-muon-tp2-host", "qwen3-adamw-tp4-offload", "moe-muon-tp2-ep2-recomputed"]
# In bf16 a router's near ties go the other way, which puts `moe` 10% off even in a plain loop with no split.
IN_16_BITS = {"llama-sgd-tp2-bf16": 0.03, "every_expert-sgd-tp2-ep2-bf16": 0.03, "moe-sgd-tp2-ep2-bf16": 0.2}
LORA = ["llama-sgd-tp2-lora", "moe-sgd-tp2-ep2-lora", "moe-sgd-ep4-recomputed-lora"]
# Each takes one step, from the checkpoint of the one before.
RELAY = ["tp2", "ep4", "ddp", "ep2-replicas", "tp4", "cp2", "ep2", "cp2", "tp2-ep4"]

USERS = split_models.__file__
PLAN = {
    "embed": "rowwise",
    "query": "colwise",
    "value": "colwise",
    "norm": "replicated_with_grad_allreduce",
    "mix": "rowwise",
    "out": "colwise_gather_output",
}


def backend_of(words):
    backend = {"name": "fsdp", "precision": "fp32"}
    for word in words:
        backend |= {} if word == "lora" else SETTINGS[word]
    return backend


def case(files, name):
    model, optimizer, *words = name.split("-")
    tokens = str(files / "tokens.npy")
    return {
        "model": {"hf": str(files / model)} | ({"lora": {"r": 2, "alpha": 4}} if "lora" in words else {}),
        "data": {"format": "tokens", "train": tokens, "eval": tokens, "seq_len": SEQ_LEN, "shuffle": False},
        "batch": {"train_batch_size": BATCH, "micro_batch_size": 2 if "tp4" in words else 1},
        "backend": backend_of(words),
        "optimizer": OPTIMIZERS[optimizer],
        "train": {"steps": 3, "max_grad_norm": 1.0},
    }


def users(plan=PLAN, **sections):
    base = {
        "model": {"factory": f"{USERS}:Attending", "loss": f"{USERS}:reversing_loss"},
        "data": {"factory": f"{USERS}:sequences", "shuffle": False},
        "batch": {"train_batch_size": BATCH, "micro_batch_size": 2},
        "backend": {"name": "fsdp", "tensor_parallel": 2, "tensor_parallel_plan": plan},
        "optimizer": OPTIMIZERS["sgd"],
        "train": {"steps": 3, "max_grad_norm": 1.0},
    }
    return recipe(base, **sections)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    split_models.write_files(folder := tmp_path_factory.mktemp("split"))
    return folder


def train_selected(request, fixture, files, **options):
    """In one launch, the cases that the selected tests name."""
    items = (item for item in request.session.items if item.path == request.path)
    names = dict.fromkeys(item.callspec.params["name"] for item in items if fixture in item.fixturenames)
    (folder := files / fixture).mkdir()
    return train_all(folder, 4, {name: case(files, name) for name in names}, **options)


@pytest.fixture(scope="module")
def runs(request, files):
    return train_selected(request, "runs", files)


@pytest.fixture(scope="module")
def cuda_runs(request, files):
    return train_selected(request, "cuda_runs", files, env=pretend_environment(gpus=4))


class Loaded:
    """A run's weights under the model's own names, which are not those in the files of a mixture."""

    def __init__(self, run):
        assert run.error is None, run.error
        self.column, self.weights = run.column, weights_of(load(run.folder / "final"))


def expected_of(files, content):
    return plain_loop(files, content, load(content["model"]["hf"]))


@pytest.mark.parametrize("name", PLAIN)
def test_a_split_model_matches_a_plain_loop(files, runs, name):
    assert_matches(Loaded(runs[name]), expected_of(files, case(files, name)))


@pytest.mark.parametrize("name", ON_THE_PRETEND_DEVICE)
def test_the_cuda_path_matches_a_plain_loop(files, cuda_runs, name):
    assert_matches(Loaded(cuda_runs[name]), expected_of(files, case(files, name)))


@pytest.mark.parametrize("name", IN_16_BITS)
def test_bf16_stays_near_a_plain_loop(files, cuda_runs, name):
    share = share_of_movement(Loaded(cuda_runs[name]).weights, expected_of(files, case(files, name)))
    assert 1e-5 < share < IN_16_BITS[name]


@pytest.mark.parametrize("name", ["moe-muon-tp2-ep2", "sparse-sgd-ep4-recomputed"])
def test_the_experts_load_is_that_of_the_whole_batch(files, runs, name):
    windows = split_models.windows(files)[:BATCH, :-1]
    model, choices = load(case(files, name)["model"]["hf"]), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: choices.append(inputs[1].flatten()))
    model(windows)
    counts = torch.stack([each.bincount(minlength=model.config.num_experts) for each in choices]).float()
    assert runs[name].column("expert_imbalance")[0] == pytest.approx((counts.amax(1) / counts.mean(1)).max())
    assert runs[name].column("idle_experts")[0] == pytest.approx((counts == 0).float().mean())


@pytest.mark.parametrize("name", ["moe-muon-ep4"])
def test_a_matrix_optimizer_has_each_experts_state_on_its_own_rank(runs, name):
    checkpoint = Checkpoint(runs[name].folder / "checkpoints" / "step-00000003")
    stack, size = "model.layers.0.mlp.experts.down_proj", 16 * 8
    assert list(map(len, checkpoint.stored_ranges(stack, 0, 4 * size, STATE))) == [size] * 4


@pytest.mark.parametrize("name", LORA)
def test_split_adapters_match_peft(files, runs, name):
    content, run = case(files, name), runs[name]
    assert run.error is None, run.error

    def adapted(**options):
        return peft.PeftModel.from_pretrained(load(content["model"]["hf"]), run.folder / "final", **options)

    model = adapted(is_trainable=True)
    initial = split_models.initial_weights(content)
    for key, parameter in model.get_base_model().named_parameters():
        parameter.data = initial(key)
    expected = plain_loop(files, content, model)
    assert largest_gap(weights_of(adapted()), expected.weights) < 1e-5
    assert largest_gap(expected.initial, expected.weights) > 1e-2
    torch.testing.assert_close(run.column("grad_norm"), expected.grad_norms, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "shampoo"])
def test_a_checkpoint_goes_from_each_layout_to_the_next(files, tmp_path, optimizer):
    legs = {
        f"leg{step}": recipe(
            case(files, f"moe-{optimizer}-{layout}"),
            output_dir=str(tmp_path / "run"),
            data={"eval": None},
            train={"steps": len(RELAY)},
            options={"stop_after": step},
        )
        for step, layout in enumerate(RELAY, 1)
    }
    *_, last = (runs := train_all(tmp_path, 4, legs)).values()
    assert [run.error for run in runs.values()] == [None] * len(RELAY)
    assert f"Resuming after step {len(RELAY) - 1}" in last.log
    assert_matches(Loaded(last), expected_of(files, legs["leg1"]))


def test_demo_takes_the_same_steps_when_its_replicas_are_split(files, tmp_path):
    names = [f"moe-demo-replicas{split}" for split in ("", "-tp2", "-ep2")]
    whole, *others = train_all(tmp_path, 4, {name: case(files, name) for name in names}).values()
    for run, more_chunks in zip(others, (0, 4), strict=True):  # spread, each of four stacks is two tensors
        assert largest_gap(run.weights, whole.weights) < 1e-5
        assert run.column("sync_bytes")[0] == whole.column("sync_bytes")[0] + more_chunks * FLAG_BYTES


def test_format_1_checkpoints_resume_on_split_tensors(tmp_path):
    names, recipes = ("adamw", "muon", "shampoo"), {}
    for name in names:
        shutil.copytree(FIXTURES / name, tmp_path / name)
        backend = {"name": "fsdp", "tensor_parallel": 2}
        recipes[name] = {"extends": str(FIXTURES / f"{name}.yaml"), "backend": backend}
    for name, run in train_all(tmp_path, 4, recipes).items():
        assert "Resuming after step 3" in run.log, run.error
        (final,) = (run.folder / "final").glob("*.safetensors")
        assert largest_gap(load_file(final), load_file(FIXTURES / f"{name}-final.safetensors")) < 1e-5


def test_format_1_experts_resume_on_every_split_as_they_do_on_ddp(tmp_path):
    recipes = {}
    for layout in ("ddp", "ep2", "cp2", "tp2-ep2"):
        shutil.copytree(FIXTURES / "experts", tmp_path / layout)
        recipes[layout] = {
            "extends": str(FIXTURES / "experts.yaml"),
            "backend": backend_of(layout.split("-")),
        }
    runs = train_all(tmp_path, 4, recipes)
    for layout in ("ep2", "cp2", "tp2-ep2"):
        assert "Resuming after step 3" in runs[layout].log, runs[layout].error
        assert largest_gap(runs[layout].weights, runs["ddp"].weights) < 1e-5
    assert "its optimizer state starts again" in runs["tp2-ep2"].log


def test_a_frozen_model_is_split_beside_the_trained_one(tmp_path):
    bases, backend = frozen.base_recipes(tmp_path), {"name": "fsdp", "tensor_parallel": 2}
    one_head = frozen.save_model(tmp_path / "one-head", 3, num_key_value_heads=1)
    bases["unsplit"] = recipe(bases["distill"], task={"teacher": one_head})
    recipes = {name: recipe(base, backend=backend) for name, base in bases.items()}
    experts = frozen.save_model(tmp_path / "mixture", kind="mixtral", num_local_experts=2)
    recipes["experts"] = recipe(recipes["distill"], model={"hf": experts}, backend={"expert_parallel": 2})
    runs = train_all(tmp_path, 4, recipes)
    for name in ("dpo", "distill", "unsplit"):
        assert_matches(runs[name], frozen.plain_loop(recipes[name])[0])
    assert_matches(Loaded(runs["experts"]), frozen.plain_loop(recipes["experts"])[0])


@pytest.fixture(scope="module")
def users_runs(tmp_path_factory, files):
    remote = {"hf": split_models.with_own_code(files), "trust_remote_code": True}
    forgetful = {key: style for key, style in PLAN.items() if key != "norm"}
    cases = {
        "sound": users(),
        "fixed heads": users(model={"args": {"fixed_heads": True}}),
        "partial": users(forgetful),
        "partial, on a stream": users(forgetful, data={"args": {"stream": True}, "shuffle": None}),
        "unpaired": users({"query": "colwise"}),
        "own code": recipe(case(files, "llama-sgd-tp2"), model=remote),
    }
    return train_all(tmp_path_factory.mktemp("users"), 4, cases)


def test_a_users_model_is_split_by_the_recipes_plan(users_runs, monkeypatch):
    monkeypatch.setattr(oracle, "tasks", split_models)
    assert_matches(users_runs["sound"], oracle.plain_loop(users()))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fixed heads", "computes something else"),
        ("partial", "gradient of norm. Give that the style replicated_with_grad_allreduce"),
        ("partial, on a stream", "different gradients for norm."),
        ("unpaired", "fails when it is split"),
        ("own code", "backend.tensor_parallel: the model computes something else"),
    ],
)
def test_what_would_train_another_model_is_refused(users_runs, fault, message):
    assert message in users_runs[fault].error
    assert not (users_runs[fault].folder / "checkpoints").exists()
