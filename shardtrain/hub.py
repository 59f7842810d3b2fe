"""Asking the Hugging Face hub once for a node, not once for every rank."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from shardtrain.extras import require


def split_revision(source: str) -> tuple[str, str | None]:
    """`ID@REVISION` names a branch, a tag or a commit of a hub id. A folder has none."""
    name, _, revision = source.partition("@")
    return (source, None) if Path(source).is_absolute() or Path(source).is_dir() else (name, revision or None)


@contextmanager
def hub_turn(name: str, what: str) -> Iterator[bool]:
    """Yields `local_files_only`, for loading `what` of a hub id or a folder inside the block.

    The first process to arrive asks the hub while the others wait. They then read its cache, since an answer
    that came after they started is as good as their own. No rank has to take part.
    """
    constants = require("huggingface_hub.constants", "hf")
    if Path(name).is_dir() or constants.HF_HUB_OFFLINE:
        yield constants.HF_HUB_OFFLINE
        return
    key = hashlib.sha256(repr((name, what)).encode()).hexdigest()[:16]
    answered = Path(constants.HF_HUB_CACHE, ".locks", "shardtrain", key)
    lock = FileLock(f"{answered}.lock")
    try:
        answered.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError:  # a cache that someone else fills
        yield False
        return
    try:
        if not answered.exists() or answered.stat().st_mtime < psutil.Process().create_time():
            yield False
            answered.unlink(missing_ok=True)  # another user's file cannot be touched
            answered.touch()
            return
    finally:
        lock.release()
    yield True


def load_tokenizer(source: str, trust_remote_code: bool) -> Any:
    name, revision = split_revision(source)
    with hub_turn(source, "tokenizer") as local_files_only:
        return require("transformers", "hf").AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code, local_files_only=local_files_only
        )
