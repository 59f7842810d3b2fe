"""Trying a user's optimizer on small stand-ins for the model's tensors, to learn how it may be run.

One instance that steps all of them is the reference. It is compared with an instance for each tensor, with
instances for flat pieces, and with one that takes up its state halfway.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_leaves

from shardtrain.config.schema.optimizer import AdamW8bitConfig, FactoryConfig, Needs, OptimizerConfig
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.seeds import drawing_apart, seed_pass
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import DrewRandomNumbers, LocalOptimizer
from shardtrain.update.methods import Method, Shape
from shardtrain.update.users.solo import alone
from shardtrain.update.users.state import SortedState

MOST_TENSORS = 10
MOST_ELEMENTS, LONGEST_SIDE = 2**14, 512  # above the sizes from which optimizers factor or quantize
# Of the gradient in each step. Its norm crosses any likely threshold for clipping.
SCALES = (1e-3, 2e-3, 1e-3, 1e-2, 1e-4, 1e-2, 1.0, 1e-2, 1e-3, 1e-1, 1e-2, 1e-2)
IDLE_STEP, RESUMED_STEP = 3, 6
ROUNDING = 1e-5  # as a share of how far a tensor has moved


@dataclass(frozen=True)
class OptimizerTraits:
    needs: Needs
    note: str  # for the log
    unresumable: str | None = None
    has_evaluation_weights: bool = False


def settle_method(
    method: Method,
    config: OptimizerConfig,
    shapes: Mapping[str, Shape],
    options: Mapping[str, Options],
    device: torch.device,
    ranks: Group | None = None,
) -> tuple[Method, OptimizerTraits | None]:
    """The method with what it needs. Of `ranks`, which all call this, the first makes the trial.

    Raises `UserError` if a stated `needs` would give another result than one process does. A trial can prove
    that an optimizer needs more, but never that it needs less: it may look at a whole tensor only every
    hundredth step. So `elements` is never chosen, only suggested.
    """
    if not isinstance(config, FactoryConfig | AdamW8bitConfig):
        return method, None

    def find() -> OptimizerTraits:
        trial = _Trial(method, _stand_ins(shapes, options), options, device)
        with alone(), drawing_apart(device, 0, 0), torch.compiler.set_stance("force_eager"):
            try:
                return trial.judge(config.needs)
            except _Inconclusive as reason:
                return OptimizerTraits(config.needs or "model", f"a trial on small tensors failed: {reason}")

    found = find() if ranks is None else ranks.from_first(find)
    return replace(method, needs=found.needs), found


class _Inconclusive(Exception):
    pass


class _Attempt:
    """Instances of the optimizer that share the stand-ins between them, as ranks would."""

    def __init__(self, trial: "_Trial", needs: Needs, weights: Mapping[str, Tensor]) -> None:
        self._trial, method = trial, replace(trial.method, needs=needs)
        self.weights = {name: weight.clone() for name, weight in weights.items()}
        shards = []
        for name, weight in self.weights.items():
            length = weight.numel()
            cuts = sorted({0, length // 3, length}) if needs == "elements" else (0, length)
            shards += [Shard(name, weight.shape, a, weight.view(-1)[a:b]) for a, b in pairwise(cuts)]
        shares = [shards] if needs == "model" else [[shard] for shard in shards]
        self.instances = [LocalOptimizer(method, share, trial.options) for share in shares]

    def run(self, steps: range, nudge: float = 1.0) -> "_Attempt":
        for step in steps:
            seed_pass(self._trial.device, 0, step, offset=-1)
            for local in self.instances:
                grads = [self._trial.gradient(shard, step, nudge) for shard in local.shards]
                pairs = zip(grads, local.parameters, strict=True)
                local.step([grad if grad is None else grad.view_as(p) for grad, p in pairs])
        return self

    def states(self) -> list[SortedState]:
        """Copies in which, as in a checkpoint, no two tensors share memory."""
        states = [local.export_users_state() for local in self.instances]
        leaves = tree_leaves([vars(state) for state in states])
        return copy.deepcopy(states, {id(leaf): leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)})


class _Trial:
    def __init__(
        self,
        method: Method,
        shapes: Mapping[str, Shape],
        options: Mapping[str, Options],
        device: torch.device,
    ) -> None:
        self.method, self.options, self.device = method, dict(options), device
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device)

        self._first = {name: 0.02 * draw(*shape) for name, shape in shapes.items()}
        # A drift that all steps share, since some optimizers adapt only to gradients that agree.
        self._grads = {
            name: (draw(prod(shape)) + 0.5 * draw(len(SCALES), prod(shape))) * 2.0 ** (index % 4)
            for index, (name, shape) in enumerate(shapes.items())
        }
        self._idle = list(shapes)[-1] if len(shapes) > 1 else None
        self._steps = range(len(SCALES))

    def gradient(self, shard: Shard, step: int, nudge: float) -> Tensor | None:
        if shard.name == self._idle and step == IDLE_STEP:
            return None
        return self._grads[shard.name][step, shard.start : shard.stop] * (SCALES[step] * nudge)

    def judge(self, stated: Needs | None) -> OptimizerTraits:
        reference = self._reference()
        needs: Needs = stated or "tensors"
        note = "as stated" if stated else "found by trial"
        if stated in ("elements", "tensors") and (fault := self._fault(needs, reference, is_stated=True)):
            enough = "model" if self._fault("tensors", reference, is_stated=True) else "tensors"
            raise UserError(
                f"optimizer.needs: with `{stated}`, {self.method.name} would not train as it does in one "
                f"process: {fault}. Remove the key, or set it to {enough}."
            )
        if stated is None and (fault := self._fault("tensors", reference, is_stated=False)):
            needs, note = "model", f"{note}: {fault}"
        unresumable = self._why_unresumable(needs)
        if stated is None and unresumable and needs != "model" and not self._why_unresumable("model"):
            needs, note, unresumable = "model", f"{note}: its state cannot be divided by tensor", None
        if stated is None and needs == "tensors" and not self._fault("elements", reference, is_stated=False):
            note += "; if it always treats each element alone, `needs: elements` is quicker"
        before = {name: weight.clone() for name, weight in reference.weights.items()}
        reference.instances[0].set_mode("eval")
        return OptimizerTraits(needs, note, unresumable, self._gap(reference.weights, before) > 0)

    def _reference(self) -> _Attempt:
        try:
            attempt = _Attempt(self, "model", self._first)
        except ShardtrainError as error:
            raise _Inconclusive(error) from None
        if not all(map(torch.equal, attempt.weights.values(), self._first.values())):
            raise UserError(
                f"optimizer.factory: {self.method.name} changes the weights as it is built, which it would "
                "do again at every resume. Make that change in model.factory."
            )
        if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in attempt.instances[0].parameters):
            raise UserError(
                f"optimizer.factory: {self.method.name} works in backward hooks, where a gradient "
                "is not yet that of the whole batch. Only optimizers that work in step() are supported."
            )
        try:
            attempt.run(self._steps)
        except ShardtrainError as error:
            if self._idle is None:
                raise _Inconclusive(error) from None
            self._idle = None  # it may not allow for an unused parameter, and the model may have none
            return self._reference()
        if not all(weight.isfinite().all() for weight in attempt.weights.values()):
            raise _Inconclusive("its weights were not finite")
        return attempt

    def _fault(self, needs: Needs, reference: _Attempt, is_stated: bool) -> str | None:
        """Why `needs` is too little. A value that the user has stated gets the benefit of any doubt."""
        # This also spares a preconditioner the matrix that it would build for one long, flat piece.
        if needs == "elements" and (shape := _shape_of_odd_state(reference)):
            return f"its state has a tensor of shape {shape}, which cannot be cut as the weights are"
        shown = "flat pieces of tensors" if needs == "elements" else "some of the tensors"
        try:
            attempt = _Attempt(self, needs, self._first).run(self._steps)
        except DrewRandomNumbers:
            return "it draws random numbers"
        except ShardtrainError as error:
            return f"given only {shown}, it fails ({str(error).partition(' raised ')[2] or error})"
        gap, allowed = self._gap(attempt.weights, reference.weights), ROUNDING
        if gap > allowed and is_stated:  # batched kernels round otherwise, which some methods amplify
            nudged = _Attempt(self, "model", self._first).run(self._steps, nudge=1 + 2e-7)
            allowed += 10 * self._gap(nudged.weights, reference.weights)
        if gap > allowed:
            return f"given only {shown}, it takes other steps"
        if not is_stated and needs == "tensors":
            with suppress(ShardtrainError):  # state that cannot be read is reported by the trial of a resume
                if key := _pooled(attempt.states(), reference.states()[0]):
                    return f"its {key} depends on which tensors it is given"
        return None

    def _why_unresumable(self, needs: Needs) -> str | None:
        try:
            unbroken = _Attempt(self, needs, self._first).run(self._steps[:RESUMED_STEP])
            states = unbroken.states()
            resumed = _Attempt(self, "model" if needs == "tensors" else needs, unbroken.weights)
            if needs == "tensors":  # as on another layout
                by_parameter = {name: own for state in states for name, own in state.by_parameter.items()}
                states = [SortedState(by_parameter, states[0].shared)]
            for local, state in zip(resumed.instances, states, strict=True):
                local.import_users_state(SortedState(state.by_parameter, states[0].shared))
            rest = self._steps[RESUMED_STEP:]
            gap = self._gap(resumed.run(rest).weights, unbroken.run(rest).weights)
        except (ShardtrainError, TypeError, RuntimeError, copy.Error) as error:
            return f"a trial of a resume failed ({str(error).partition(' raised ')[2] or error})"
        if needs == "tensors":  # batched kernels may round otherwise, with or without a resume
            in_one = _Attempt(self, "model", self._first).run(self._steps)
            gap -= 10 * self._gap(in_one.weights, unbroken.weights)
        if gap > ROUNDING:
            return "a trial took other steps after a resume, so it keeps more than its state and attributes"
        return None

    def _gap(self, weights: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> float:
        """The largest over the tensors, as a share of how far the reference has moved."""
        gaps = []
        for name, expected in reference.items():
            apart = (weights[name] - expected).norm().nan_to_num(inf).item()
            moved, last_bits = (expected - self._first[name]).norm().item(), 1e-7 * expected.norm().item()
            gaps.append(apart / (moved or 1e-30) if apart > last_bits else 0.0)
        return max(gaps)


def _stand_ins(shapes: Mapping[str, Shape], options: Mapping[str, Options]) -> dict[str, Shape]:
    """The largest and the smallest tensor of each order in each group, shrunk, in the model's order."""
    kinds: dict[tuple[int, str], list[str]] = {}
    for name in sorted(options, key=lambda name: prod(shapes[name])):
        kinds.setdefault((len(shapes[name]), repr(options[name])), []).append(name)
    chosen = [alike[end] for end in (-1, 0) for alike in kinds.values()]
    chosen = list(dict.fromkeys(chosen))[:MOST_TENSORS]
    return {name: _shrunk(shapes[name]) for name in options if name in chosen}


def _shrunk(shape: Shape) -> Shape:
    sides = list(shape)
    while prod(sides) > MOST_ELEMENTS or max(sides, default=0) > LONGEST_SIDE:
        sides[sides.index(max(sides))] = 1 << (max(sides) - 1).bit_length() - 1  # the power of two below
    return sides


def _shape_of_odd_state(attempt: _Attempt) -> list[int] | None:
    """Of a tensor that has neither one value for each weight, nor a single one."""
    with suppress(ShardtrainError):
        for name, own in attempt.instances[0].export_users_state().by_parameter.items():
            for tensor in (leaf for leaf in tree_leaves(own) if isinstance(leaf, Tensor)):
                if tensor.numel() > 1 and tensor.shape != attempt.weights[name].shape:
                    return list(tensor.shape)
    return None


def _pooled(states: list[SortedState], whole: SortedState) -> str | None:
    """A key under which one of several instances has another value than a single instance has."""
    for state in states:
        pairs: list[Any] = [(own, whole.by_parameter[name]) for name, own in state.by_parameter.items()]
        for own, expected in (*pairs, (state.shared, whole.shared)):
            theirs = dict(tree_flatten_with_path(expected)[0])
            for path, value in tree_flatten_with_path(own)[0]:
                if path in theirs and not _is_close(value, theirs[path]):
                    keys = (getattr(step, "key", None) for step in reversed(path))
                    return next((key for key in keys if isinstance(key, str)), "state")
    return None


def _is_close(value: Any, other: Any) -> bool:
    if not isinstance(value, Tensor | int | float) or not isinstance(other, Tensor | int | float):
        return True
    value, other = (torch.as_tensor(each, dtype=torch.float64).nan_to_num() for each in (value, other))
    return value.shape == other.shape and bool((value - other).norm() <= ROUNDING * other.norm())
