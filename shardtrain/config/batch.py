"""train_batch_size = micro_batch_size × grad_accum_steps × ranks, from any subset."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import gcd

from shardtrain.config.files.document import refusal
from shardtrain.config.problems import counted, nearest_multiples
from shardtrain.config.schema.recipe import BatchConfig

Names = tuple[str, str, str]
RECIPE_KEYS = ("batch.train_batch_size", "batch.micro_batch_size", "batch.grad_accum_steps")


@dataclass(frozen=True)
class BatchSizes:
    train: int
    micro: int
    accumulation: int
    ranks: int  # that take samples of their own: a group that shares them counts as one
    given: BatchConfig
    sharing: int = 1  # ranks in such a group

    @property
    def takers(self) -> str:
        if self.sharing == 1:
            return counted(self.ranks, "rank")
        return f"{counted(self.ranks, 'group')} of {self.sharing} ranks"

    @property
    def even(self) -> bool:
        return self.train == self.micro * self.accumulation * self.ranks

    @property
    def ramp_is_even(self) -> bool:
        return all(stage.train_batch_size % (self.micro * self.ranks) == 0 for stage in self.given.ramp)

    @property
    def by_key(self) -> dict[str, int]:
        """Every size that a step may have."""
        stages = enumerate(stage.train_batch_size for stage in self.given.ramp)
        return {f"batch.ramp.{n}.train_batch_size": size for n, size in stages} | {RECIPE_KEYS[0]: self.train}

    def describe(self, names: Names = RECIPE_KEYS, is_open: bool = False) -> list[tuple[str, str]]:
        """`is_open`: the micro-batch is yet to be fitted."""
        given, taker = self.given, "rank" if self.sharing == 1 else "group of ranks"
        meanings = (
            (self.train, given.train_batch_size, "sample", "in one optimizer step, over all ranks"),
            (self.micro, given.micro_batch_size, "sample", f"in one forward pass, on one {taker}"),
            (self.accumulation, given.grad_accum_steps, "forward pass", "on each rank, in one step"),
        )
        rows = [
            (
                name.removeprefix("batch."),
                f"{counted(size, unit)} {words}{'' if size == stated else ' (derived)'}",
            )
            for name, (size, stated, unit, words) in zip(names, meanings, strict=True)
        ]
        product = f"{self.micro} × {self.accumulation} × {self.takers}"
        short = f"uneven: {self.train} < {product}, so the last passes are short or empty"
        rows.append(("", f"{self.train} = {product}" if self.even else short))
        if is_open:
            fitted = f"as many samples as fit in one forward pass, up to {self.micro}"
            rows[1:] = [("micro_batch_size", fitted)]
        last_steps = accumulate(stage.steps for stage in given.ramp)
        stages = (
            f"{s.train_batch_size} up to step {last}" for s, last in zip(given.ramp, last_steps, strict=True)
        )
        return rows + ([("ramp", f"{', '.join(stages)}, then {self.train}")] if given.ramp else [])


def resolve_batch(given: BatchConfig, ranks: int, names: Names = RECIPE_KEYS, sharing: int = 1) -> BatchSizes:
    """`names` are the three keys as the user's file spells them."""
    if given.micro_batch_size == "fit" and (given.train_batch_size is None or given.grad_accum_steps):
        message = f"`fit` needs {names[0]}, which it never changes, and no {names[2]}, which follows from it."
        raise refusal(None, message, names[1])
    sizes = _resolve_size(given, ranks, names, sharing)
    is_micro_free = given.stated_micro_batch is None and given.grad_accum_steps is None
    for index, stage in enumerate(given.ramp):
        micro = None if is_micro_free else sizes.micro
        alone = BatchConfig(
            train_batch_size=stage.train_batch_size, micro_batch_size=micro, uneven=given.uneven
        )
        _resolve_size(alone, ranks, names, sharing, key=f"batch.ramp.{index}.train_batch_size")
    common = gcd(sizes.train, *(stage.train_batch_size for stage in given.ramp))
    if is_micro_free and ranks > 1 and common % ranks == 0:  # so that no rank idles in the ramp
        return replace(sizes, micro=common // ranks, accumulation=sizes.train // common)
    return sizes


def _resolve_size(given: BatchConfig, ranks: int, names: Names, sharing: int, key: str = "") -> BatchSizes:
    train, micro, accumulation = given.train_batch_size, given.stated_micro_batch, given.grad_accum_steps
    if train is None:
        if micro is None:
            raise refusal(None, f"is missing. Give it, or {names[1]}, or both.", names[0])
        return BatchSizes(
            micro * (accumulation or 1) * ranks, micro, accumulation or 1, ranks, given, sharing
        )
    size = micro or _ceil_div(train, ranks * (accumulation or 1))
    sizes = BatchSizes(train, size, _ceil_div(train, size * ranks), ranks, given, sharing)
    as_given = accumulation in (None, sizes.accumulation)
    if (sizes.even and as_given) or (given.uneven and (as_given or micro is None)):
        return sizes
    raise refusal(None, _why_not(sizes, names), key or names[0])


def _why_not(sizes: BatchSizes, names: Names) -> str:
    train, ranks = sizes.train, sizes.ranks
    micro, accumulation = sizes.given.stated_micro_batch, sizes.given.grad_accum_steps
    unit = ranks * (micro or 1) * (accumulation or 1)
    if micro and accumulation:
        fixes = [f"Use {unit}"]
        if sizes.even or sizes.given.uneven:
            fixes.append(f"set {names[2]} to {sizes.accumulation}")
        if train % (micro * accumulation) == 0:
            fixes.append(f"run on {counted(train // (micro * accumulation) * sizes.sharing, 'rank')}")
        product = f"{micro} × {accumulation} × {sizes.takers}"
        return (
            f"{train} is not micro-batch × accumulation × ranks, which is {product}.\n{', or '.join(fixes)}."
        )
    how = f" in micro-batches of {micro}" if micro else f" in {accumulation} passes" if accumulation else ""
    uneven = ", or set batch.uneven: true" if names == RECIPE_KEYS else ""
    return f"{train} cannot be split over {sizes.takers}{how}.\nUse {nearest_multiples(train, unit)}{uneven}."


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
