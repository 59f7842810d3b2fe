"""Turning an out-of-memory error into the settings that would help."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardtrain.config.plan import Plan
from shardtrain.errors import RunError

# Only torch's GPU allocator has an exception of its own. The others' are a RuntimeError that says so.
_SAYS_SO = re.compile(
    r"can't allocate memory"  # the CPU's allocator
    r"|CUDA(?: error|\]| driver error): out of memory"  # the runtime, Triton and the driver
    r"|Cuda failure \d* ?'out of memory'|Failed to CUDA calloc"  # NCCL
    r"|_STATUS_ALLOC_FAILED|_DEVICE_ALLOCATION_FAILED",  # cuBLAS, cuSOLVER and cuDNN
    re.IGNORECASE,
)


class OutOfMemory(RunError):
    def __init__(self, cause: BaseException, advice: str, in_pass: bool) -> None:
        lines = str(cause).splitlines() or [""]  # NCCL's reason is in its last
        self.reason, self.in_pass = next(filter(_SAYS_SO.search, lines), lines[0]), in_pass
        super().__init__(f"Out of memory: {self.reason}\n{advice}")


def shortage_behind(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error among its causes: a user's code or the compiler may have been blamed for it."""
    while error is not None:
        is_library_error = isinstance(error, RuntimeError) and _SAYS_SO.search(str(error))
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or is_library_error:
            return error
        error = error.__cause__
    return None


@contextmanager
def in_passes() -> Iterator[None]:
    """Marks the errors of work whose need of memory follows the samples, and so the micro-batch."""
    try:
        yield
    except Exception as error:
        vars(error)["in_pass"] = True
        raise


@contextmanager
def advise_on_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (cause := shortage_behind(error)) is None:
            raise
        settings = "".join(f"\n  {setting}" for setting in _remedies(plan))
        advice = (
            f"These keep the batch size and need less memory, the cheapest first:{settings}\n"
            "`shardtrain check-config RECIPE --gpu-memory 80GB` says what fits."
        )
        raise OutOfMemory(cause, advice, vars(error).get("in_pass", False)) from error


def _remedies(plan: Plan) -> Iterator[str]:
    backend = plan.recipe.backend
    if (micro := plan.micro_batch_size) > 1:
        smaller = max(size for size in range(1, micro) if micro % size == 0)
        kept = f"batch.train_batch_size={plan.train_batch_size} batch.grad_accum_steps=auto"
        yield f"batch.micro_batch_size={smaller} {kept}"
    if backend.precision == "fp32":
        yield "backend.precision=bf16"
    if not backend.activation_checkpointing:
        yield "backend.activation_checkpointing=selective"
    if not backend.recomputes_all:
        yield "backend.activation_checkpointing=true"
    elif backend.activation_checkpointing != "offload":
        yield "backend.activation_checkpointing=offload"
    if not backend.gathers_weights:
        yield "backend.name=fsdp" + (" on several ranks" if plan.world_size == 1 else "")
    elif plan.replicas > 1:
        yield "fewer backend.replicas"
    if backend.offload == "none":
        yield "backend.offload=optimizer"
    yield "more ranks"
    if plan.recipe.model.lora and not plan.recipe.model.quantize:
        yield "model.quantize=nf4, which changes the result"
