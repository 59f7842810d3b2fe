"""`shardtrain init`."""

import os
import shlex
from enum import StrEnum
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.sample_data import (
    sample_chats,
    sample_entities,
    sample_images,
    sample_pairs,
    sample_preferences,
    sample_prompts,
    sample_retrieval,
    sample_reviews,
    sample_topics,
)
from shardtrain.cli.sample_image_chats import sample_image_chats
from shardtrain.config.problems import listed
from shardtrain.errors import UserError
from shardtrain.terminal import printable


class Starter(StrEnum):
    pretrain = "pretrain"
    chat = "chat"
    lora = "lora"
    qlora = "qlora"
    dpo = "dpo"
    reward_model = "reward_model"
    grpo = "grpo"
    distill = "distill"
    classification = "classification"
    multi_label = "multi_label"
    token_classification = "token_classification"
    images = "images"
    image_chat = "image_chat"
    masked_lm = "masked_lm"
    seq2seq = "seq2seq"
    contrastive = "contrastive"
    custom = "custom"


def init(
    kind: Annotated[
        Starter, typer.Argument(case_sensitive=False, help="The kind of job.")
    ] = Starter.pretrain,
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe to write.")] = Path(
        "recipe.yaml"
    ),
) -> None:
    """Write a commented starter recipe that runs as it is. Nothing is overwritten."""
    beside = _companions(kind)
    files = {output: _starter(f"{kind}.yaml")} | {output.parent / name: data for name, data in beside.items()}
    entries = [output, *dict.fromkeys(output.parent / Path(name).parts[0] for name in beside)]
    if taken := [entry for entry in entries if os.path.lexists(entry)]:
        raise UserError(
            f"Will not overwrite {listed(taken, 'and')}. Choose a new folder: -o FOLDER/recipe.yaml."
        )
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}.") from None
    print(
        printable(
            f"Wrote {listed(entries, 'and')}. Train with:\n\n    shardtrain run {shlex.quote(str(output))}"
        )
    )


def _companions(kind: Starter) -> dict[str, bytes]:
    """The files that the starter refers to, by their paths from its folder."""
    match kind:
        case Starter.chat | Starter.lora | Starter.qlora | Starter.distill:
            return {"chats.jsonl": sample_chats()}
        case Starter.dpo | Starter.reward_model:
            return {"preferences.jsonl": sample_preferences()}
        case Starter.classification | Starter.masked_lm:
            return {"reviews.csv": sample_reviews()}
        case Starter.grpo:
            return {"prompts.jsonl": sample_prompts(), "rewards.py": _starter("rewards.py")}
        case Starter.multi_label:
            return {"topics.jsonl": sample_topics()}
        case Starter.token_classification:
            return {"entities.jsonl": sample_entities()}
        case Starter.seq2seq:
            return {"pairs.jsonl": sample_pairs()}
        case Starter.images:
            return {f"images/{name}": image for name, image in sample_images().items()}
        case Starter.image_chat:
            return sample_image_chats()
        case Starter.contrastive:
            return {"retrieval.jsonl": sample_retrieval()}
        case Starter.custom:
            return {"task.py": _starter("task.py")}
    return {}


def _starter(name: str) -> bytes:
    return resources.files(__package__).joinpath(f"starters/{name}").read_bytes()
