"""A DeepSpeed config, as DeepSpeed 0.20 reads it."""

from typing import Any

from shardtrain.config.checks.deepspeed_keys import (
    ALIASES,
    ALREADY_SO,
    NOT_NEEDED,
    OWNED,
    TUNING,
    UNSUPPORTED,
    ZERO,
    covering,
    tuning_mismatch,
)
from shardtrain.config.files.document import dotted, refusal
from shardtrain.config.files.formats import ONLY_THESE
from shardtrain.config.foreign.deepspeed_optimizer import translate_optimizer, translate_scheduler
from shardtrain.config.foreign.translation import Translation
from shardtrain.config.problems import did_you_mean, listed, shown
from shardtrain.config.splits import EXPERTS, SEQUENCES, TENSORS

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
REMOVED = {
    "amp": "Apex AMP",
    "compression_training": "compression during training",
    "curriculum_learning": "curriculum learning",
    "eigenvalue": "quantization during training",
    "elasticity": "a batch size that follows the number of ranks",
    "graph_harvesting": "CUDA graphs",
    "nebula": "Nebula checkpoints",
    "progressive_layer_drop": "progressive layer dropping",
    "quantize_training": "quantization during training",
    "sparse_attention": "sparse attention",
    "sparse_gradients": "sparse gradients",
    f"{ZERO}.mics_hierarchical_params_gather": "MiCS, though backend.replicas does the same",
    f"{ZERO}.mics_shard_size": "MiCS, though backend.replicas does the same",
    f"{ZERO}.zeropp_loco_param": "quantized gradients",
}
# DeepSpeed's other keys, by section. They concern its logs, storage and own optimizer step.
ENGINE_ONLY = {
    "": """aio autotuning comet comms_logger compile csv_monitor data_parallel_size datastates_ckpt
        deterministic_mode disable_allgather disable_python_gc flops_profiler log_level
        managed_gradient_accumulation seq_parallel_communication_data_type tensorboard timers torch_autocast
        use_data_before_expert_parallelism vocabulary_size wandb""",
    "bf16": "bf16_master_weights_and_grads bf16_optimizer_states check_grad_overflow immediate_grad_update",
    "fp16": """auto_cast consecutive_hysteresis fp16_master_weights_and_grads hysteresis initial_scale_power
        loss_scale loss_scale_window min_loss_scale""",
    ZERO: """allgather_sequential compute_grad_norm cpu_offload_use_pin_memory enable_sanity_checks
        ignore_unused_parameters leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings
        override_module_apply parameter_alignment pipeline_loading_checkpoint reflow
        retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory stage3_allgather_sequential
        stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params zero_hpz_partition_size""",
    f"{ZERO}.offload_optimizer": """buffer_count cpuadam_cores_perc fast_init nvme_path pipeline_read
        pipeline_write ratio super_offload""",
    f"{ZERO}.offload_param": "buffer_count buffer_size max_in_cpu nvme_path",
}
# Of DeepSpeed's `expert_parallel`. With these set, the model is not the one that transformers computes.
_ROUTING = """expert_activation load_balance_coeff num_expert_groups num_limited_groups route_norm route_scale
    routed_scaling_factor score_apply score_func top_k"""
_ENGINE_ONLY = {dotted(section, name) for section, names in ENGINE_ONLY.items() for name in names.split()}
KNOWN_KEYS = {
    *TUNING,
    *ALIASES,
    *OWNED,
    *UNSUPPORTED,
    *NOT_NEEDED,
    *REMOVED,
    *_ENGINE_ONLY,
    "bf16.enabled",
    "fp16.enabled",
}
_SECTIONS = (
    "bf16",
    "bfloat16",
    "fp16",
    "optimizer",
    "optimizer.params",
    "scheduler",
    "scheduler.params",
    "tensor_parallel",
    "expert_parallel",
    ZERO,
)


def translate_deepspeed(config: Translation) -> None:
    known = {key.partition(".")[0] for key in (*KNOWN_KEYS, *_SECTIONS, *BATCH_KEYS)}
    names = [name for name in config.source.values if not name.startswith(("_", "comment"))]
    if ZERO not in names and (strange := len(set(names) - known)) > max(5, len(names) / 2):
        message = f"DeepSpeed does not know {strange} of these {len(names)} keys. Is it for another tool?"
        raise refusal(config.source.origin(""), f"{message} {ONLY_THESE}")
    if isinstance(config.source.get(ZERO), bool):  # the oldest spelling of stages 0 and 1
        config.source.set(ZERO, {"stage": int(config.source.get(ZERO))})
    for key in (*_SECTIONS, f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"):
        if not isinstance(value := config.source.get(key, {}), dict):
            config.refuse(key, f"expected a mapping, not {shown(value)}.")
    for key in config.unread():
        if key.rpartition(".")[2].startswith(("_", "comment")):
            config.leave_out(key, "it is a comment")
    _batch(config)
    _zero(config)
    _precision(config)
    translate_optimizer(config)
    translate_scheduler(config)
    translate_clipping(config, "gradient_clipping", "DeepSpeed")
    _splits(config)
    _features(config)
    for key in config.unread():
        if not config.is_read(key):  # an earlier key may have accounted for its whole section
            _account_for(config, key)


def translate_offload(config: Translation, optimizer_key: str, weights_key: str) -> None:
    """The keys name the devices of the optimizer and of the weights."""
    stage = config.recipe.get("backend.stage")
    for key, offload, least_stage in ((optimizer_key, "optimizer", 1), (weights_key, "all", 3)):
        device = config.take(key, str)
        if device not in (None, "none", "cpu", "nvme"):
            config.refuse(key, f"expected none, cpu or nvme, not {shown(device)}.")
        elif device in ("cpu", "nvme") and stage < least_stage:
            config.ignored(key, f"DeepSpeed ignores it at stage {stage}: it needs stage {least_stage}")
        elif device in ("cpu", "nvme"):
            config.put("backend.offload", offload, key)
            if device == "nvme":
                config.leave_out(key, "shardtrain offloads to host memory, not to NVMe")


def translate_stage(config: Translation, key: str, default: int) -> None:
    stage = config.take(key, int, least=0)
    if stage is not None and stage > 3:
        config.refuse(key, f"expected 0, 1, 2 or 3, not {stage}.")
    config.put("backend.name", "deepspeed")
    config.put("backend.stage", default if stage is None else stage, key)


def translate_clipping(config: Translation, key: str, tool: str) -> None:
    limit = config.take(key, float, least=0)
    if config.source.get(key) is None:
        config.warn(key, f"is not given, and {tool} then clips at 1.0. Write 0 for no clipping.")
    if limit != 0:  # the Trainer and accelerate also fill "auto" with 1.0
        config.put("train.max_grad_norm", limit or 1.0, key)
    config.mark_if_auto(key, "train.max_grad_norm")


def _batch(config: Translation) -> None:
    for key in BATCH_KEYS:
        size = config.carry(key, int, OWNED[key], least=1)
        if size and isinstance(config.source.get(key), str):
            config.warn(
                key, f'is the text "{size}", which DeepSpeed does not turn into a number. Write {size}.'
            )
    config.carry("dataloader_drop_last", bool, "data.drop_last")


def _zero(config: Translation) -> None:
    translate_stage(config, f"{ZERO}.stage", default=0)
    if config.source.section(ZERO) and config.source.get(f"{ZERO}.stage") is None:
        config.warn(ZERO, "has no stage, which means 0: ZeRO is off.")
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if config.take(f"{ZERO}.{old}", bool) and config.source.get(f"{ZERO}.{new}") is None:
            config.source.set(f"{ZERO}.{new}.device", "cpu")
    translate_offload(config, f"{ZERO}.offload_optimizer.device", f"{ZERO}.offload_param.device")


def _precision(config: Translation) -> None:
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    enabled = {precision: key for key, precision in switches.items() if config.take(key, bool)}
    if len(enabled) > 1:
        config.refuse(enabled["bf16"], "fp16 is enabled too. Enable one of the two.")
    if config.take("torch_autocast.enabled", bool) and not enabled:
        brain_float = "bf" in (config.take("torch_autocast.dtype", str) or "")
        enabled = {"bf16" if brain_float else "fp16": "torch_autocast"}
    undecided = any(config.source.get(key) == "auto" for key in switches)
    precision = next(iter(enabled), "auto" if undecided else "fp32")
    config.put("backend.precision", precision)
    if precision == "auto":
        config.auto.append("backend.precision")
    if precision != "fp16":
        for key in config.unread("fp16"):
            if key in _ENGINE_ONLY:
                config.leave_out(key, "fp16 is not switched on")
    elif fixed := config.take("fp16.loss_scale", float, least=0):
        config.put("backend.loss_scale", fixed, "fp16.loss_scale")
        config.differs("fp16.loss_scale", "shardtrain starts from this scale, but halves it at an overflow.")
    else:
        power = config.take("fp16.initial_scale_power", int, least=0)
        config.put("backend.loss_scale", 2 ** min(16 if power is None else power, 62))


def _splits(config: Translation) -> None:
    has_experts = config.take("expert_parallel.enabled", bool)
    for key, target in (
        ("tensor_parallel.autotp_size", TENSORS),
        ("sequence_parallel_size", SEQUENCES),
        ("expert_parallel.autoep_size", EXPERTS),
    ):
        size = config.take(key, int, least=0) or 1
        section = key.partition(".")[0]
        if size > 1 and (has_experts or target != EXPERTS):
            config.carry_split(key, target, size)
        elif config.source.get(section) is not None and not (has_experts and target == EXPERTS):
            config.leave_out(section, "it is switched off")
    for key in config.unread("expert_parallel"):
        if key.partition(".")[2] in _ROUTING.split() and config.source.get(key) not in (None, "auto"):
            config.differs(key, "the model routes as its own config says, which model.args can change.")
    for key in (*config.unread("tensor_parallel"), *config.unread("expert_parallel")):
        config.leave_out(key, "shardtrain splits a model by the model's own plan")


def _features(config: Translation) -> None:
    if trackers := [name for name in ("tensorboard", "wandb") if config.take(f"{name}.enabled", bool)]:
        config.put("logging.trackers", trackers)
    if config.source.get("activation_checkpointing") is not None:
        reason = (
            "it does not switch checkpointing on, only the model can. See backend.activation_checkpointing"
        )
        config.ignored("activation_checkpointing", reason)
    for key, feature in (UNSUPPORTED | REMOVED).items():
        if (value := config.source.get(key)) is None:
            continue
        if key in REMOVED:
            config.no_longer_read(key, "DeepSpeed has removed this feature, and refuses the key. Remove it.")
        if not _switched_on(value):
            config.leave_out(key, "it is switched off")
        elif value == ALREADY_SO.get(key):
            config.leave_out(key, "shardtrain sums gradients in fp32 anyway")
        elif key in ("communication_data_type", "data_types"):
            config.differs(key, f"shardtrain does not have {feature}, so rounding differs.")
        else:
            config.lacks(key, feature)


def _switched_on(value: Any) -> bool:
    if isinstance(value, dict):
        return (
            _switched_on(value["enabled"]) if "enabled" in value else any(map(_switched_on, value.values()))
        )
    return value not in (None, False, -1, "auto", "false", "mean")


def _account_for(config: Translation, key: str) -> None:
    modern = key.replace("bfloat16.", "bf16.", 1)
    top = key.partition(".")[0]
    if key in TUNING or key in ALIASES:
        _pass_through(config, key)
    elif name := covering(key, NOT_NEEDED):
        config.leave_out(name, NOT_NEEDED[name])
    elif name := covering(modern, _ENGINE_ONLY):
        config.leave_out(
            key if "." in name else name, "it tunes a part of DeepSpeed that shardtrain does not use"
        )
    elif config.source.get(key) is None and covering(key, KNOWN_KEYS | set(_SECTIONS)):
        config.leave_out(key, "it is null")
    elif top == ZERO:
        config.refuse(key, "DeepSpeed refuses this unknown key." + _suggestion(key))
    elif top in ("fp16", "bf16", "bfloat16"):
        hint = (
            " It is for fp16 only." if f"fp16.{key.partition('.')[2]}" in KNOWN_KEYS else _suggestion(modern)
        )
        config.no_longer_read(key, f"DeepSpeed 0.20 refuses this unknown key.{hint}")
        config.leave_out(key, "DeepSpeed does not know it")
    else:
        name = key if top in _SECTIONS else top
        config.warn(name, "DeepSpeed ignores this unknown key in silence." + _suggestion(name))
        config.leave_out(name, "DeepSpeed does not know it")


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    siblings = {
        known.removeprefix(f"{section}.").partition(".")[0]
        for known in KNOWN_KEYS
        if known.startswith(section)
    }
    homes = sorted(known for known in KNOWN_KEYS if known.rpartition(".")[2] == name)
    return f" Did you mean {listed(homes)}?" if homes else did_you_mean(name, siblings)


def _pass_through(config: Translation, key: str) -> None:
    name = ALIASES.get(key, key)
    value: Any = config.take(key, TUNING[name])
    if value is None:
        return
    if mismatch := tuning_mismatch(name, value):
        config.refuse(key, mismatch)
    elif ".stage3_" in name and config.recipe.get("backend.stage") != 3:
        config.ignored(key, "DeepSpeed ignores it below stage 3")
    else:
        config.put(f"backend.deepspeed.{name}", value, key)
