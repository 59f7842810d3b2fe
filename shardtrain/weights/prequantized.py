"""The weights in files that were saved quantized, dequantized a range at a time."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.weights.four_bit import BLOCK, look_up
from shardtrain.weights.lazy import LazyTensor, by_rows, joined

Tensors = dict[str, LazyTensor]

_STATE = ".quant_state.bitsandbytes__"
# They serve kernels that also quantize the activations or the key-value cache.
_NOT_OF_WEIGHTS = ("input_scale", "input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK, _MX_BIAS = 32, 127


@dataclass(frozen=True)
class FourBitTensor(LazyTensor):
    """Quantizing its values as this `kind` gives back the stored codes and scales."""

    kind: str


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a config.json. Empty if it is not quantized."""
    parts = config, config.get("text_config") or {}
    return next(filter(None, (part.get("quantization_config") for part in parts)), {})


def format_of(settings: Mapping[str, Any]) -> str | None:
    """`nf4`, `fp4`, `fp8` or `mxfp4`. None for any other."""
    match settings:
        case {"load_in_4bit": True}:
            return settings.get("bnb_4bit_quant_type", "fp4")
        case {"quant_method": "mxfp4"}:
            return "mxfp4"
        case (
            {"quant_method": "fp8" | "fbgemm_fp8"}
            | {"quant_method": "compressed-tensors", "format": "float-quantized"}
            | {"quant_method": "modelopt", "quant_algo": "FP8"}
        ):
            return "fp8"
    return None


def dequantized(stored: Tensors, settings: Mapping[str, Any]) -> Tensors:
    """Each weight under its usual key, without the tensors that describe it."""
    tensors = {key: tensor for key, tensor in stored.items() if not key.endswith(_NOT_OF_WEIGHTS)}
    for key in list(tensors):
        if _STATE in key:
            weight = key.partition(_STATE)[0]
            tensors[weight] = _from_bitsandbytes(weight, json.loads(_bytes(tensors.pop(key))), tensors)
        elif (weight := key.removesuffix("_blocks")) != key and f"{weight}_scales" in tensors:
            tensors[weight] = _from_mxfp4(tensors.pop(key), tensors.pop(f"{weight}_scales"))
        elif (weight := key.removesuffix("_inv").removesuffix("_scale")) != key and _is_fp8(tensors, weight):
            tensors[weight] = _from_fp8(tensors[weight], tensors.pop(key), _fp8_block(settings))
    return tensors


def _from_bitsandbytes(key: str, state: dict[str, Any], tensors: Tensors) -> LazyTensor:
    if state["blocksize"] != BLOCK:
        raise ValueError(f"{key} has blocks of {state['blocksize']} weights, and only {BLOCK} can be read.")
    names = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
    parts = {name: tensors.pop(f"{key}.{name}") for name in names[: 4 if "nested_offset" in state else 2]}
    codes, kind = tensors[key], state["quant_type"]
    width, half = codes.dtype.itemsize, BLOCK // 2  # for FSDP's sake, the bytes may be stored as floats

    def read(first: int, last: int) -> Tensor:
        scales = parts["absmax"].read(first, last)
        if "nested_offset" in state:  # the scales are quantized too
            factors = parts["nested_absmax"].whole()[torch.arange(first, last) // state["nested_blocksize"]]
            scales = parts["nested_quant_map"].whole()[scales.long()] * factors + state["nested_offset"]
        own = codes.read(first * half // width, min(last * half // width, codes.shape.numel()))
        return look_up(F.pad(own.view(torch.uint8), (0, -own.nbytes % half)), scales.float(), kind)

    weight = by_rows(torch.Size(state["shape"]), torch.float32, BLOCK, read)
    return FourBitTensor(weight.shape, weight.dtype, weight.read, kind)


def _is_fp8(tensors: Tensors, key: str) -> bool:
    return key in tensors and tensors[key].dtype.is_floating_point and tensors[key].dtype.itemsize == 1


def _fp8_block(settings: Mapping[str, Any]) -> list[int] | None:
    groups = (settings.get("config_groups") or {}).values()
    stated = [settings.get("weight_block_size"), *(x["weights"].get("block_structure") for x in groups)]
    return next(filter(None, stated), None)


def _from_fp8(weight: LazyTensor, scales: LazyTensor, block: list[int] | None) -> LazyTensor:
    """There is a scale for each matrix, each row or each block of one."""
    height, width = weight.shape[-2:]
    matrices = weight.shape[:-2].numel()
    across = scales.shape[-1] if len(scales.shape) == len(weight.shape) else 1
    down = scales.shape.numel() // (matrices * across)
    # The last block may be cut short, so only the config can tell their size.
    sizes = [block or (0, 0), (height // max(1, down), width // across)]
    fitting = [(a, b) for a, b in sizes if a and b and (-(-height // a), -(-width // b)) == (down, across)]
    if not fitting:
        raise ValueError(f"scales of {list(scales.shape)} do not fit a weight of {list(weight.shape)}.")
    tall, wide = fitting[0]

    @cache
    def grid() -> Tensor:
        values = scales.whole().view(matrices, down, across)
        return (values.float() - _MX_BIAS).exp2() if values.dtype == torch.uint8 else values.float()

    def read(first: int, last: int) -> Tensor:
        rows = torch.arange(first, last)
        factors = grid()[rows // height, rows % height // tall].repeat_interleave(wide, 1)[:, :width]
        return weight.read(first * width, last * width).float().view(-1, width).mul_(factors)

    return by_rows(weight.shape, torch.float32, width, read)


def _from_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """gpt-oss stores each expert as outputs × inputs, and its model holds inputs × outputs."""
    experts, outputs, groups, _ = blocks.shape
    levels = torch.tensor([sign * level for sign in (1, -1) for level in _E2M1])

    def expert(index: int) -> LazyTensor:
        def read(first: int, last: int) -> Tensor:
            codes, exponents = (
                x.part(index * x.shape[1:].numel(), x.shape[1:]).whole()[:, first:last].int()
                for x in (blocks, scales)
            )
            values = levels[torch.stack([codes % 16, codes // 16], -1)].flatten(2)
            return values.ldexp(exponents[..., None] - _MX_BIAS).flatten(1).T.bfloat16()  # which is exact

        return by_rows(torch.Size([groups * _MX_BLOCK, outputs]), torch.bfloat16, _MX_BLOCK * outputs, read)

    return joined([experts, groups * _MX_BLOCK, outputs], [expert(index) for index in range(experts)])


def _bytes(tensor: LazyTensor) -> bytes:
    return tensor.whole().numpy().tobytes()
