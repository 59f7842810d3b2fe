"""Connect the loaded library to a torch that has just been imported."""

import atexit
import ctypes
import os

import torch
import torch.distributed as dist

from tests.pretend_cuda import events, flash_attention, fused_attention, torch_cuda

# Without a CUDA kernel these would decompose into other operators, or not run at all.
FUSED = (
    "aten::native_layer_norm",
    "aten::native_group_norm",
    "aten::silu_backward",
    "aten::_fused_adamw_",
    "aten::_grouped_mm",
)


def install(library):
    torch_cuda.replace_functions(library)
    route_operators(library)
    flash_attention.register(library)
    fused_attention.register()
    torch.backends.cuda.is_flash_attention_available = lambda: True
    use_gloo_for_nccl()
    count_whole_numbers()
    if os.environ.get("PRETEND_CUDA_LOG"):
        library.pretend_listen(record_event)
        atexit.register(library.pretend_listen, None)  # no thread may call into an interpreter that has gone


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
def record_event(kind, what, dtype, size):
    events.record(kind.decode(), what.decode(), dtype.decode(), size)


def route_operators(library):
    for name in torch._C._dispatch_get_all_op_names():
        space, operator = name.encode().split(b"::")
        is_collective = space == b"c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
        if is_collective:
            library.pretend_report_collective(operator)
        if is_collective or name in FUSED:
            library.pretend_run_on_host(space, operator)


def count_whole_numbers():
    """A GPU's `histc` takes integers, as transformers' experts know, and the host's does not."""
    histc = torch.histc

    def on_either(values, *arguments, **options):
        if values.is_cuda and not values.is_floating_point():
            return histc(values.double(), *arguments, **options).to(values.dtype)
        return histc(values, *arguments, **options)

    torch.histc = on_either


def use_gloo_for_nccl():
    init_process_group = dist.init_process_group

    def init_with_gloo(backend=None, *arguments, **options):
        return init_process_group(backend and backend.replace("nccl", "gloo"), *arguments, **options)

    dist.init_process_group = init_with_gloo
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # a CPU build gives DDP no CUDA timer
