"""A pass on tensors that have a shape but no storage: what is alive at each moment, and the work done."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from shardtrain.backends.activation_offload import HostLink
from shardtrain.backends.objective import Objective
from shardtrain.ops.autocast import COPY
from shardtrain.sizing.known_values import KnownValues
from shardtrain.sizing.repeats import replaying_repeats
from shardtrain.sizing.splits import Traffic, without_other_ranks

ROOT = -1  # the unit that has all parameters outside the others
_GROUPED_MM = torch.ops.aten._grouped_mm.default


class Unit(NamedTuple):
    """Elements that FSDP gathers together. 4-bit ones count as those of the passes that take their bytes."""

    elements: int
    trainable: int


class Moment(NamedTuple):
    live: int  # the most bytes since the moment before, without weights and their gradients
    at_first: int  # of those, what the moment before had left
    unit: int  # that was running
    is_backward: bool
    gradients: int  # elements of them that the pass had made
    of_unit: int  # of those, the running unit's
    of_root: int


@dataclass(frozen=True)
class Trace:
    moments: list[Moment]
    units: dict[int, Unit]  # in the order of the forward pass
    flops: int  # of the forward pass
    sent: int  # to the ranks that split the pass
    copies: int = 0  # bytes of weights that were cast for the whole step, and are in no moment
    on_host: int = 0  # bytes of the blocks' inputs that wait there
    drops: bool = False  # whether it drew dropout for each sample

    @cached_property
    def peak(self) -> int:
        return max(moment.live for moment in self.moments)

    @cached_property
    def elements_up_to(self) -> dict[int, int]:
        """Of each unit and all before it."""
        return dict(zip(self.units, accumulate(unit.elements for unit in self.units.values()), strict=True))

    def towards(self, other: "Trace", distance: float) -> "Trace":
        """The pass of another micro-batch, on the line from this one (at 0) through the `other` (at 1)."""
        moments = [
            mine._replace(
                live=int(mine.live + distance * (its.live - mine.live)),
                at_first=int(mine.at_first + distance * (its.at_first - mine.at_first)),
            )
            for mine, its in zip(self.moments, other.moments, strict=False)
        ]
        on_host = int(self.on_host + distance * (other.on_host - self.on_host))
        return replace(self, moments=moments, on_host=on_host)


def outline(objective: Objective, modules: Sequence[nn.Module]) -> Trace:
    """A pass without activations, which calls each of the units' `modules` in turn. It needs no tracing."""
    units, made = _sizes(objective, _unit_of(objective.model, modules), len(modules)), 0
    order = [*range(len(modules)), ROOT]
    moments = [Moment(0, 0, unit, False, 0, 0, 0) for unit in order]
    for unit in [*reversed(order[:-1]), ROOT]:
        own = units[unit].trainable
        moments.append(Moment(0, 0, unit, True, made := made + own, own, own if unit == ROOT else 0))
    return Trace(moments, units, 0, 0)


def _unit_of(model: nn.Module, modules: Sequence[nn.Module]) -> dict[nn.Parameter, int]:
    in_units = {p: index for index, module in enumerate(modules) for p in module.parameters()}
    return dict.fromkeys(model.parameters(), ROOT) | in_units


def _sizes(objective: Objective, unit_of: dict[nn.Parameter, int], count: int) -> dict[int, Unit]:
    elements, trainable = Counter[int](), Counter[int]()
    for parameter, unit in unit_of.items():
        elements[unit] += objective.elements_of([parameter])
        trainable[unit] += parameter.numel() * parameter.requires_grad
    return {unit: Unit(elements[unit], trainable[unit]) for unit in range(ROOT, count)}


class Tracer:
    """Traces passes of a model, whose parameters it replaces for good with ones that have no storage."""

    def __init__(
        self,
        objective: Objective,
        weights: torch.dtype,
        units: list[nn.Module],
        traffic: Traffic,
        reads_values: bool = False,
    ) -> None:
        """`reads_values`: whether the model needs those of its batch."""
        self._objective, self._mode = objective, FakeTensorMode(allow_non_fake_inputs=True)
        self._reads_values = reads_values
        self._traffic, self._units = traffic, units
        with self._mode:
            _replace_parameters(objective, weights)

    def trace(self, batch: Any, samples: int, copies_weights: bool) -> Trace:
        if copies_weights:
            with self._mode:
                self._objective.copies.make()
        try:
            return self._trace(batch, samples, replays=True)
        except (LookupError, AttributeError):  # a layer has looked for what an earlier one should have left
            return self._trace(batch, samples, replays=False)
        finally:
            self._objective.copies.drop()

    def _trace(self, batch: Any, samples: int, replays: bool) -> Trace:
        objective, self._traffic.sent = self._objective, 0
        meter = _Meter(objective, self._units, self._traffic)
        models = [module for module in objective.modules() if isinstance(module, Objective)]
        with ExitStack() as stack:
            for model in models if replays else ():  # a frozen one is among them
                stack.enter_context(replaying_repeats(model.blocks, meter))
            meter.listen(stack)
            if not self._reads_values:
                batch = tree_map_only(Tensor, self._mode.from_tensor, batch)
            values = KnownValues() if self._reads_values else nullcontext()
            with self._mode, values, without_other_ranks(), meter:
                loss = objective(tree_map_only(Tensor, torch.clone, batch), samples, 1.0)[0]
                flops = meter.flops
                meter.enter(ROOT, is_backward=True)
                loss.backward()
                meter.enter(ROOT, is_backward=True)
        # A block that was replayed has sent nothing, and would have sent what the last one did.
        of_blocks = [meter.sent[self._units.index(block)] for block in objective.blocks]
        replayed = of_blocks.count(0) * of_blocks[-1] if replays and of_blocks else 0
        on_host = meter.inputs if objective.input_offload.link else 0
        return Trace(meter.moments, meter.units, flops, meter.sent.total() + replayed, meter.copies, on_host)


def held_dtype(parameter: nn.Parameter, usual: torch.dtype) -> torch.dtype:
    """A frozen one has been given its own."""
    return usual if parameter.requires_grad or parameter.itemsize >= usual.itemsize else parameter.dtype


class TracedLink(HostLink):
    """What it puts in host memory is not counted."""

    def __init__(self) -> None:
        pass

    def host_tensor_like(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty(()).expand(tensor.shape)

    def start_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        return lambda: None


def _replace_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    stand_ins = {
        p: nn.Parameter(torch.empty(p.shape, dtype=held_dtype(p, dtype)), p.requires_grad)
        for p in model.parameters()
    }
    for parameter, stand_in in stand_ins.items():
        vars(stand_in).update(vars(parameter))  # attributes that the model may read, as mup's does
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, stand_ins[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """The experts' kernel takes fp32, and torch's rule for its shape does not."""
    groups = () if left.ndim != right.ndim else (len(left if ends is None else ends),)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


class _Meter(TorchDispatchMode):
    def __init__(self, objective: Objective, units: list[nn.Module], traffic: Traffic) -> None:
        super().__init__()
        self.live = self.flops = self.inputs = self._peak = self._at_first = 0
        self.sent, self._traffic = Counter[int](), traffic
        self.moments: list[Moment] = []
        self._modules, self._unit, self._is_backward = units, ROOT, False
        self._gradients, self._blocks = Counter[int](), set(objective.blocks)
        copies = [
            getattr(parameter, COPY) for parameter in objective.parameters() if hasattr(parameter, COPY)
        ]
        self.copies = sum(copy.nbytes for copy in copies)
        self._seen = weakref.WeakSet(x.untyped_storage() for x in (*objective.parameters(), *copies))
        self._unit_of = _unit_of(objective.model, units)
        self.units = _sizes(objective, self._unit_of, len(units))

    def listen(self, stack: ExitStack) -> None:
        for index, module in enumerate(self._modules):
            stack.enter_context(module.register_forward_pre_hook(partial(self._before, index)))
            stack.enter_context(module.register_forward_hook(partial(self._after, index)))
        for parameter in self._unit_of:
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(self.note_gradient))

    def enter(self, unit: int, is_backward: bool) -> None:
        made = self._gradients
        self.sent[self._unit] += int(self._traffic.sent)
        self._traffic.sent = 0
        gradients = made.total(), made[self._unit], made[ROOT]
        self.moments.append(Moment(self._peak, self._at_first, self._unit, self._is_backward, *gradients))
        self._unit, self._is_backward = unit, is_backward
        self._peak = self._at_first = self.live

    def note_gradient(self, parameter: nn.Parameter) -> None:
        """What becomes of it is the engine's affair, and so it is counted apart."""
        parameter.grad = None
        self.enter(self._unit, is_backward=True)
        self._gradients[self._unit_of[parameter]] += parameter.numel()
        self._peak = self._at_first = 0

    def _before(self, unit: int, module: nn.Module, inputs: Any) -> None:
        if not self._is_backward:  # or it is being recomputed
            self.inputs += sum(
                x.nbytes for x in inputs[:1] if isinstance(x, Tensor) and module in self._blocks
            )
            self.enter(unit, is_backward=False)

    def _after(self, unit: int, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        if self._is_backward:
            return
        self.enter(ROOT, is_backward=False)
        for output in tree_leaves(outputs):
            if isinstance(output, FakeTensor) and output.requires_grad:
                output.register_hook(lambda _: self.enter(unit, is_backward=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = (_grouped_product if func is _GROUPED_MM else func)(*args, **(kwargs or {}))
        if func.namespace == "prim":  # a question about a tensor
            return result
        if func is _GROUPED_MM:
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self._peak = max(self._peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size
