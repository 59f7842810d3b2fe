"""What the estimates need to know of a model and its optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import prod

import torch

from shardtrain.distributed.shard import Shard
from shardtrain.sizing.reference_memory import FrozenSize
from shardtrain.sizing.splits import SplitSizes
from shardtrain.sizing.trace import Trace
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.methods import Method, Shape
from shardtrain.update.routes import Chunk, cut_chunks

FP32 = 4


@dataclass(frozen=True, eq=False)
class ModelSize:
    shapes: Mapping[str, Shape]
    options: dict[str, Options]  # of the trainable parameters
    gathered: int  # elements that a sharded engine holds whole at once
    gathered_once: int  # those of them that FSDP need not gather again for the backward pass
    method: Method
    width: int  # bytes of an element in the passes
    outline: Trace  # a pass without its activations
    fixed: int  # bytes of the frozen weights that an engine holds
    lookup: int = 0  # of those, an embedding's that can be on the host
    in_four_bits: int = 0  # elements
    frozen: FrozenSize = field(default_factory=FrozenSize)  # a reference or a teacher
    reward_models: int = 0  # bytes
    averaged: bool = False  # by train.ema
    parts: SplitSizes | None = None  # if tensors or experts are split

    @cached_property
    def elements(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @cached_property
    def trainable(self) -> int:
        return sum(prod(self.shapes[name]) for name in self.options)

    @property
    def in_passes(self) -> int:
        """What a sharded engine gathers, counted in elements of the passes' type."""
        return self.trainable + self.fixed // self.width

    @cached_property
    def stacked(self) -> int:
        """The elements of stacks of matrices, as experts are."""
        return sum(prod(shape) for shape in self.shapes.values() if len(shape) == 3)

    @cached_property
    def largest(self) -> int:
        return max(map(prod, self.shapes.values()))

    @cached_property
    def chunks(self) -> list[Chunk]:
        return cut_chunks(self.shapes, self.options, self.method)


def with_measured_state(method: Method, shapes: Mapping[str, Shape], options: dict[str, Options]) -> Method:
    """For a user's optimizer: step one tensor of each shape, and see what it keeps."""
    names = {tuple(shapes[name]): name for name in options}

    @cache
    def measure(shape: tuple[int, ...]) -> int:
        weight = torch.ones(shape).flatten() if method.needs == "elements" else torch.ones(shape)
        shard = Shard(names.get(shape, next(iter(options))), torch.Size(shape), 0, weight.view(-1))
        with torch.compiler.set_stance("force_eager"):
            optimizer = LocalOptimizer(method, [shard], options)
            optimizer.step([torch.linspace(1, 2, weight.numel()).view_as(weight)])
        return optimizer.state_bytes() // FP32

    return replace(method, state_elements=lambda shape, options: measure(tuple(shape)))
