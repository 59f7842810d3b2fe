"""Everything that a run is made of, built from its plan."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from shardtrain.backends.base import Backend
from shardtrain.backends.build import build_backend, build_frozen_backend
from shardtrain.backends.other_weights import computing_with
from shardtrain.checkpoint.manifest import ModelRecord
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan
from shardtrain.config.schema.task import consulted_model
from shardtrain.data.feed import Feed
from shardtrain.data.sources import Data
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import World
from shardtrain.hf.traits import is_unaltered
from shardtrain.models.buffers import StepBuffers
from shardtrain.preflight.evaluation_mode import check_evaluation_mode
from shardtrain.preflight.harness import enforce
from shardtrain.preflight.tensor_parallel import check_split_tensors
from shardtrain.reporting.throughput import TokenFlops
from shardtrain.tasks import choose_task
from shardtrain.tasks.custom import UsersScores
from shardtrain.training.first_step import BatchCut
from shardtrain.training.health import Health
from shardtrain.training.inputs import describe_model, open_feed
from shardtrain.update.groups import Options, group_options
from shardtrain.update.updater import Updater
from shardtrain.weights.blueprint import Blueprint


@dataclass(frozen=True)
class Job:
    plan: Plan
    world: World
    data: Data
    feed: Feed
    steps: int | None  # None: until a stream's epochs end
    blueprint: Blueprint
    record: ModelRecord
    options: dict[str, Options]
    token_flops: TokenFlops
    backend: Backend
    frozen_backend: Backend | None  # of a reference or a teacher
    updater: Updater
    buffers: StepBuffers
    cut: BatchCut
    health: Health
    resumed: Checkpoint | None
    users_scores: UsersScores | None
    metric_names: list[str] = field(default_factory=list)  # that the steps have had so far

    @property
    def resumed_step(self) -> int:
        return 0 if self.resumed is None else self.resumed.manifest.progress.step

    @property
    def shared_shards(self) -> list[Shard]:
        """The weights that the run stands for, which all replicas agree on."""
        return self.updater.agreement.shared_shards(self.backend.shards)

    def adopt_weights(self) -> None:
        """Between two steps: train on from what has been written to the backend's shards."""
        self.backend.refresh()
        self.updater.reload_weights()

    def with_shared_weights(self) -> AbstractContextManager[None]:
        pairs = zip(self.shared_shards, self.backend.shards, strict=True)
        others = {shared.name: shared.weight for shared, own in pairs if shared is not own}
        others |= self.updater.evaluation_weights()
        return computing_with(self.backend, others) if others else nullcontext()


def build_job(
    plan: Plan, world: World, data: Data, blueprint: Blueprint, resumed: Checkpoint | None = None
) -> Job:
    recipe = plan.recipe
    feed, steps = open_feed(plan, data, world.rank, world.device, resumed.manifest if resumed else None)
    # These read the parameters' true shapes, which an engine is about to hide.
    record = describe_model(blueprint)
    options = group_options(blueprint.module, recipe.optimizer)
    token_flops = TokenFlops.of(
        blueprint, is_own_reference=consulted_model(recipe.task_name, recipe.task) == "reference"
    )

    task, cut = choose_task(recipe, blueprint.module, blueprint.frozen), BatchCut(plan.batch)
    task.prepare(plan, data)

    brings_code = recipe.model.trust_remote_code and not is_unaltered(blueprint.module)
    if plan.dims.tp > 1 and (recipe.model.factory or recipe.model.has_own_loss or brings_code):
        enforce(check_split_tensors(task, blueprint, data, recipe.backend, Mesh.of(world, plan.dims)))

    if data.eval is not None or recipe.data.format == "prompts":
        enforce(world.everyone.from_first(lambda: check_evaluation_mode(blueprint)))

    frozen_backend = build_frozen_backend(plan, task.frozen, world) if task.frozen else None
    backend = build_backend(plan, blueprint, task, world)
    blueprint.forget_weights()
    expected = plan.train_batch_size * ((task.counts_tokens and data.tokens_per_sample) or 1)
    dtype = backend.objective.dtype
    updater = Updater(backend.shards, options, backend.mesh, dtype, recipe, expected, blueprint.attributes)
    buffers = StepBuffers(blueprint.module, backend.mesh.in_step)
    most_skipped = 0 if plan.dims.independent else recipe.train.max_skipped_steps  # a sync judges those
    health = Health(updater.agreement.shared_shards(backend.shards), updater.loss_scale, most_skipped, world)
    return Job(
        plan=plan,
        world=world,
        data=data,
        feed=feed,
        steps=steps,
        blueprint=blueprint,
        record=record,
        options=options,
        token_flops=token_flops,
        backend=backend,
        frozen_backend=frozen_backend,
        updater=updater,
        buffers=buffers,
        cut=cut,
        health=health,
        resumed=resumed,
        users_scores=UsersScores.of(recipe.model, blueprint.module),
    )
