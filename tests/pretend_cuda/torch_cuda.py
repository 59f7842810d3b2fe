"""The part of `torch.cuda` that a CPU build leaves out."""

import ctypes
import os
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch

from tests.pretend_cuda.environment import DEVICE_NAME

CUDA_DEVICE_TYPE = 1  # c10::DeviceType::CUDA


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda", priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream or torch.cuda.current_stream())
        self.recorded_at = time.perf_counter()

    def wait(self, stream=None):
        super().wait(stream or torch.cuda.current_stream())

    def elapsed_time(self, end):
        return 1000 * (end.recorded_at - self.recorded_at)


class Properties(NamedTuple):
    """An H100's. dynamo takes the real ones as a constant, and does so with a tuple too."""

    total_memory: int
    name: str = DEVICE_NAME
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 1
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120


class DeviceGuard(nullcontext):
    """A class of its own, since torch asks whether an argument is a `torch.cuda.device`."""


def replace_functions(library):
    capacity = int(os.environ["PRETEND_CUDA_BYTES"])
    # No two replacements are one object, because dynamo looks functions up by identity.
    vars(torch.cuda).update(
        **device_functions(library, capacity),
        **stream_functions(library),
        **memory_functions(library, capacity),
        **pinning_functions(library),
        **random_functions(),
    )
    vars(torch.cuda.nvtx).update(range_push=lambda message: 0, range_pop=lambda: 0)
    replace_storage_resize(library)


def device_functions(library, capacity):
    properties = Properties(capacity)

    def device_count():
        return len([index for index in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",") if index])

    def set_device(device):
        index = device if isinstance(device, int) else torch.device(device).index
        if index >= device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        library.pretend_set_device(index)

    return {
        "_initialized": True,
        "_lazy_init": lambda: None,
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "current_device": lambda: library.pretend_device(),
        "set_device": set_device,
        "device": DeviceGuard,
        "get_device_properties": lambda device=None: properties,
    }


def stream_functions(library):
    def numbered(stream_id):
        index = library.pretend_device()
        return Stream(stream_id=stream_id, device_index=index, device_type=CUDA_DEVICE_TYPE)

    @contextmanager
    def on_stream(stream):
        previous = library.pretend_stream()
        library.pretend_set_stream(previous if stream is None else stream.stream_id)
        try:
            yield
        finally:
            library.pretend_set_stream(previous)

    return {
        "Stream": Stream,
        "Event": Event,
        "stream": on_stream,
        "set_stream": lambda stream: library.pretend_set_stream(stream.stream_id),
        "current_stream": lambda device=None: numbered(library.pretend_stream()),
        "default_stream": lambda device=None: numbered(0),
        "synchronize": lambda device=None: numbered(0).synchronize(),
        "is_current_stream_capturing": lambda: False,
    }


def memory_functions(library, capacity):
    library.pretend_set_capacity(ctypes.c_int64(capacity))
    library.pretend_allocated.restype = library.pretend_peak.restype = ctypes.c_int64
    return {
        "memory_allocated": lambda device=None: library.pretend_allocated(),
        "max_memory_allocated": lambda device=None: library.pretend_peak(),
        "memory_reserved": lambda device=None: library.pretend_allocated(),
        "max_memory_reserved": lambda device=None: library.pretend_peak(),
        "reset_peak_memory_stats": lambda device=None: library.pretend_reset_peak(),
        "mem_get_info": lambda device=None: (capacity - library.pretend_allocated(), capacity),
        "memory_stats": lambda device=None: {},
        "empty_cache": lambda: None,
    }


def pinning_functions(library):
    def register(address, size, flags):
        library.pretend_register(ctypes.c_void_p(address), ctypes.c_int64(size))
        return 0

    def unregister(address):
        library.pretend_unregister(ctypes.c_void_p(address))
        return 0

    library.pretend_most_locked.restype = ctypes.c_int64
    return {
        "cudart": lambda: SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister),
        "most_pinned_since_last_asked": library.pretend_most_locked,  # the device's own, for tests
    }


def random_functions():
    """CPU kernels do the drawing, so the device's generator is the CPU's."""
    return {
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "manual_seed_all": lambda seed: None,  # only called by torch.manual_seed, which seeds the CPU's too
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def replace_storage_resize(library):
    """FSDP frees and refills its gathered parameters this way."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        if not library.pretend_resize(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size)):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        return storage

    library.pretend_resize.restype = ctypes.c_bool
    torch.UntypedStorage.resize_ = resize_
