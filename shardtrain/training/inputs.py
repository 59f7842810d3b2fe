"""A recipe's data and weightless model, opened before any engine starts. No other rank is needed."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from shardtrain.checkpoint.manifest import AdapterRecord, Manifest, ModelRecord
from shardtrain.checkpoint.saved import open_saved
from shardtrain.config.plan import Plan
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import task_spec
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.data.formats.base import ModelTraits
from shardtrain.data.grouped_feed import feed_for
from shardtrain.data.loading.text_alone import is_text_alone
from shardtrain.data.opening import open_data
from shardtrain.data.order.ramp import Ramp
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.sentence import retrieval_prompts
from shardtrain.hf.token_limits import architecture_of, declared_context, vocabulary_of
from shardtrain.models.build import build_blueprint
from shardtrain.models.reference_model import with_frozen_model
from shardtrain.tasks import TASK_CLASSES
from shardtrain.training.init_from.start import Start
from shardtrain.training.resuming.data import saved_position
from shardtrain.weights.blueprint import Blueprint


def open_recipe_data(recipe: Recipe) -> Data:
    """Without a `seq_len`, rows stay whole as far as the model can take them."""
    model, config, inherited, context = recipe.model, recipe.data, None, None
    if config.stated_seq_len is None:
        context = (inherited := _context_of_start(model)) or declared_context(model)
    architecture = architecture_of(model) if config.format == "labelled" else None
    embeds = task_spec(recipe.task_name).head.outputs == "embeddings"
    traits = ModelTraits(
        context=context,
        counts_end_tokens=getattr(architecture, "is_encoder_decoder", False),
        prompts=retrieval_prompts(model) if embeds else ("", ""),
    )
    reader = TASK_CLASSES[recipe.task_name].readers.get(config.format or "")
    data = open_data(config, model, recipe.task, seed=recipe.seed, traits=traits, reader=reader)
    return replace(data, seq_len=inherited) if inherited else data


def _context_of_start(model: ModelConfig) -> int | None:
    """A `gpt` that is given no context is as long as the data, or as the weights that it starts from."""
    if model.name == "gpt" and model.init_from and not model.args.get("context"):
        with suppress(UserError, KeyError):  # loading them says what is wrong
            return open_saved(Path(model.init_from)).tensors["positions.weight"].shape[0]
    return None


def open_task(
    recipe: Recipe, shapes_only: bool = False, start: Start | None = None
) -> tuple[Data, Blueprint]:
    data = open_recipe_data(recipe)
    shape, start = shape_of(data, recipe), start or Start(recipe.model)

    def build() -> Blueprint:
        resumed = start.resumed_shapes
        blueprint = build_blueprint(recipe.model, shape, recipe.seed, shapes_only, resumed, start.ranks)
        return blueprint if shapes_only else start.apply(blueprint)

    blueprint = with_frozen_model(recipe, shape, build, shapes_only)
    return data.within_vocabulary(vocabulary_of(blueprint.module) if data.is_probed else None), blueprint


def shape_of(data: Data, recipe: Recipe) -> DataShape:
    files = data.files_format
    special_tokens = files.special_tokens if files else {}
    tokenizer = recipe.data.tokenizer or recipe.model.source or ("bytes" if data.tokenized else None)
    chats_in_bytes = data.tokenizer if tokenizer == "bytes" and not special_tokens else None
    return DataShape(
        data.seq_len,
        data.vocab_size,
        data.largest_token,
        tuple(data.classes or ()),
        tokenizer,
        chats_in_bytes.chat_template if chats_in_bytes else None,
        stop_tokens=data.stop_tokens,
        added_tokens=data.tokenizer.new_ids if data.tokenizer else (),
        task=recipe.task_name,
        regression=files.regression if files else bool(recipe.task.regression),
        multi_label=bool(files and files.multi_label),
        special_tokens=special_tokens,
        images=recipe.data.format == "images",
        image_size=files.image_size if files else None,
        chats_have_images=data.has_images,
        is_text_alone=partial(is_text_alone, data, recipe.seed),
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
    layout = replace(layout, independent=plan.dims.independent, by_length=bool(recipe.batch.group_by_length))
    feed = feed_for(data, recipe.data, layout, seed=recipe.seed, device=device, epochs=recipe.train.epochs)
    if resumed is not None:
        feed.resume(saved_position(resumed))
    steps = feed.last_step(recipe.train)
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
