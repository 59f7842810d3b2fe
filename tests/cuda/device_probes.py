"""Run on the pretend device by test_device.py. Each probe's result, or its error, is printed as JSON."""

import json
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

from tests.pretend_cuda import mark

LENGTHS = [5, 1, 9]


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def copy_to_host():
    host = torch.zeros(1, pin_memory=True).copy_(ones(1), non_blocking=True)
    early = host.isnan().item()
    torch.cuda.synchronize()
    return [early, host.item()]


def freed_storage():
    tensor = ones(2)
    tensor.untyped_storage().resize_(0)
    tensor.sum()


def syncs_and_collectives():
    tensor = ones(3)
    dist.all_reduce(tensor)
    tensor.sum().item()
    dist.all_reduce(torch.ones(2, dtype=torch.int64))
    tensor[tensor > 0]


def ddp_pass():
    model = DistributedDataParallel(torch.nn.Linear(2, 2, device="cuda"))
    mark("ddp backward")
    model(ones(2)).sum().backward()


def attend(dtype=torch.bfloat16, size=8, longest=9, device="cuda", bounds=(torch.int32, "cuda")):
    tokens = torch.ones(15, 2, size, dtype=dtype, device=device)
    cumulative = torch.tensor([0, 5, 6, 15], dtype=bounds[0], device=bounds[1])
    varlen_attn(tokens, tokens, tokens, cumulative, cumulative, longest, longest)


def attention_error(window, key_heads, scale=None):
    """The largest gap from torch's own attention under a mask, over the result and the three gradients."""
    torch.manual_seed(0)
    inputs = [torch.randn(15, heads, 8).half() for heads in (4, key_heads, key_heads)]
    upstream = torch.randn(15, 4, 8).half()

    sample = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))
    visible = sample[:, None] == sample
    visible = visible.triu(-window[0]) if window[0] >= 0 else visible
    visible = visible.tril(window[1]) if window[1] >= 0 else visible
    on_host = [tensor.float().requires_grad_() for tensor in inputs]
    by_head = [tensor.transpose(0, 1) for tensor in on_host]
    wanted = scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True).transpose(0, 1)

    on_device = [tensor.cuda().requires_grad_() for tensor in inputs]
    cumulative = torch.tensor([0, *LENGTHS]).cumsum(0).int().cuda()
    got = varlen_attn(
        *on_device, cumulative, cumulative, 9, 9, window_size=window, scale=scale, enable_gqa=True
    )
    pairs = zip(
        (got, *torch.autograd.grad(got, on_device, upstream.cuda())),
        (wanted, *torch.autograd.grad(wanted, on_host, upstream.float())),
        strict=True,
    )
    return torch.stack([(ours.cpu() - theirs).abs().max() for ours, theirs in pairs]).max().item()


PROBES = {
    "name": torch.cuda.get_device_name,
    "unwritten memory": lambda: torch.empty(2, device="cuda").isnan().all().item(),
    "copy to the host": copy_to_host,
    "mixed devices": lambda: ones(2) + torch.ones(2),
    "another rank's device": lambda: torch.ones(2, device="cuda:1"),
    "freed storage": freed_storage,
    "too much memory": lambda: ones(1_000_000),
    "too much storage": lambda: ones(1).untyped_storage().resize_(4_000_000),
    "int16 collective": lambda: dist.all_reduce(ones(2, dtype=torch.int16)),
    "strided collective": lambda: dist.all_reduce(ones(4)[::2]),
    "syncs and collectives": syncs_and_collectives,
    "ddp": ddp_pass,
    "full attention": partial(attention_error, (-1, -1), 4),
    "causal attention": partial(attention_error, (-1, 0), 4, scale=0.2),
    "sliding attention": partial(attention_error, (2, 0), 2),
    "fp32 attention": partial(attend, dtype=torch.float32),
    "odd head size": partial(attend, size=12),
    "large head size": partial(attend, size=264),
    "short maximum": partial(attend, longest=8),
    "int64 lengths": partial(attend, bounds=(torch.int64, "cuda")),
    "lengths on the host": partial(attend, bounds=(torch.int32, "cpu")),
    "attention on the host": partial(attend, device="cpu", bounds=(torch.int32, "cpu")),
}

if __name__ == "__main__":
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    results = {}
    for name, probe in PROBES.items():
        mark(name)
        try:
            results[name] = probe()
        except RuntimeError as error:
            results[name] = str(error)
    dist.destroy_process_group()
    print(json.dumps(results))
