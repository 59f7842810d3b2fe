"""The blueprints of models that a task consults: DPO's reference, and a teacher."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import consulted_model
from shardtrain.distributed.shard import even_range
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.internals import LORA_UP, is_in_adapter
from shardtrain.hf.token_limits import context_of, vocabulary_of
from shardtrain.hub import load_tokenizer
from shardtrain.models.build import build_blueprint
from shardtrain.seeds import derive_seed
from shardtrain.weights.blueprint import Blueprint

_ELEMENTS_AT_ONCE = 2**22


def with_frozen_model(
    recipe: Recipe, data: DataShape, build: Callable[[], Blueprint], shapes_only: bool
) -> Blueprint:
    """`build` gives the trained model with its starting weights, which a resume later replaces."""
    blueprint, consults = build(), consulted_model(recipe.task_name, recipe.task)
    if consults == "teacher":
        frozen = _teacher(recipe, data, blueprint.module, shapes_only)
    elif consults == "reference" and not recipe.model.has_own_loss and not _starts_as_its_base(blueprint):
        frozen = build()
    else:
        return blueprint
    frozen.module.requires_grad_(False).eval()
    return replace(blueprint, frozen=replace(frozen, carried=dict))


def fingerprint(blueprint: Blueprint, readers: Group) -> str:
    """Of every weight. Each rank reads a share, and the sums of their bits add up alike on any number."""
    sums = torch.zeros(len(blueprint.shapes), dtype=torch.int64)
    for index, (name, shape) in enumerate(blueprint.shapes.items()):
        first, last = even_range(shape.numel(), readers.index, readers.size)
        for start in range(first, last, _ELEMENTS_AT_ONCE):
            values = blueprint.read_range(name, start, min(start + _ELEMENTS_AT_ONCE, last))
            sums[index] += values.contiguous().view(torch.int32).sum()
    totals = [sum(shares) for shares in zip(*readers.gather(sums.tolist()), strict=True)]
    return f"{derive_seed(0, repr(totals)):016x}"


def _starts_as_its_base(blueprint: Blueprint) -> bool:
    """Whether it stays the starting model when its adapters are off. Not if an embedding grew, and trains."""
    trained = [name for name, parameter in blueprint.module.named_parameters() if parameter.requires_grad]
    if not blueprint.adapters or not all(map(is_in_adapter, trained)):
        return False
    return not any(blueprint.read_weight(name).any() for name in blueprint.shapes if LORA_UP in name)


def _teacher(recipe: Recipe, data: DataShape, student: Any, shapes_only: bool) -> Blueprint:
    source, trusted = recipe.task.teacher, recipe.model.trust_remote_code
    assert source is not None
    config = ModelConfig(hf=source, trust_remote_code=trusted, discard=["*"])  # only its logits count
    try:  # told nothing of the tokens, its embeddings do not grow to suit them
        teacher = build_blueprint(
            config, replace(data, largest_token=None, added_tokens=()), recipe.seed, shapes_only
        )
        if not shapes_only or Path(source).is_dir():  # its files are opened by the first read
            teacher.read_range(next(iter(teacher.shapes)), 0, 0)
    except UserError as error:
        problem = str(error).removeprefix("model.hf: ").partition(" Set model.")[0]
        raise UserError(f"task.teacher: {problem}") from error

    _require_same_vocabulary(source, vocabulary_of(teacher.module), vocabulary_of(student), data, trusted)
    context = context_of(teacher.module)
    if data.largest_token is not None and data.seq_len > (context or data.seq_len):
        raise UserError(f"data.seq_len: the teacher takes at most {context} tokens, not {data.seq_len}.")
    return teacher


def _require_same_vocabulary(
    source: str, rows: int | None, own_rows: int | None, data: DataShape, trusted: bool
) -> None:
    theirs, ours = _tokens(source, trusted), _tokens(data.tokenizer, trusted)
    if odd := [index for index in ours.keys() & theirs.keys() if theirs[index] != ours[index]]:
        raise UserError(
            f"task.teacher: {source} has another vocabulary than the data's tokenizer: token {min(odd)} is "
            f"{theirs[min(odd)]!r} there, and {ours[min(odd)]!r} here. Use a teacher of the model's family."
        )
    if theirs and data.tokenizer == "bytes" and len(theirs) > 256:
        raise UserError(
            f"task.teacher: {source} has a vocabulary of its own, and the data is read as bytes. "
            f"Set data.tokenizer: {source}."
        )
    # Models of one family pad their vocabularies to different sizes, which only tokenizers can show.
    if own_rows not in (None, rows) and not (theirs and ours):
        raise UserError(
            f"task.teacher: {source} has a vocabulary of {rows:,}, and the model one of {own_rows:,}. "
            "Use a teacher with the model's tokenizer."
        )
    if rows and data.largest_token is not None and data.largest_token >= rows:
        raise UserError(
            f"task.teacher: token {data.largest_token} of the data is beyond the vocabulary of {source}, "
            f"which has {rows:,}. Use a teacher with the model's tokenizer."
        )


def _tokens(source: str | None, trust_remote_code: bool) -> dict[int, str]:
    """A tokenizer's tokens by their ids. Nothing for bytes, and for a model that comes without one."""
    if source is None or source == "bytes":
        return {}
    try:
        tokenizer = load_tokenizer(source, trust_remote_code)
    except Exception:  # `tokenizers` raises plain Exceptions
        return {}
    # A fine-tuned model often renames spare special tokens. With no files, there are no others.
    added = tokenizer.get_added_vocab()
    return {index: token for token, index in tokenizer.get_vocab().items() if token not in added}
