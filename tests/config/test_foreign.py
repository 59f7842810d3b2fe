"""DeepSpeed's and accelerate's configs."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardtrain.config.files.document import leaves
from shardtrain.config.files.formats import read_config
from shardtrain.config.foreign import accelerate, deepspeed, deepspeed_optimizer
from shardtrain.config.foreign.reading import check, import_recipe, translate
from shardtrain.config.plan import plan_recipe
from shardtrain.config.problems import InvalidConfig
from shardtrain.config.ranks import Ranks
from tests.config.support import errors_of, load_recipe

REAL = Path(__file__).parents[3] / "shared" / "cases" / "configs"
MODEL_AND_DATA = "model: {name: gpt}\ndata: {format: text, train: 'builtin:python-stdlib'}\n"
# The line at fault in each real config that its own tool refuses.
BROKEN = {
    "acc_openassistant_deepspeed.yaml": 3,
    "ds_examples_unfilled_template.json": 2,
    "ds_neox_unclosed_brace.json": 43,
}
IMPORT_ONLY = {"ds_deepspeed_trailing_comma.json": 1, "ds_deepspeed_zero2_warmup.json": 28}
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason=f"other projects' configs are not in {REAL}")


def checked(path, ranks=8, *overrides):
    return check(translate(read_config(path), overrides), Ranks(ranks, "a test"))


def imported(path, drop_unsupported=False):
    text, notes = import_recipe(translate(read_config(path)), drop_unsupported)
    return yaml.safe_load(text), {note.key: label for label, note in notes}


@pytest.fixture
def ds(write):
    return lambda **keys: write(json.dumps({"train_batch_size": 8} | keys, indent=1), "ds.json")


@pytest.fixture
def acc(write):
    return lambda kind, **keys: write(
        yaml.safe_dump({"distributed_type": kind, "num_processes": 8} | keys), "acc.yaml"
    )


@needs_real
@pytest.mark.parametrize("path", sorted(REAL.glob("[ad]*_*")), ids=lambda path: path.name)
def test_a_real_config_is_read_or_refused_with_its_line(path, write):
    if line := (BROKEN | IMPORT_ONLY).get(path.name):
        assert next(iter(errors_of(checked, path).values())).origin.line == line
    else:
        assert checked(path).describe()[0].split()[1] == "8"
    if path.name not in BROKEN:
        config = translate(read_config(path))
        text, _ = import_recipe(config, drop_unsupported=True)
        plan = plan_recipe(write(MODEL_AND_DATA + text), [], Ranks(8, "a test"))
        is_zero = ("ds_" in path.name or "zero" in path.name) and plan.dims.tp == 1
        assert (plan.recipe.backend.name == "deepspeed") == is_zero
        assert plan.dims.tp == (2 if path.stem.endswith("tp") else 1)
        assert config.unread() == []


def test_a_deepspeed_config_becomes_the_sections_that_it_means(ds):
    path = ds(
        train_micro_batch_size_per_gpu=2,
        gradient_accumulation_steps=2,
        gradient_clipping=0.5,
        fp16={"enabled": "true", "initial_scale_power": 10, "hysteresis": 2},
        zero_optimization={"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 2e8},
        optimizer={"type": "AdamW", "params": {"lr": 0.1, "betas": [0.8, 0.9], "weight_decay": 0.01}},
        scheduler={"type": "WarmupCosineLR", "params": {"warmup_num_steps": 5, "total_num_steps": 50}},
    )
    sections, notes = imported(path)
    assert dict(leaves(sections)) == {
        "batch.train_batch_size": 8,
        "batch.micro_batch_size": 2,
        "backend.name": "deepspeed",
        "backend.stage": 3,
        "backend.offload": "optimizer",
        "backend.precision": "fp16",
        "backend.loss_scale": 1024,
        "backend.deepspeed.zero_optimization.reduce_bucket_size": 200_000_000,
        "optimizer.name": "adamw",
        "optimizer.lr": 0.1,
        "optimizer.betas": [0.8, 0.9],
        "optimizer.weight_decay": 0.01,
        "optimizer.decay_norm_and_bias": True,
        "optimizer.decay_embeddings": True,
        "schedule.name": "cosine",
        "schedule.warmup_steps": 5,
        "schedule.min_lr_ratio": 1e-4,
        "train.steps": 50,
        "train.max_grad_norm": 0.5,
    }
    assert notes == {
        "gradient_accumulation_steps": "left out",
        "fp16.hysteresis": "left out",
        "scheduler.params.warmup_type": "CHANGES THE RESULT",
    }


@pytest.mark.parametrize(
    ("keys", "limit"), [({}, 1.0), ({"gradient_clipping": 0}, None), ({"gradient_clipping": 2}, 2)]
)
def test_clipping_is_what_deepspeed_would_do(ds, keys, limit):
    assert imported(ds(**keys))[0]["train"].get("max_grad_norm") == limit


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({"type": "Adam", "params": {"weight_decay": 0.1}}, "adamw"),
        ({"type": "Adam", "params": {"weight_decay": 0.1, "adam_w_mode": False}}, "torch.optim:Adam"),
        ({"type": "SGD", "params": {"momentum": 0.9}}, "sgd"),
        ({"type": "RMSprop", "params": {"alpha": 0.9}}, "torch.optim:RMSprop"),
    ],
)
def test_the_optimizer_is_the_one_that_deepspeed_would_build(ds, optimizer, expected):
    section = imported(ds(optimizer=optimizer))[0]["optimizer"]
    assert section.get("name", section.get("factory")) == expected


def test_a_scheduler_that_overwrites_the_rate_is_followed_and_reported(ds):
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": 5000}}
    path = ds(optimizer={"type": "AdamW", "params": {"lr": 3e-5}}, scheduler=scheduler)
    assert imported(path)[0]["optimizer"]["lr"] == 1e-3
    assert "optimizer.params.lr" in [warning.key for warning in checked(path).warnings]


def test_what_deepspeed_ignores_in_silence_is_a_warning(ds):
    zero = {"stage": 2, "offload_param": {"device": "cpu"}, "stage3_max_live_parameters": 1}
    path = ds(_comment="hello", gradient_cliping=0.5, overlap_comm=True, zero_optimization=zero)
    warnings = {warning.key: warning for warning in checked(path).warnings}
    assert "Did you mean gradient_clipping?" in warnings["gradient_cliping"].message
    assert warnings["gradient_cliping"].origin.line == 4
    assert "zero_optimization.overlap_comm" in warnings["overlap_comm"].message
    assert "zero_optimization.offload_param.device" in warnings
    assert "zero_optimization.stage3_max_live_parameters" in warnings
    assert "_comment" not in warnings


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "bf16.enabled"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "zero_optimization.overlap_com"),
        ({"amp": {"enabled": False}}, "amp"),
        ({"train_batch_size": 12}, "train_batch_size"),
        ({"optimizer": {"type": "OneBitAdam"}}, "optimizer.type"),
        ({"optimizer": {"type": "ZeroOneAdam"}}, "optimizer.type"),
        ({"optimizer": {"type": "rmsprop"}}, "optimizer.type"),
        ({"scheduler": {"type": "WarmupCosine"}}, "scheduler.type"),
    ],
)
def test_what_deepspeed_refuses_is_an_error(ds, keys, key):
    assert key in errors_of(checked, ds(**keys))


def test_an_optimizer_that_only_shardtrain_lacks_is_valid_and_stops_the_import(ds):
    path = ds(optimizer={"type": "Lamb"})
    assert "optimizer" in [warning.key for warning in checked(path).warnings]
    assert "--drop-unsupported" in errors_of(imported, path)["optimizer"].message


def placeholders(path):
    lines = import_recipe(translate(read_config(path)))[0].splitlines()
    marks = (line.removeprefix("# Placeholder, ") for line in lines if line.startswith("# Placeholder, "))
    return dict(mark.split(": ", 1) for mark in marks)


def test_the_yaml_marks_each_value_that_was_left_to_a_script(ds, acc):
    warmup = {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}
    marks = placeholders(
        ds(
            bf16={"enabled": "auto"},
            gradient_clipping="auto",
            optimizer={"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "eps": 1e-6}},
            scheduler={"type": "WarmupLR", "params": warmup},
        )
    )
    assert marks.keys() == {
        *("optimizer.lr", "optimizer.weight_decay", "schedule.warmup_steps"),
        *("backend.precision", "train.max_grad_norm", "train.steps"),
    }
    assert marks["optimizer.lr"].endswith("it is 0.001.")
    assert "optimizer.lr" in placeholders(acc("MULTI_GPU"))


def test_an_auto_rate_that_the_scheduler_states_is_no_placeholder(ds):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}}
    path = ds(optimizer={"type": "AdamW", "params": {"lr": "auto"}}, scheduler=scheduler)
    assert placeholders(path).keys() == {"train.steps"}


@pytest.mark.parametrize(("dtype", "label"), [("fp32", "left out"), ("bf16", "CHANGES THE RESULT")])
def test_summing_gradients_in_fp32_is_what_shardtrain_does(ds, dtype, label):
    notes = imported(ds(communication_data_type=dtype, data_types={"grad_accum_dtype": dtype}))[1]
    assert notes["communication_data_type"] == notes["data_types"] == label


def test_auto_is_derived_where_it_can_be(ds):
    path = ds(train_batch_size="auto", train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="4")
    assert checked(path).batch is None
    assert checked(path, 8, "train_micro_batch_size_per_gpu=2").batch.train == 64


def test_tensor_parallelism_counts_in_the_batch_and_is_never_dropped_quietly(ds):
    path = ds(tensor_parallel={"autotp_size": 2})
    assert checked(path).batch.micro == 2
    assert imported(path)[0]["backend"].items() >= {"name": "fsdp", "tensor_parallel": 2}.items()
    assert imported(ds(tensor_parallel={"autotp_size": 1}))[1]["tensor_parallel"] == "left out"


def test_sequences_and_experts_are_carried_over(ds, write):
    experts = {"enabled": True, "autoep_size": 4, "top_k": 3, "use_grouped_mm": True}
    sections, notes = imported(ds(sequence_parallel_size=2, expert_parallel=experts))
    assert (
        sections["backend"].items() >= {"name": "fsdp", "context_parallel": 2, "expert_parallel": 4}.items()
    )
    assert notes["expert_parallel.top_k"] == "CHANGES THE RESULT"
    assert imported(ds(expert_parallel=experts | {"enabled": False}))[0]["backend"]["name"] == "deepspeed"
    sizes = {f"parallelism_config_{name}_size": 2 for name in ("dp_replicate", "cp", "tp")}
    launch = {"distributed_type": "MULTI_GPU", "num_processes": 8, "parallelism_config": sizes}
    backend = imported(write(yaml.safe_dump(launch), "accelerate.yaml"))[0]["backend"]
    assert (
        backend.items()
        >= {"name": "fsdp", "replicas": 2, "context_parallel": 2, "tensor_parallel": 2}.items()
    )


def test_hjson_is_read_under_any_name(write):
    path = write(
        '\ufeff{\r\n  // eight\r\n  train_batch_size: 8\r\n  "steps_per_print": 1e2,\r\n}', "zero.conf"
    )
    assert checked(path, 4).batch.micro == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"fp16": {},\n"fp16": {}}', "also given on line 1"),
        ('{"fp16": ' + "[" * 5000, "32 levels"),
        ('{"fp16": {} /* cut', "Not valid JSON"),
        ("{\"fp16\": '''cut", "Not valid JSON"),
        ("[]", "pairs"),
    ],
    ids=["duplicate", "deep", "open comment", "open text", "list"],
)
def test_broken_json_is_refused(write, content, words):
    (problem,) = errors_of(read_config, write(content, "ds.json")).values()
    assert words in problem.message


@pytest.mark.parametrize(
    ("kind", "keys", "backend"),
    [
        ("MULTI_GPU", {"mixed_precision": "bf16"}, {"name": "ddp", "precision": "bf16"}),
        (False, {"mixed_precision": False}, {"name": "ddp"}),
        ("MULTI_GPU", {"dynamo_config": {"dynamo_backend": "INDUCTOR"}}, {"name": "ddp", "compile": True}),
        ("FSDP", {"fsdp_config": {"fsdp_offload_params": True}}, {"name": "fsdp", "offload": "all"}),
        ("FSDP", {"fsdp_config": {"fsdp_sharding_strategy": 3}}, {"name": "ddp"}),
        (
            "FSDP",
            {"num_machines": 2, "fsdp_config": {"sharding_strategy": "HYBRID_SHARD"}},
            {"name": "fsdp", "replicas": 2},
        ),
        (
            "DEEPSPEED",
            {"deepspeed_config": {"offload_optimizer_device": "cpu"}},
            {"name": "deepspeed", "stage": 2, "offload": "optimizer"},
        ),
    ],
)
def test_an_accelerate_config_becomes_the_backend_that_it_means(acc, kind, keys, backend):
    assert imported(acc(kind, **keys))[0]["backend"] == {"precision": "fp32"} | backend


@pytest.mark.parametrize(
    ("keys", "name", "reshards"),
    [
        ({"fsdp_version": 2}, "fsdp", True),
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": True}, "fsdp", True),
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": False}, "fsdp", False),
        ({"fsdp_sharding_strategy": "FULL_SHARD"}, "fsdp", True),
        ({"fsdp_sharding_strategy": "SHARD_GRAD_OP"}, "fsdp", False),
        ({"fsdp_sharding_strategy": 2}, "fsdp", False),
        ({"fsdp_sharding_strategy": "HYBRID_SHARD"}, "fsdp", True),
        ({"fsdp_reshard_after_forward": "HYBRID_SHARD_ZERO2"}, "fsdp", False),
        ({"fsdp_reshard_after_forward": False}, "fsdp", False),
        ({"fsdp_reshard_after_forward": "NO_SHARD", "fsdp_offload_params": True}, "ddp", True),
        ({"fsdp_sharding_strategy": "NO_SHARD", "fsdp_reshard_after_forward": False}, "ddp", True),
    ],
)
def test_fsdps_resharding_carries_over_to_a_valid_recipe(acc, write, keys, name, reshards):
    text, _ = import_recipe(translate(read_config(acc("FSDP", fsdp_config=keys))))
    backend = load_recipe(write(MODEL_AND_DATA + text)).backend
    assert (backend.name, backend.reshard_after_forward) == (name, reshards)


def test_accelerates_deepspeed_file_is_followed(acc, ds):
    inner = ds(zero_optimization={"stage": 3}, gradient_cliping=1)
    result = checked(acc("DEEPSPEED", deepspeed_config={"deepspeed_config_file": str(inner)}), 4)
    assert (result.batch.micro, result.config.recipe.get("backend.stage")) == (2, 3)
    assert {warning.origin.file for warning in result.warnings} == {inner}


def test_accelerates_surprises_are_reported(acc):
    single = checked(acc("NO", fsdp_config={"fsdp_version": 2}))
    assert single.config.processes == 1
    assert {warning.key for warning in single.warnings} == {"num_processes", "fsdp_config"}
    assert (
        "mixed_precision?" in errors_of(checked, acc("FSDP", mixed_precison="bf16"))["mixed_precison"].message
    )
    assert "total" in errors_of(checked, acc("FSDP", num_machines=3))["num_processes"].message


NESTED = [
    "optimizer.type",
    "optimizer.params.lr",
    "optimizer.params.betas",
    "scheduler.type",
    "scheduler.params",
]
NESTED += [
    "fsdp_config.fsdp_sharding_strategy",
    "deepspeed_config.zero_stage",
    "zero_optimization.offload_param",
]
VALUES = [
    "null",
    "auto",
    "-1",
    "0",
    "3",
    "1e30",
    ".nan",
    "true",
    "x",
    "[]",
    "[1]",
    "{}",
    "{a: 1}",
    "cpu",
    "Adam",
]
VALUES += ["WarmupLR", "RMSprop", "FSDP", "DEEPSPEED"]


@settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.data())
def test_any_config_is_refused_or_imports_to_a_valid_recipe(ds, acc, write, data):
    path, known = data.draw(
        st.sampled_from([(ds(), deepspeed.KNOWN_KEYS), (acc("FSDP"), accelerate.KNOWN_KEYS)])
    )
    keys = st.sampled_from(sorted(known)) | st.sampled_from(NESTED)
    overrides = data.draw(st.lists(st.builds("{}={}".format, keys, st.sampled_from(VALUES)), max_size=4))
    text = None
    with contextlib.suppress(InvalidConfig):
        checked(path, 8, *overrides).describe()
    with contextlib.suppress(InvalidConfig):
        text, _ = import_recipe(translate(read_config(path), overrides), drop_unsupported=True)
    assert text is None or load_recipe(write(MODEL_AND_DATA + text)).train.steps


@pytest.mark.slow
def test_the_key_tables_cover_the_installed_tools():
    script = """
import dataclasses, json, torch
from accelerate.commands.config.config_args import ClusterConfig
from deepspeed.runtime import config, lr_schedules, precision_config as precision
from deepspeed.runtime.zero import config as zero

sections = {
    "fp16": precision.DeepSpeedFP16Config,
    "bf16": precision.DeepSpeedBF16Config,
    "zero_optimization": zero.DeepSpeedZeroConfig,
    "zero_optimization.offload_param": zero.DeepSpeedZeroOffloadParamConfig,
    "zero_optimization.offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
}
print(json.dumps({
    "deepspeed": [
        f"{section}.{spelling}"
        for section, model in sections.items()
        for name, field in model.model_fields.items()
        for spelling in (name, field.alias or name)
    ] + list(config._REMOVED_TOP_LEVEL_CONFIG_KEYS),
    "own optimizers": config.DEEPSPEED_OPTIMIZERS,
    "torch optimizers": [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"],
    "schedulers": lr_schedules.VALID_LR_SCHEDULES + torch.optim.lr_scheduler.__all__,
    "clipping": config.get_gradient_clipping({}),
    "accelerate": [field.name for field in dataclasses.fields(ClusterConfig)],
}))
"""
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=180, check=True
    )
    installed = json.loads(output.stdout.splitlines()[-1])
    sections = {key.rpartition(".")[0] for key in deepspeed.KNOWN_KEYS}
    assert set(installed["deepspeed"]) - sections <= deepspeed.KNOWN_KEYS
    assert set(installed["accelerate"]) <= accelerate.KNOWN_KEYS
    assert set(installed["own optimizers"]) == deepspeed_optimizer.OWN_OPTIMIZERS
    assert set(installed["torch optimizers"]) == deepspeed_optimizer.TORCH_OPTIMIZERS
    assert set(installed["schedulers"]) - {"LRScheduler"} == set(deepspeed_optimizer.SCHEDULERS.split())
    assert installed["clipping"] == 1.0
