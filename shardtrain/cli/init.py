"""`shardtrain init`."""

import os
import shlex
from collections.abc import Callable
from enum import StrEnum
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli import sample_data
from shardtrain.cli.sample_image_chats import sample_image_chats
from shardtrain.config.problems import listed
from shardtrain.errors import UserError
from shardtrain.terminal import printable


def _starter(name: str) -> bytes:
    return resources.files(__package__).joinpath(f"starters/{name}").read_bytes()


# For each starter, the files that it refers to, by their paths from its folder.
_COMPANIONS: dict[str, Callable[[], dict[str, bytes]]] = {
    "pretrain": dict,
    "chat": lambda: {"chats.jsonl": sample_data.sample_chats()},
    "lora": lambda: {"chats.jsonl": sample_data.sample_chats()},
    "qlora": lambda: {"chats.jsonl": sample_data.sample_chats()},
    "dpo": lambda: {"preferences.jsonl": sample_data.sample_preferences()},
    "reward_model": lambda: {"preferences.jsonl": sample_data.sample_preferences()},
    "grpo": lambda: {"prompts.jsonl": sample_data.sample_prompts(), "rewards.py": _starter("rewards.py")},
    "distill": lambda: {"chats.jsonl": sample_data.sample_chats()},
    "classification": lambda: {"reviews.csv": sample_data.sample_reviews()},
    "multi_label": lambda: {"topics.jsonl": sample_data.sample_topics()},
    "token_classification": lambda: {"entities.jsonl": sample_data.sample_entities()},
    "images": lambda: {f"images/{name}": image for name, image in sample_data.sample_images().items()},
    "image_chat": sample_image_chats,
    "masked_lm": lambda: {"reviews.csv": sample_data.sample_reviews()},
    "seq2seq": lambda: {"pairs.jsonl": sample_data.sample_pairs()},
    "contrastive": lambda: {"retrieval.jsonl": sample_data.sample_retrieval()},
    "custom": lambda: {"task.py": _starter("task.py")},
}
Starter = StrEnum("Starter", list(_COMPANIONS))  # type: ignore[misc]


def init(
    kind: Annotated[Starter, typer.Argument(case_sensitive=False, help="The kind of job.")] = Starter[
        "pretrain"
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe to write.")] = Path(
        "recipe.yaml"
    ),
) -> None:
    """Write a commented starter recipe that runs as it is. Nothing is overwritten."""
    beside = _COMPANIONS[kind]()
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
