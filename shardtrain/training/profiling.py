"""`run --profile`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardtrain.terminal import log

WARMUP_STEPS = 2
TRACED_STEPS = 3


@contextmanager
def profile_steps(folder: Path, rank: int, steps_left: int | None) -> Iterator[Callable[[], None]]:
    """Trace a few early steps. Call the result after each step."""

    def export(profiler: torch.profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank-{rank}.json"))
        log.info(f"Wrote a trace for each rank in {folder}; Perfetto opens them.")

    warmup = WARMUP_STEPS if steps_left is None else min(WARMUP_STEPS, max(0, steps_left - 1))
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=TRACED_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=export, record_shapes=True) as profiler:
        yield profiler.step
