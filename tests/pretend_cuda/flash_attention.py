"""A reference for the two operators under `varlen_attn`: plain attention in fp32, one sequence at a time.

The device's fallback has checked that every tensor is on the device, and hands them over as host views.
Shapes: T tokens in all, Q queries and K keys in a sequence, H query heads, D the head size.
"""

import ctypes
from functools import partial
from itertools import pairwise

import torch

from tests.pretend_cuda.events import record

_kernels = torch.library.Library("aten", "IMPL")


def register(library):
    library.pretend_in_kernel.restype = ctypes.c_bool

    def only_for_the_device(name, kernel, *arguments, **options):
        if not library.pretend_in_kernel():
            raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from the 'CPU' backend.")
        record("kernel", f"aten::{name}")
        return kernel(*arguments, **options)

    for name, kernel in (("_flash_attention_forward", forward), ("_flash_attention_backward", backward)):
        _kernels.impl(name, partial(only_for_the_device, name, kernel), "CPU")


def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, scale=None, **options):
    check(query, key, value, cu_q, cu_k, max_q, max_k, dropout)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    out_THD = unwritten(query)
    logsumexp_HT = torch.full((query.size(1), query.size(0)), torch.nan)
    for queries, keys in sequences(cu_q, cu_k):
        q_HQD, k_HKD, v_HKD = by_head(query[queries], key[keys], value[keys])
        scores_HQK = masked_scores(q_HQD, k_HKD, scale, causal, **options)
        out_THD[queries] = (scores_HQK.softmax(-1) @ v_HKD).transpose(0, 1)
        logsumexp_HT[:, queries] = scores_HQK.logsumexp(-1)
    rng_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out_THD, logsumexp_HT, rng_state, unused, query.new_empty(0)


def backward(
    grad, query, key, value, out, logsumexp_HT, cu_q, cu_k, max_q, max_k, dropout, causal, *_rng, **options
):
    check(query, key, value, cu_q, cu_k, max_q, max_k, dropout)
    require(grad.dtype == query.dtype, "query and dout must have the same dtype")
    scale = options.pop("scale", None) or query.size(-1) ** -0.5
    grad_query, grad_key, grad_value = map(unwritten, (query, key, value))

    def sum_over_group(grad_HKD):
        return grad_HKD.unflatten(0, (key.size(1), -1)).sum(1).transpose(0, 1)

    for queries, keys in sequences(cu_q, cu_k):
        q_HQD, k_HKD, v_HKD, out_HQD, grad_HQD = by_head(
            query[queries], key[keys], value[keys], out[queries], grad[queries]
        )
        scores_HQK = masked_scores(q_HQD, k_HKD, scale, causal, **options)
        weights_HQK = (scores_HQK - logsumexp_HT[:, queries, None]).exp()
        grad_scores_HQK = weights_HQK * (grad_HQD @ v_HKD.mT - (grad_HQD * out_HQD).sum(-1, keepdim=True))
        grad_query[queries] = scale * (grad_scores_HQK @ k_HKD).transpose(0, 1)
        grad_key[keys] = scale * sum_over_group(grad_scores_HQK.mT @ q_HQD)
        grad_value[keys] = sum_over_group(weights_HQK.mT @ grad_HQD)
    return grad_query, grad_key, grad_value


def unwritten(like):
    """The real kernel leaves tokens outside every sequence as it found them."""
    return torch.full_like(like, torch.nan)


def sequences(cu_q, cu_k):
    for queries, keys in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def by_head(query, *others):
    """Heads first, in fp32, with each key head repeated for its group of query heads."""
    return [
        tensor.float().repeat_interleave(query.size(1) // tensor.size(1), dim=1).transpose(0, 1)
        for tensor in (query, *others)
    ]


def masked_scores(q_HQD, k_HKD, scale, causal, window_size_left=None, window_size_right=None, **others):
    require(all(option is None for option in others.values()), f"the reference kernel lacks one of {others}")
    queries, keys = q_HQD.size(1), k_HKD.size(1)
    # The last query lines up with the last key.
    ahead_QK = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
    hidden_QK = torch.zeros(queries, keys, dtype=torch.bool)
    for distance, limit in ((-ahead_QK, window_size_left), (ahead_QK, 0 if causal else window_size_right)):
        if limit is not None and limit >= 0:
            hidden_QK |= distance > limit
    return (scale * q_HQD @ k_HKD.mT).masked_fill(hidden_QK, -torch.inf)


def check(query, key, value, cu_q, cu_k, max_q, max_k, dropout):
    require(query.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.dim() == key.dim() == 3, "query and key must have the shape (tokens, heads, head size)")
    require(key.shape == value.shape and key.size(2) == query.size(2), "key and value have the wrong shape")
    require(query.size(2) % 8 == 0, "the head size must be a multiple of 8")
    require(query.size(2) <= 256, "the head size must be at most 256")
    require(query.size(1) % key.size(1) == 0, "the number of key heads must divide that of query heads")
    require(all(t.stride(-1) == 1 for t in (query, key, value)), "the last dimension must be contiguous")
    require(dropout == 0, "the reference kernel has no dropout")
    for cumulative, longest, tokens in ((cu_q, max_q, len(query)), (cu_k, max_k, len(key))):
        require(cumulative is not None, "cumulative lengths are needed for both queries and keys")
        require(cumulative.dtype == torch.int32, "cumulative lengths must have dtype int32")
        require(cumulative.dim() == 1 and cumulative.is_contiguous(), "cumulative lengths must be contiguous")
        require(len(cumulative) == len(cu_q) > 1, "queries and keys must have the same sequences")
        # The real kernel does not look at these values: it returns garbage or reads out of bounds.
        lengths = cumulative.diff()
        require(cumulative[0] >= 0 and lengths.min() >= 0, "cumulative lengths must not decrease")
        require(cumulative[-1] <= tokens, f"cumulative lengths go past the {tokens} tokens")
        require(lengths.max() <= longest, f"a sequence is longer than the maximum length, {longest}")


def require(condition, message):
    if not condition:
        raise RuntimeError(f"FlashAttention: {message}")
