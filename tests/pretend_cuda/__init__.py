"""A pretend CUDA device: torch's real CUDA path, with real numbers, in host memory. See docs/gpu.md.

    env = pretend_environment(gpus=2, log=tmp_path / "events")
    train_all(tmp_path, 2, recipes, env=env)
    syncs = [event for event in read_events(tmp_path / "events") if event.kind == "sync"]

Importing this package changes nothing: only processes started with that environment have the device.
"""

from tests.pretend_cuda.build import Unavailable
from tests.pretend_cuda.environment import DEVICE_NAME, pretend_environment
from tests.pretend_cuda.events import Event, mark, read_events

__all__ = ["DEVICE_NAME", "Event", "Unavailable", "mark", "pretend_environment", "read_events"]
