"""Everything that a run is made of, built from its plan."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from shardtrain.backends.base import Backend
from shardtrain.backends.build import build_backend
from shardtrain.backends.other_weights import computing_with
from shardtrain.backends.split.probe import require_sound_plan
from shardtrain.checkpoint.manifest import AdapterRecord, Manifest, ModelRecord
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.data.order.ramp import Ramp
from shardtrain.data.sources import Data, open_data
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.models.blueprint import Blueprint
from shardtrain.models.build import build_blueprint
from shardtrain.models.data_shape import DataShape
from shardtrain.models.frozen import with_frozen_model
from shardtrain.reporting.throughput import flops_per_token
from shardtrain.tasks import choose_task
from shardtrain.tasks.custom import UsersScores
from shardtrain.tasks.known_models import is_unaltered
from shardtrain.tasks.whole_batch import WholeBatchTask
from shardtrain.training.cut.buffers import StepBuffers
from shardtrain.training.cut.experiment import why_the_cut_matters
from shardtrain.training.cut.watch import BatchCut, follows_from_ranks
from shardtrain.training.health import Health
from shardtrain.training.resuming.identity import BATCH_SIZE, RAMP
from shardtrain.training.resuming.sources import Sources
from shardtrain.training.stages.start import Start
from shardtrain.update.groups import Options, group_options
from shardtrain.update.updater import Updater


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
    token_flops: int
    backend: Backend
    updater: Updater
    buffers: StepBuffers
    cut: BatchCut
    health: Health
    sources: Sources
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
        return computing_with(self.backend, others) if others else nullcontext()


def open_task(
    recipe: Recipe, shapes_only: bool = False, start: Start | None = None
) -> tuple[Data, Blueprint]:
    """The data and the weightless model: all that needs no other rank."""
    data = open_data(recipe.data, recipe.model, recipe.task, seed=recipe.seed)
    shape, start = shape_of(data, recipe), start or Start(recipe.model)

    def build() -> Blueprint:
        blueprint = build_blueprint(recipe.model, shape, recipe.seed, shapes_only)
        return blueprint if shapes_only else start.apply(blueprint)

    return data, with_frozen_model(recipe, shape, build, shapes_only)


def shape_of(data: Data, recipe: Recipe) -> DataShape:
    files = data.files_format
    special_tokens = files.special_tokens if files else {}
    tokenizer = recipe.data.tokenizer or recipe.model.hf or ("bytes" if data.tokenized else None)
    chats_in_bytes = data.tokenizer if tokenizer == "bytes" and not special_tokens else None
    return DataShape(
        recipe.data.seq_len,
        data.vocab_size,
        data.largest_token,
        tuple(data.classes or ()),
        tokenizer,
        chats_in_bytes.chat_template if chats_in_bytes else None,
        stop_tokens=data.stop_tokens,
        task=recipe.task_name,
        regression=files.regression if files else bool(recipe.task.regression),
        special_tokens=special_tokens,
        images=recipe.data.format == "images",
        image_size=files.image_size if files else None,
    )


def open_feed(
    plan: Plan, data: Data, rank: int, device: torch.device, resumed: Manifest | None = None
) -> tuple[Feed, int | None]:
    """A rank's batches, and how many steps the run has."""
    recipe, batch = plan.recipe, plan.batch
    ramp = Ramp.of(map(dict, recipe.batch.ramp))
    layout = BatchLayout(
        batch.train, batch.micro, rank // batch.sharing, batch.ranks, plan.dims.dp_outer, batch.sharing, ramp
    )
    layout = replace(layout, independent=plan.dims.independent)
    feed = Feed(data, recipe.data, layout, seed=recipe.seed, device=device, epochs=recipe.train.epochs)
    if resumed is not None:
        step, saved = resumed.progress.step, resumed.identity
        size = Ramp.of(saved.get(RAMP, [])).size_at(step, saved[BATCH_SIZE])
        feed.resume(step, resumed.progress.data_position, size)
    steps = recipe.train.steps
    if recipe.train.epochs is not None and feed.order is not None:
        steps = feed.order.last_step_of(recipe.train.epochs)
    if steps is None and recipe.schedule.name != "constant":
        raise UserError(
            f"schedule.name: {recipe.schedule.name} must know its end, and a stream has no length. "
            "Give train.steps."
        )
    if steps is None and recipe.sync.name is not None:
        raise UserError("sync: the last step ends with a sync, and a stream has no length. Give train.steps.")
    return feed, steps


def describe_model(blueprint: Blueprint) -> ModelRecord:
    model = blueprint.module
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    every_name = model.named_parameters(remove_duplicate=False)
    return ModelRecord(
        shapes={name: list(parameter.shape) for name, parameter in model.named_parameters()},
        aliases={
            alias: names[id(parameter)] for alias, parameter in every_name if alias != names[id(parameter)]
        },
        adapters={name: AdapterRecord(**vars(adapter)) for name, adapter in blueprint.adapters.items()},
        base=blueprint.base,
    )


def build_job(
    plan: Plan, world: World, data: Data, blueprint: Blueprint, resumed: Checkpoint | None = None
) -> Job:
    recipe = plan.recipe
    feed, steps = open_feed(plan, data, world.rank, world.device, resumed.manifest if resumed else None)
    # These read the parameters' true shapes, which an engine is about to hide.
    record = describe_model(blueprint)
    options = group_options(blueprint.module, recipe.optimizer)
    token_flops = flops_per_token(blueprint, recipe.data.seq_len)

    task, cut = choose_task(recipe, blueprint.module, blueprint.frozen), BatchCut(plan.batch)
    if isinstance(task, WholeBatchTask):
        task.batch_size = plan.train_batch_size
    has_users_code = recipe.model.factory or recipe.model.has_own_loss or recipe.data.collate
    if world.is_first and follows_from_ranks(plan.batch) and has_users_code:
        cut.note_experiment(why_the_cut_matters(blueprint, task, data))

    brings_code = recipe.model.trust_remote_code and not is_unaltered(blueprint.module)
    if plan.dims.tp > 1 and (recipe.model.factory or recipe.model.has_own_loss or brings_code):
        require_sound_plan(task, blueprint, data, recipe.backend, Mesh.of(world, plan.dims))

    backend = build_backend(plan, blueprint, task, world)
    blueprint.forget_weights()
    updater = Updater(
        backend.shards,
        options,
        backend.mesh,
        backend.objective.dtype,
        optimizer=recipe.optimizer,
        backend=recipe.backend,
        sync=recipe.sync,
        max_grad_norm=recipe.train.max_grad_norm,
        expected_count=plan.train_batch_size * ((task.counts_tokens and data.tokens_per_sample) or 1),
    )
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
        updater=updater,
        buffers=buffers,
        cut=cut,
        health=health,
        sources=Sources(recipe),
        resumed=resumed,
        users_scores=UsersScores.of(recipe.model, blueprint.module),
    )
