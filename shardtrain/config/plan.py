"""A recipe on a number of ranks. `check-config` and `run` both get their arithmetic from here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shardtrain.config.batch import BatchSizes, resolve_batch
from shardtrain.config.checks.rules import rule_problems
from shardtrain.config.loading import draft_recipe
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.problems import InvalidConfig, Problem, counted, raise_if_fatal, warning
from shardtrain.config.ranks import Ranks
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.schema.optimizer import DeMoConfig, FactoryConfig, optimizer_kind
from shardtrain.config.schema.recipe import SECTIONS, BatchConfig, Recipe, TrainConfig
from shardtrain.config.splits import (
    describe_splits,
    replica_problems,
    resolve_replicas,
    slow_link_warnings,
    split_problems,
)
from shardtrain.errors import UserError


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    ranks: Ranks
    batch: BatchSizes
    replicas: int
    warnings: list[Problem]

    @property
    def world_size(self) -> int:
        return self.ranks.size

    @property
    def train_batch_size(self) -> int:
        return self.batch.train

    @property
    def micro_batch_size(self) -> int:
        return self.batch.micro

    @property
    def grad_accum_steps(self) -> int:
        return self.batch.accumulation

    @property
    def stage(self) -> int | None:
        return self.recipe.backend.zero_stage

    @property
    def local_gradients(self) -> bool:
        """Whether each replica keeps its own gradient, as under DeMo and DiLoCo."""
        return isinstance(self.recipe.optimizer, DeMoConfig) or self.recipe.sync.name is not None

    @cached_property
    def dims(self) -> ParallelDims:
        backend = self.recipe.backend
        tp, cp, ep = backend.tensor_parallel, backend.context_parallel, backend.expert_parallel
        dp_outer = self.replicas if self.local_gradients else 1
        dp_shard = self.world_size // tp // self.replicas if backend.is_sharded else 1
        dp_replicate, independent = self.world_size // tp // dp_outer // dp_shard, bool(self.recipe.sync.name)
        return ParallelDims(dp_outer, dp_replicate, dp_shard, tp, cp, ep, independent)

    def require_stated_replicas(self) -> None:
        """Unless a checkpoint has given them. Where they decide the result, no number of ranks may."""
        if self.local_gradients and self.recipe.backend.replicas is None and self.batch.ranks > 1:
            method = _slow_link_method(True, self.recipe.sync.name)
            raise UserError(
                f"backend.replicas: {method} trains another model for each number of replicas, so on several "
                "ranks the recipe must state it. For these ranks, add under `backend`:\n"
                f"  replicas: {self.replicas}"
            )

    def with_keys(self, section: str, **values: object) -> "Plan":
        """Resolved again with these keys of one section. The global batch and the warnings stay."""
        changed = getattr(self.recipe, section).model_copy(update=values)
        recipe = self.recipe.model_copy(update={section: changed})
        return replace(resolve(recipe, self.ranks, self.train_batch_size), warnings=self.warnings)

    def resolved_recipe(self) -> Recipe:
        """The recipe with its batch pinned. Accumulation stays auto, to absorb a change in the ranks."""
        batch = BatchConfig(
            train_batch_size=self.train_batch_size,
            micro_batch_size=self.micro_batch_size,
            uneven=self.recipe.batch.uneven or not (self.batch.even and self.batch.ramp_is_even),
            ramp=self.recipe.batch.ramp,
            dropout_per=self.recipe.batch.dropout_per,
            group_by_length=self.recipe.batch.group_by_length,
        )
        return self.recipe.model_copy(update={"batch": batch})

    def describe(self) -> list[str]:
        optimizer, schedule, train = self.recipe.optimizer, self.recipe.schedule, self.recipe.train
        name = optimizer.factory if isinstance(optimizer, FactoryConfig) else optimizer.name
        rate = "" if optimizer.lr is None else f", lr {optimizer.lr:g}"
        return aligned(
            [
                ("ranks", str(self.ranks)),
                *self.batch.describe(is_open=self.recipe.batch.micro_batch_size == "fit"),
                *([("starts from", start)] if (start := self.recipe.model.init_from) else []),
                ("backend", self._describe_backend()),
                *describe_splits(self.dims),
                ("optimizer", f"{name}{rate}, {schedule.factory or schedule.name} schedule"),
                *([("sync", str(self.recipe.sync))] if self.recipe.sync.name else []),
                (
                    "clipping",
                    f"to a global norm of {train.max_grad_norm:g}" if train.max_grad_norm else "none",
                ),
                ("length", _describe_length(train)),
            ]
        )

    def _describe_backend(self) -> str:
        backend = self.recipe.backend
        replicas = (
            f"{counted(self.replicas, 'replica')} of {counted(self.world_size // self.replicas, 'rank')}"
        )
        is_open = backend.name == "auto" and not (backend.replicas or self.local_gradients)
        parts = [
            backend.name if self.stage is None else f"{backend.name} ZeRO-{self.stage}",
            "chosen when the run starts" if is_open else replicas,
            f"precision {backend.precision}",
            backend.offload != "none" and f"offload {backend.offload}",
            backend.activation_checkpointing is True and "activation checkpointing",
            backend.activation_checkpointing == "selective" and "selective activation checkpointing",
            backend.activation_checkpointing == "offload" and "activation checkpointing with offload",
            backend.offload_embedding and "embedding on the host",
            backend.compile and "compiled",
        ]
        return ", ".join(part for part in parts if part)


def resolve(recipe: Recipe, ranks: Ranks, kept_batch_size: int | None = None) -> Plan:
    """`kept_batch_size` is a resumed checkpoint's. It holds unless the recipe states a train_batch_size."""
    method = _slow_link_method(isinstance(recipe.optimizer, DeMoConfig), recipe.sync.name)
    batch, replicas, problems = _lay_out(recipe.batch, recipe.backend, method, ranks, kept_batch_size)
    raise_if_fatal(problems)
    assert batch is not None and replicas is not None
    sections = {name: getattr(recipe, name) for name in SECTIONS}
    warnings = [problem for problem in rule_problems(sections) if not problem.fatal]
    return Plan(recipe, ranks, batch, replicas, warnings + problems)


def plan_recipe(path: Path, overrides: Sequence[str], ranks: Ranks) -> Plan:
    """Load and resolve. Every problem comes at once, with its file and line."""
    draft = draft_recipe(path, overrides)
    batch, backend = draft.sections.get("batch"), draft.sections.get("backend")
    demo = optimizer_kind(draft.document.section("optimizer")) == "demo"
    method = _slow_link_method(demo, draft.document.get("sync.name"))
    draft.problems += _lay_out(batch, backend, method, ranks, kept=None)[2]
    return replace(resolve(draft.finish(), ranks), warnings=draft.problems)


def aligned(rows: Iterable[tuple[str, str]]) -> list[str]:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    return [f"{label:<{width}}  {text}" for label, text in rows]


def _describe_length(train: TrainConfig) -> str:
    if train.epochs:
        return f"{train.epochs:,} epoch{'s' * (train.epochs != 1)}"
    return counted(train.steps, "step") if train.steps else counted(train.tokens or 0, "token")


def _slow_link_method(demo: bool, sync: object) -> str | None:
    return "DiLoCo" if sync else "DeMo" if demo else None


def _lay_out(
    batch: BatchConfig | None,
    backend: BackendConfig | None,
    method: str | None,
    ranks: Ranks,
    kept: int | None,
) -> tuple[BatchSizes | None, int | None, list[Problem]]:
    sizes, replicas = None, None
    problems = [] if backend is None else list(split_problems(backend, ranks))
    if problems:
        return sizes, replicas, problems
    if batch is not None:
        try:
            sharing = 1 if backend is None else backend.ranks_per_sample
            sizes, problems = _resolve_kept_batch(batch, ranks.size // sharing, sharing, kept)
        except InvalidConfig as invalid:
            problems += invalid.errors
    if backend is not None:
        try:
            replicas = resolve_replicas(backend, method is not None, ranks)
            problems += replica_problems(backend, ranks, replicas, method is not None)
            problems += slow_link_warnings(method, replicas, ranks, sizes) if method else ()
        except InvalidConfig as invalid:
            problems += invalid.errors
    return sizes, replicas, problems


def _resolve_kept_batch(
    batch: BatchConfig, ranks: int, sharing: int, kept: int | None
) -> tuple[BatchSizes, list[Problem]]:
    sizes = resolve_batch(batch, ranks, sharing=sharing)
    notes = []
    if kept is not None and batch.train_batch_size is None and sizes.train != kept:
        implied = sizes.train
        sizes = resolve_batch(
            BatchConfig(train_batch_size=kept, micro_batch_size=sizes.micro, uneven=True, ramp=batch.ramp),
            ranks,
            sharing=sharing,
        )
        split = "" if sizes.even else ", split unevenly"
        message = f"keeping the checkpoint's {kept}{split}; on {sizes.takers} the recipe gives {implied}."
        notes.append(warning("batch.train_batch_size", message))
    elif batch.grad_accum_steps not in (None, sizes.accumulation):
        message = (
            f"micro-batches of {sizes.micro} cover the uneven batch in {sizes.accumulation}, which is used."
        )
        notes.append(warning("batch.grad_accum_steps", message))
    return sizes, notes
