"""A config for `accelerate launch`, as accelerate 1.x reads it."""

from pathlib import Path

from shardtrain.config.files.formats import read_hjson
from shardtrain.config.foreign.deepspeed import (
    translate_clipping,
    translate_deepspeed,
    translate_offload,
    translate_stage,
)
from shardtrain.config.foreign.translation import Translation
from shardtrain.config.loading.paths import is_file
from shardtrain.config.problems import counted, did_you_mean, listed, shown
from shardtrain.config.splits import SEQUENCES, TENSORS

_LAUNCHER_KEYS = """command_file commands compute_environment debug downcast_bf16 enable_cpu_affinity gpu_ids
    machine_rank main_process_ip main_process_port main_training_function mpirun_config rdzv_backend
    same_network tpu_env tpu_name tpu_use_cluster tpu_use_sudo tpu_vm tpu_zone use_cpu"""
_BLOCKS = {"deepspeed_config": "DEEPSPEED", "fsdp_config": "FSDP", "megatron_lm_config": "MEGATRON_LM"}
KNOWN_KEYS = {
    *_LAUNCHER_KEYS.split(),
    *_BLOCKS,
    *("distributed_type", "num_machines", "num_processes", "parallelism_config"),
    *("dynamo_backend", "dynamo_config", "fp16", "fp8_config", "mixed_precision"),
}
_DEEPSPEED_SETTINGS = """gradient_accumulation_steps gradient_clipping offload_optimizer_device zero_stage
    offload_optimizer_nvme_path offload_param_device offload_param_nvme_path zero3_save_16bit_model"""
_DEEPSPEED_OTHERS = """deepspeed_config_file deepspeed_exclusion_filter deepspeed_hostfile
    deepspeed_inclusion_filter deepspeed_moe_layer_cls_names deepspeed_multinode_launcher zero3_init_flag"""
_FSDP_KEYS = """activation_checkpointing activation_checkpointing_offload auto_wrap_policy backward_prefetch
    backward_prefetch_policy cpu_ram_efficient_loading forward_prefetch min_num_params offload_params
    reshard_after_forward sharding_strategy state_dict_type sync_module_states transformer_layer_cls_to_wrap
    use_orig_params version"""
_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
_OTHER_HARDWARE = (
    "XLA",
    "MULTI_HPU",
    "MULTI_MLU",
    "MULTI_MUSA",
    "MULTI_NEURON",
    "MULTI_NPU",
    "MULTI_SDAA",
    "MULTI_XPU",
)
KINDS = ("NO", "MULTI_CPU", "MULTI_GPU", "DEEPSPEED", "FSDP", "MEGATRON_LM", *_OTHER_HARDWARE)


def translate_accelerate(config: Translation) -> None:
    kind = _word(config, "distributed_type", KINDS)
    if config.source.get("distributed_type") is None:
        config.refuse("distributed_type", "is missing. Use NO, MULTI_GPU, FSDP or DEEPSPEED.")
    config.put("backend.name", "ddp")
    _processes(config, kind)
    _precision(config)
    for block, needed in _BLOCKS.items():
        if kind != needed and config.source.get(block):
            config.ignored(block, f"accelerate ignores it unless distributed_type is {needed}")
    if kind == "DEEPSPEED":
        _deepspeed(config)
    elif kind == "FSDP":
        _fsdp(config)
    elif kind == "MEGATRON_LM":
        _megatron(config)
    elif kind in _OTHER_HARDWARE:
        config.lacks("distributed_type", f"{kind}: it runs on CPUs and CUDA GPUs")
    _parallelism(config)
    for key in ("dynamo_backend", "dynamo_config.dynamo_backend"):
        if config.source.get(key) is not False and (config.take(key, str) or "no").lower() != "no":
            config.put("backend.compile", True, key)
    for name in dict.fromkeys(key.partition(".")[0] for key in config.unread()):
        if name not in KNOWN_KEYS:
            config.refuse(name, "accelerate refuses this unknown key." + did_you_mean(name, KNOWN_KEYS))
        elif name in _LAUNCHER_KEYS.split():
            config.leave_out(name, "it is for the launcher")
    for key in config.unread():
        config.leave_out(key, "shardtrain has no such setting, and the result does not depend on it")


def _word(config: Translation, key: str, choices: tuple[str, ...]) -> str | None:
    """One of `choices`, in any case. YAML reads a bare `no` as false."""
    if isinstance(value := config.source.get(key), int):
        config.source.set(key, "no" if value is False else str(value))
    word = config.take(key, str)
    if word is not None and word.upper() not in map(str.upper, choices):
        config.refuse(key, f"expected {listed(choices)}, not {shown(word)}.")
        return None
    return word and word.upper()


def _processes(config: Translation, kind: str | None) -> None:
    takes_all = config.source.get("num_processes") == -1
    processes = None if takes_all else config.take("num_processes", int, least=1)
    machines = config.take("num_machines", int, least=1) or 1
    if kind == "NO":
        if processes and processes > 1:
            config.warn(
                "num_processes", f"with distributed_type NO, accelerate starts 1 process, not {processes}."
            )
        processes = machines = 1
    elif processes and processes % machines:
        message = f"is the total over all machines, and {processes} cannot be split over {machines}."
        config.refuse("num_processes", message)
    if (config.take("machine_rank", int, least=0) or 0) >= machines and kind != "NO":
        config.refuse("machine_rank", f"counts from 0, so it must be below num_machines, {machines}.")
    config.processes, config.machines = processes, machines
    nodes = f" --nnodes {machines}" if machines > 1 else ""
    flags = f"--nproc {(processes or machines) // machines}{nodes}"
    for key in ("num_processes", "num_machines", "machine_rank"):
        if config.source.get(key) is not None:
            advice = f": pass {flags} to `shardtrain run`" if key == "num_processes" and processes else ""
            config.leave_out(key, f"it is for the launcher{advice}")


def _precision(config: Translation) -> None:
    precision = _word(config, "mixed_precision", ("no", "fp16", "bf16", "fp8"))
    if config.take("fp16", bool) and precision is None:
        precision = "FP16"
    if precision == "FP8":
        config.lacks("mixed_precision", "fp8; bf16 is the nearest")
    config.put(
        "backend.precision", {"FP16": "fp16", "BF16": "bf16", "FP8": "bf16"}.get(precision or "", "fp32")
    )


def _deepspeed(config: Translation) -> None:
    block, settings = "deepspeed_config", _DEEPSPEED_SETTINGS.split()
    _warn_of_unknown(config, block, [*settings, *_DEEPSPEED_OTHERS.split()])
    if file := config.take(f"{block}.deepspeed_config_file", str):
        for key in ["mixed_precision", *(f"{block}.{name}" for name in settings)]:
            if config.source.get(key) is not None:
                config.ignored(
                    key, "it contradicts deepspeed_config_file, and accelerate may refuse the pair"
                )
        _deepspeed_file(config, file)
        return
    translate_stage(config, f"{block}.zero_stage", default=2)
    translate_offload(config, f"{block}.offload_optimizer_device", f"{block}.offload_param_device")
    config.carry(f"{block}.gradient_accumulation_steps", int, "batch.grad_accum_steps", least=1)
    translate_clipping(config, f"{block}.gradient_clipping", "accelerate")


def _deepspeed_file(config: Translation, file: str) -> None:
    key = "deepspeed_config.deepspeed_config_file"
    # accelerate looks in the working folder; beside the config is where the file is after a copy.
    places = [Path(file), config.source.origins[""].folder / file]
    if (path := next(filter(is_file, places), None)) is None:
        config.refuse(key, f"there is no file {file}. Fix the path, or give {key}=PATH on the command line.")
        return
    precision = config.recipe.get("backend.precision")
    inner = Translation(read_hjson(path), config.recipe)
    translate_deepspeed(inner)
    config.absorb(inner)
    if config.recipe.get("backend.precision") == "auto" and precision != "fp32":
        config.put("backend.precision", precision)


def _fsdp(config: Translation) -> None:
    def key(name: str) -> str:  # accelerate adds a missing prefix
        bare = f"fsdp_config.{name}"
        return bare if config.source.get(bare) is not None else f"fsdp_config.fsdp_{name}"

    config.put("backend.name", "fsdp")
    _warn_of_unknown(config, "fsdp_config", [key(name).partition(".")[2] for name in _FSDP_KEYS.split()])
    if config.take(key("offload_params"), bool):
        config.put("backend.offload", "all")
    if config.take(key("activation_checkpointing"), bool):
        config.put("backend.activation_checkpointing", True)
    if config.take(key("version"), int) == 2:
        if config.take(key("reshard_after_forward"), bool) is False:
            config.put("backend.reshard_after_forward", False)
        return
    for chooser in (key("sharding_strategy"), key("reshard_after_forward")):
        strategy = _word(config, chooser, (*_STRATEGIES, *"12345", "true", "no"))
        strategy = _STRATEGIES[int(strategy) - 1] if strategy and strategy.isdecimal() else strategy
        if strategy == "NO_SHARD":
            config.recipe.remove("backend.offload")
            config.put("backend.name", "ddp")
        if strategy in ("HYBRID_SHARD", "HYBRID_SHARD_ZERO2"):
            config.put("backend.replicas", config.machines, chooser)
        if strategy in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2", "NO"):
            config.put("backend.reshard_after_forward", False)
        if strategy:
            break


def _megatron(config: Translation) -> None:
    for degree in ("tp", "pp"):
        config.model_parallel *= (
            config.take(f"megatron_lm_config.megatron_lm_{degree}_degree", int, least=1) or 1
        )
    config.lacks("megatron_lm_config", "Megatron-LM")


def _parallelism(config: Translation) -> None:
    prefix = "parallelism_config.parallelism_config_"
    names = ("dp_replicate", "dp_shard", "tp", "cp", "sp")
    sizes = {name: config.take(f"{prefix}{name}_size", int, least=1) or 1 for name in names}
    in_deepspeed_file = set(filter(config.recipe.get, (TENSORS, SEQUENCES)))
    for name, target in (("tp", TENSORS), ("cp", SEQUENCES), ("sp", SEQUENCES)):
        if target not in in_deepspeed_file:
            config.carry_split(f"{prefix}{name}_size", target, sizes[name])
    if sizes["dp_replicate"] > 1 and (config.recipe.get("backend.name") != "ddp" or sizes["tp"] > 1):
        config.put("backend.replicas", sizes["dp_replicate"], f"{prefix}dp_replicate_size")
    needed = sizes["dp_replicate"] * sizes["dp_shard"] * config.model_parallel
    if config.source.get("parallelism_config") and needed > 1 and config.processes not in (None, needed):
        message = (
            f"its sizes multiply to {counted(needed, 'process')}, but num_processes is {config.processes}."
        )
        config.refuse("parallelism_config", message)


def _warn_of_unknown(config: Translation, block: str, known: list[str]) -> None:
    if not isinstance(config.source.get(block, {}), dict):
        config.refuse(block, f"expected a mapping, not {shown(config.source.get(block))}.")
    for name in config.source.section(block):
        if name not in known:
            config.warn(
                f"{block}.{name}",
                "accelerate ignores this unknown key in silence." + did_you_mean(name, known),
            )
            config.leave_out(f"{block}.{name}", "accelerate does not know it")
