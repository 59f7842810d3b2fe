"""DeepSpeed's keys, sorted by what they mean to a recipe. A name covers the keys under it too."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardtrain.config.files.document import leaves
from shardtrain.config.problems import Problem, did_you_mean, shown
from shardtrain.config.schema.backend import BackendConfig

ZERO = "zero_optimization"
_STAGE3_SIZES = (
    "max_live_parameters",
    "max_reuse_distance",
    "model_persistence_threshold",
    "param_persistence_threshold",
    "prefetch_bucket_size",
)

# These change speed, memory or the engine's logs, and never the weights.
TUNING: dict[str, type] = {
    "dump_state": bool,
    "memory_breakdown": bool,
    "steps_per_print": int,
    "wall_clock_breakdown": bool,
    f"{ZERO}.allgather_bucket_size": int,
    f"{ZERO}.allgather_partitions": bool,
    f"{ZERO}.contiguous_gradients": bool,
    f"{ZERO}.overlap_comm": bool,
    f"{ZERO}.reduce_bucket_size": int,
    f"{ZERO}.reduce_scatter": bool,
    f"{ZERO}.sub_group_size": int,
    f"{ZERO}.use_multi_rank_bucket_allreduce": bool,
    **{f"{ZERO}.stage3_{name}": int for name in _STAGE3_SIZES},
}
# DeepSpeed takes these too, but not beside their usual spellings, so a recipe has only those.
ALIASES = {f"{ZERO}.{name}": f"{ZERO}.stage3_{name}" for name in _STAGE3_SIZES}

# The recipe key that decides each of these.
OWNED = {
    "activation_checkpointing": "backend.activation_checkpointing",
    "bf16": "backend.precision",
    "bfloat16": "backend.precision",
    "comet": "logging.trackers",
    "compile": "backend.compile",
    "csv_monitor": "logging.trackers",
    "dataloader_drop_last": "data.drop_last",
    "fp16": "backend.precision",
    "gradient_accumulation_steps": "batch.grad_accum_steps",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer": "optimizer",
    "scheduler": "schedule",
    "tensorboard": "logging.trackers",
    "torch_autocast": "backend.precision",
    "train_batch_size": "batch.train_batch_size",
    "train_micro_batch_size_per_gpu": "batch.micro_batch_size",
    "wandb": "logging.trackers",
    "expert_parallel": "backend.expert_parallel",
    "sequence_parallel_size": "backend.context_parallel",
    "tensor_parallel": "backend.tensor_parallel",
    f"{ZERO}.cpu_offload": "backend.offload",
    f"{ZERO}.cpu_offload_param": "backend.offload",
    f"{ZERO}.offload_optimizer.device": "backend.offload",
    f"{ZERO}.offload_param.device": "backend.offload",
    f"{ZERO}.stage": "backend.stage",
}

# Features that change what is computed, and that shardtrain lacks.
UNSUPPORTED = {
    "communication_data_type": "a reduction in another precision",
    "data_efficiency": "curriculum learning or token dropping",
    "data_types": "a choice of types for gradients, parameters and buffers",
    "gradient_allreduce_op": "a sum of gradients in place of their mean",
    "hybrid_engine": "the hybrid engine for generation",
    "pipeline": "pipeline parallelism",
    "quantization": "quantized training",
    "weight_quantization": "quantized weights",
    f"{ZERO}.zenflow": "ZenFlow's delayed updates",
    f"{ZERO}.zero_quantized_gradients": "quantized gradients",
    f"{ZERO}.zero_quantized_nontrainable_weights": "quantized weights",
    f"{ZERO}.zero_quantized_weights": "quantized weights",
}

# The values of those that ask for what shardtrain does in any case.
ALREADY_SO = {"communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "fp32"}}

_ANY_OPTIMIZER = "shardtrain steps the optimizer itself, so any optimizer works"
_OWN_CHECKPOINTS = "shardtrain writes its own checkpoints, and always gathers the final weights"
_OWN_PINNING = "shardtrain pins host memory whenever it offloads from a GPU"
_DEFAULT_ONLY = "shardtrain's own optimizer step works only with this at its default"
_OWN_SCALING = "shardtrain scales the gradient itself"

# Why each of these has no place in a run, though leaving it out does not change the result.
NOT_NEEDED = {
    "checkpoint": _OWN_CHECKPOINTS,
    "gradient_predivide_factor": _OWN_SCALING,
    "prescale_gradients": _OWN_SCALING,
    "zero_allow_untested_optimizer": _ANY_OPTIMIZER,
    "zero_force_ds_cpu_optimizer": _ANY_OPTIMIZER,
    f"{ZERO}.elastic_checkpoint": _OWN_CHECKPOINTS,
    f"{ZERO}.gather_16bit_weights_on_model_save": _OWN_CHECKPOINTS,
    f"{ZERO}.memory_efficient_linear": _DEFAULT_ONLY,
    f"{ZERO}.module_granularity_threshold": _DEFAULT_ONLY,
    f"{ZERO}.offload_optimizer.pin_memory": _OWN_PINNING,
    f"{ZERO}.offload_param.pin_memory": _OWN_PINNING,
    f"{ZERO}.round_robin_gradients": _DEFAULT_ONLY,
    f"{ZERO}.stage3_module_granularity_threshold": _DEFAULT_ONLY,
    f"{ZERO}.stage3_gather_16bit_weights_on_model_save": _OWN_CHECKPOINTS,
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": _OWN_CHECKPOINTS,
}


def covering(key: str, table: Iterable[str]) -> str | None:
    """The name in `table` that is `key`, or a section around it."""
    return next((name for name in table if key == name or key.startswith(f"{name}.")), None)


def tuning_mismatch(key: str, value: Any) -> str | None:
    if TUNING[key] is bool:
        return None if isinstance(value, bool) else f"expected true or false, not {shown(value)}."
    least = 1 if key.endswith(("reduce_bucket_size", "steps_per_print")) else 0
    if type(value) in (int, float) and value >= least and value % 1 == 0:
        return None
    return f"expected a whole number of at least {least}, not {shown(value)}."


def pass_through_problems(backend: BackendConfig) -> Iterator[Problem]:
    if any("." in name for name in backend.deepspeed):
        yield Problem("backend.deepspeed", "DeepSpeed does not read dotted keys. Nest them.")
    for key, value in leaves(backend.deepspeed):
        if reason := _refusal(key, value, backend):
            yield Problem(f"backend.deepspeed.{key}", reason)


def _refusal(key: str, value: Any, backend: BackendConfig) -> str | None:
    if key in TUNING:
        if ".stage3_" in key and backend.stage != 3:
            return "has an effect only with backend.stage: 3. Set that, or remove this key."
        return tuning_mismatch(key, value)
    if name := covering(key, OWNED):
        return f"the recipe decides this. Use {OWNED[name]}."
    if name := covering(key, UNSUPPORTED):
        return f"shardtrain does not have {UNSUPPORTED[name]}. Remove it."
    if name := covering(key, NOT_NEEDED):
        return f"{NOT_NEEDED[name]}. Remove it."
    return "is not a tuning key that can be passed through." + did_you_mean(key, [*TUNING, *OWNED])
