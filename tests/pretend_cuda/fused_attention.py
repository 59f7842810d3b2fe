"""`scaled_dot_product_attention` as on an H100: torch's order and rules choose a kernel, and it is logged.

The CPU's fused kernel does the work of all three. It has neither dropout, nor a gradient for the mask, nor
values of another width than the keys, so those hold their T×T scores here, whatever the log says.
"""

from functools import partial

import torch
from torch.backends import cuda
from torch.utils._pytree import tree_map_only

from tests.pretend_cuda.events import record

aten = torch.ops.aten
OPERATORS = {
    "cudnn": aten._scaled_dot_product_cudnn_attention,
    "flash": aten._scaled_dot_product_flash_attention,
    "efficient": aten._scaled_dot_product_efficient_attention,
}
_kernels = torch.library.Library("aten", "IMPL")


def register():
    for key in ("AutogradCUDA", "CUDA"):
        _kernels.impl("scaled_dot_product_attention", attend, key)
    for kernel, packet in OPERATORS.items():
        _kernels.impl(packet.default, partial(forward, kernel, packet.default), "CPU")
        operator = getattr(aten, f"{packet.__name__}_backward").default
        _kernels.impl(operator, partial(backward, operator), "CPU")


def choose(query, key, value, mask):
    width, is_half = query.size(-1), query.dtype in (torch.float16, torch.bfloat16)
    if query.dim() != 4 or not query.numel() or any(x.stride(-1) != 1 for x in (query, key, value)):
        return "math"
    if cuda.cudnn_sdp_enabled() and is_half and width % 8 == 0 and width <= 256:
        return "cudnn"
    if cuda.flash_sdp_enabled() and is_half and mask is None and value.size(-1) == width <= 256:
        return "flash"
    is_aligned = width % (8 if is_half else 4) == 0 and query.dtype != torch.float64
    if cuda.mem_efficient_sdp_enabled() and is_aligned and query.size(1) == key.size(1):
        return "efficient"
    return "math"


def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    kernel, mask = choose(query, key, value, attn_mask), attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    is_beyond_the_cpu = dropout_p or value.size(-1) != key.size(-1) or getattr(mask, "requires_grad", False)
    if kernel == "math" or is_beyond_the_cpu:
        if type(query) is torch.Tensor:  # or it is being traced
            note(kernel, query, key, mask)
        return aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], key.size(-2))
    settings = (0.0, is_causal) if kernel == "flash" else (mask, True, 0.0, is_causal)
    return OPERATORS[kernel](query, key, value, *settings, scale=scale)[0]


def note(kernel, query, key, mask):
    """cuDNN builds a plan for each distinct one of these lines."""
    record("attention", f"{kernel} {list(query.shape)} {list(key.shape)}{'' if mask is None else ' masked'}")


def forward(kernel, operator, *arguments, **options):
    given = by_name(operator, arguments, options)
    query, key, value, mask = (given.get(name) for name in ("query", "key", "value", "attn_bias"))
    note(kernel, query, key, mask)
    mixed, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, given.get("is_causal", False), attn_mask=mask, scale=given.get("scale")
    )
    results = results_of(operator, arguments, options)
    results[0].copy_(mixed)
    results[1].flatten(2)[..., : query.size(2)] = logsumexp
    return results


def backward(operator, grad, *arguments, **options):
    given = by_name(operator, (grad, *arguments), options)
    inputs = [given[name] for name in ("query", "key", "value", "out")]
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad,
        *inputs,
        given["logsumexp"].flatten(2)[..., : grad.size(2)],
        0.0,
        given.get("is_causal", False),
        attn_mask=given.get("attn_bias"),
        scale=given.get("scale"),
    )
    results = results_of(operator, (grad, *arguments), options)
    for result, values in zip(results, grads, strict=False):
        result.copy_(values)
    return results


def by_name(operator, arguments, options):
    return dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | options


def results_of(operator, arguments, options):
    """Zeros in the real kernel's shapes and strides, which compiled code counts on."""

    def on(device, x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    rule = torch._decomp.meta_table[operator]
    shapes = rule(*tree_map_only(torch.Tensor, partial(on, "meta"), arguments), **options)
    return tree_map_only(torch.Tensor, lambda x: on("cpu", x).zero_(), shapes)
