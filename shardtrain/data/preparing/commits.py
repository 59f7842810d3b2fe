"""Which commit of a hub dataset the cache holds. The hub is asked only when the dataset is read."""

from contextlib import suppress
from pathlib import Path

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.cache import cached, find
from shardtrain.data.preparing.files import HubDataset, Selection
from shardtrain.extras import require


def commit_of_dataset(name: str, revision: str | None) -> str | None:
    """None for a folder, or if the hub does not say. Loading the dataset then reports what is wrong."""
    if not Path(name).exists():
        with suppress(Exception):
            return require("huggingface_hub", "hf").dataset_info(name, revision=revision, timeout=30).sha
    return None


def keep_commits(config: DataConfig, selection: Selection, digest: str) -> None:
    """After a selection has been opened, whose samples have this `digest`."""
    for source in selection.sources:
        if isinstance(source, HubDataset) and source.commits:
            facts = {"commit": source.commits[-1]}
            cached(config, "commit", [source.name, digest], lambda _: facts)  # noqa: B023  called at once


def kept_commits(config: DataConfig, selection: Selection, digest: str) -> dict[str, str]:
    """By each dataset's name. What an earlier release prepared has none."""
    names = [source.name for source in selection.sources if isinstance(source, HubDataset)]
    return {
        name: entry.facts["commit"] for name in names if (entry := find(config, "commit", [name, digest]))
    }
