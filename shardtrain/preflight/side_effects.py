"""What a pass does besides its loss: it may take batch statistics and write buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from shardtrain.models.buffers import batch_norms, saved_buffers
from shardtrain.seeds import generator_states as generator_states


def uses_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules())


@contextmanager
def written_buffers(model: nn.Module) -> Iterator[set[str]]:
    """A set that, after the block, names the buffers that changed in it."""
    before = {name: buffer.detach().clone() for name, buffer in _unaccounted_buffers(model).items()}
    written: set[str] = set()
    yield written
    written |= {
        name for name, now in _unaccounted_buffers(model).items() if not _equal(now, before.get(name))
    }


def _unaccounted_buffers(model: nn.Module) -> dict[str, Tensor]:
    """BatchNorm's are combined exactly. One that is not saved is a cache, such as rotary frequencies."""
    combined = {buffer for layer in batch_norms(model).values() for buffer in layer.buffers(recurse=False)}
    return {name: buffer for name, buffer in saved_buffers(model).items() if buffer not in combined}


def _equal(buffer: Tensor, other: Tensor | None) -> bool:
    return other is not None and buffer.shape == other.shape and buffer.allclose(other, 0, 0, equal_nan=True)
