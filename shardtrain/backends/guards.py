"""Checks for what an engine would get wrong in silence."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.parallel.plan import PARTIAL, PLAN_KEY
from shardtrain.seeds import derive_seed
from shardtrain.transforms import Transform, replace_forward

ELEMENTS = 1024  # of each shard
TOLERANCE = 0.05  # a GPU's kernels need not round alike twice


class WriteGuard:
    """What a pass writes to the weights is lost on a sharded engine, and stays on one rank on the others.

    It looks at passes 1, 2, 4, 8 and so on. What it finds stays on the device until it is asked for.
    """

    def __init__(self, model: nn.Module, units: list[nn.Module], blind_to_units: bool) -> None:
        """The weights of `units` are whole only inside their calls; with `blind_to_units`, not even there."""
        self._model, self._passes, self._looking = model, 0, False
        self._written: dict[str, Tensor] = {}
        names = {parameter: name for name, parameter in model.named_parameters()}
        for unit in units:
            own = [names.pop(parameter) for parameter in unit.parameters() if parameter in names]
            if not blind_to_units:
                replace_forward(unit, Transform.WRITE_GUARD, self._guarded(unit.forward, own))
        self._outside_units = list(names.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass."""
        training = torch.is_grad_enabled()
        self._passes += training
        self._looking = training and self._passes.bit_count() == 1
        with self._comparing(self._outside_units):
            yield
        self._looking = False

    def failed_checks(self) -> Tensor | int:
        return torch.stack(list(self._written.values())).any().double() if self._written else 0

    def finding(self) -> str | None:
        for name, written in self._written.items():
            if written:
                return (
                    f"model: the forward pass or the loss writes to the parameter {name}. A sharded backend "
                    "shows them a copy, so the write would be lost. Keep it in a buffer."
                )
        return None

    def clear(self) -> None:
        self._written.clear()

    def _guarded(self, forward: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            if not self._looking:
                return forward(*arguments, **keywords)
            with self._comparing(names):
                return forward(*arguments, **keywords)

        return guarded

    @contextmanager
    def _comparing(self, names: list[str]) -> Iterator[None]:
        before = {name: self._checksum(name) for name in names if self._looking}
        yield
        for name, checksum in before.items():
            self._written[name] = (self._checksum(name) != checksum) | self._written.get(name, False)

    def _checksum(self, name: str) -> Tensor:
        return self._model.get_parameter(name).data.sum(dtype=torch.float32).nan_to_num()


class ReplicaWriteGuard(WriteGuard):
    """Where every rank has its own whole weights, a write is right if all of them make the same one."""

    def __init__(self, model: nn.Module, ranks: Group) -> None:
        super().__init__(model, [], blind_to_units=True)
        self._ranks = ranks

    def failed_checks(self) -> Tensor | int:
        if not self._written:
            return 0
        return self._results().sum() * (1 if self._ranks.index else 1 - self._ranks.size)

    def finding(self) -> str | None:
        of_ranks = self._ranks.gather(self._results().tolist() if self._written else [])
        for name, *results in zip(self._written, *of_ranks, strict=True):
            if len(set(results)) > 1:
                return (
                    f"model: the forward pass or the loss writes to the parameter {name}, and each rank "
                    "writes something else, so their copies of the model would differ. Keep it in a buffer."
                )
        return None

    def _results(self) -> Tensor:
        """The bits of each written parameter's checksum: whole numbers, which add up exactly."""
        checksums = torch.stack([self._checksum(name) for name in self._written])
        return checksums.view(torch.int32).double() * torch.stack(list(self._written.values()))


def refuse_renormalised_embeddings(model: nn.Module) -> None:
    """Each rank would rescale the rows of its own samples, in its own copy."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UserError(
                f"model: {name} has max_norm, so its forward pass writes to the parameter {name}.weight. "
                "That works only under ddp on one rank. Normalise its output instead."
            )


class Lockstep:
    """Compares what the ranks of a group did in a step, with no collective of its own.

    Sharded engines pair up the ranks' collectives by order alone, and never check that it is one order.
    """

    def __init__(self, group: Group, advice: str) -> None:
        self.events: list[str] = []
        self._group, self._advice = group, advice

    def failed_checks(self) -> int:
        """Adds up to 0 over the ranks if they all noted the same events."""
        group = self._group
        # Salted, so that two groups' differences cannot cancel. 32 bits add up exactly in a float64.
        checksum = derive_seed(group.ranks[0], "\n".join(self.events)) % 2**32
        return checksum if group.index else checksum * (1 - group.size)

    def clear(self) -> None:
        self.events.clear()

    def finding(self) -> str | None:
        first, *others = self._group.gather(self.events)
        for rank, theirs in zip(self._group.ranks[1:], others, strict=True):
            for one, other in zip_longest(first, theirs, fillvalue="does nothing"):
                if one != other:
                    return _different_paths(self._group.ranks[0], one, rank, other, self._advice)
        return None


class SameParameters:
    """For engines that abort in the backward pass if only some ranks skip a parameter.

    Every rank tells the others what it skips, and only one that skips something waits to hear from them.
    """

    def __init__(self, names: Sequence[str], group: Group, advice: str) -> None:
        self._names, self._group, self._advice = names, group, advice
        self._sent: list[dist.Work] = []

    def require(self, skipped: Collection[str]) -> None:
        group = self._group
        if group.size == 1:
            return
        # For each parameter, the first rank that uses it and the first that skips it. On the host.
        firsts = torch.full((2, len(self._names)), group.size, dtype=torch.int32)
        skips = torch.tensor([name in skipped for name in self._names] if skipped else False)
        firsts.masked_fill_(torch.stack([~skips, skips]).view(2, -1), group.index)
        work = dist.all_reduce(firsts, dist.ReduceOp.MIN, group.handle, async_op=True)
        self._sent = [earlier for earlier in self._sent if not earlier.is_completed()] + [work]
        if not skipped:
            return
        work.wait()
        for name, user, skipper in zip(self._names, *firsts.tolist(), strict=True):
            if max(user, skipper) < group.size:
                one, other = group.ranks[user], group.ranks[skipper]
                raise UserError(_different_paths(one, f"uses {name}", other, "skips it", self._advice))


def _different_paths(rank: int, event: str, other_rank: int, other_event: str, advice: str) -> str:
    return (
        f"backend: the ranks take different paths through the model: rank {rank} {event} where "
        f"rank {other_rank} {other_event}. {advice}"
    )


class SameGradients:
    """A plan takes it that the ranks along `tp` come to one gradient for a parameter that it does not name.

    That fails between a column-wise layer and its row-wise one, and some of transformers' plans miss a case.
    It looks at steps 1, 2, 4, 8 and so on. What it finds stays on the device until it is asked for.
    """

    def __init__(self, held: list[Shard], tp: Group) -> None:
        self._held, self._tp, self._steps = [shard for shard in held if len(shard.weight)], tp, 0
        self._differs: Tensor | None = None

    def compare(self) -> None:
        self._steps += 1
        if not self._held or self._steps.bit_count() > 1:
            return
        own = self._held[0].weight.new_zeros(len(self._held), ELEMENTS)
        for row, shard in zip(own, self._held, strict=True):
            if shard.grad is not None:
                row[: len(shard.grad)] = shard.grad[:ELEMENTS]
        mean = self._tp.sum_(own.clone()) / self._tp.size
        sizes = torch.linalg.vector_norm(mean, dim=1)
        noise = TOLERANCE**2 * sizes.max()  # some gradients are nothing but rounding
        self._differs = torch.linalg.vector_norm(own - mean, dim=1) > TOLERANCE * sizes + noise

    def failed_checks(self) -> Tensor | int:
        return 0 if self._differs is None else self._differs.any().double()

    def finding(self) -> str | None:
        differs = [] if self._differs is None else self._differs.tolist()
        if not any(differs):
            return None
        return (
            "backend.tensor_parallel: the ranks come to different gradients for "
            f"{self._held[differs.index(True)].name}, which the model's plan leaves whole. Use fsdp alone, "
            f"or a model.factory with a {PLAN_KEY} that has {PARTIAL} for it."
        )

    def clear(self) -> None:
        self._differs = None
