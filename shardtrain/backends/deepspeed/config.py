"""The config that DeepSpeed is given."""

from typing import Any

import torch

from shardtrain.backends.objective import Objective
from shardtrain.config.batch import BatchSizes
from shardtrain.config.schema.backend import BackendConfig

# The engine allocates whole buckets, and its default of 500M elements outweighs most shards.
ZERO_BUCKET_ELEMENTS = 25_000_000


def engine_config(
    backend: BackendConfig, batch: BatchSizes, objective: Objective, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    stage = backend.zero_stage or 0
    zero: dict[str, Any] = {"stage": stage}
    host = {"device": "cpu", "pin_memory": device.type == "cuda"}
    if backend.offload != "none" and stage > 0:
        zero["offload_optimizer"] = host
    if backend.offload == "all":
        zero["offload_param"] = host
    trainable = sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad)
    tuning: dict[str, Any] = {"reduce_bucket_size": min(ZERO_BUCKET_ELEMENTS, trainable)}
    if stage in (1, 2) and backend.offload == "none":  # we have the norm already; offload insists on it
        tuning["compute_grad_norm"] = False
    # Stage 1 would then need all ranks to take one path through the model, as the later ones do anyway.
    if device.type == "cuda" and (stage >= 2 or (stage and objective.assumed.is_fixed)):
        tuning["overlap_comm"] = True
    if stage == 3:  # left alone, it gathers a billion parameters and copies a billion gradients at once
        tuning |= {
            "stage3_max_live_parameters": objective.gathered_elements(),
            "stage3_max_reuse_distance": 0,
            "sub_group_size": ZERO_BUCKET_ELEMENTS,
        }
    if stage == 3 and backend.compile:  # its hook on a mixture's experts would break the block's graph
        tuning["leaf_module"] = {"classes": []}
    # At stage 1 this setting selects another optimizer class, which has other internals.
    accumulation = {"data_types": {"grad_accum_dtype": "fp32"}} if stage >= 2 else {}
    return (
        accumulation
        | backend.deepspeed
        | {
            "train_micro_batch_size_per_gpu": batch.micro,
            "gradient_accumulation_steps": 1,  # it would divide by this; `_backward` marks the last pass
            "communication_data_type": "fp32",
            "gradient_clipping": 0.0,  # left out, it means 1.0
            "bf16": {"enabled": dtype == torch.bfloat16},
            "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},  # the loss arrives scaled
            "zero_optimization": tuning | backend.deepspeed.get("zero_optimization", {}) | zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
    )
