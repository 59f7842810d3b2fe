"""Turning an out-of-memory error into the settings that would help."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardtrain.config.plan import Plan
from shardtrain.errors import RunError

_PASSES = ("accumulate", "evaluate")  # the functions whose need of memory follows the samples


class OutOfMemory(RunError):
    def __init__(self, cause: BaseException, advice: str, in_pass: bool) -> None:
        self.reason, self.in_pass = str(cause).partition("\n")[0], in_pass
        super().__init__(f"Out of memory: {self.reason}\n{advice}")


@contextmanager
def advise_on_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # a user's code may have been blamed for it
        # The CPU's allocator raises a plain RuntimeError.
        if not isinstance(cause, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(
            cause
        ):
            raise
        settings = "".join(f"\n  {setting}" for setting in _remedies(plan))
        advice = (
            f"These keep the batch size and need less memory, the cheapest first:{settings}\n"
            "`shardtrain check-config RECIPE --gpu-memory 80GB` says what fits."
        )
        in_pass = any(frame.f_code.co_name in _PASSES for frame, _ in traceback.walk_tb(error.__traceback__))
        raise OutOfMemory(cause, advice, in_pass) from error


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
    if backend.activation_checkpointing is not True:
        yield "backend.activation_checkpointing=true"
    if not backend.gathers_weights:
        yield "backend.name=fsdp" + (" on several ranks" if plan.world_size == 1 else "")
    elif plan.replicas > 1:
        yield "fewer backend.replicas"
    if backend.offload == "none":
        yield "backend.offload=optimizer"
    yield "more ranks"
