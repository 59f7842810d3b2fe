"""Keeping held-out files out of training, and telling the user which files are read."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardtrain.config.problems import counted
from shardtrain.data.preparing.files import HubDataset, Selection
from shardtrain.terminal import log

TRAINING_NAMES = {"train", "training"}
HELD_OUT_NAMES = {"dev", "eval", "test", "testing", "val", "valid", "validation"}

_FILES_NAMED = 5


def keep_apart(training: Iterable[Selection], held_out: Selection) -> None:
    """Take a file that both sides select from the side that only swept it up with others."""
    for selection in training:
        trained, evaluated = _by_target(selection), _by_target(held_out)
        shared = [target for target in trained if target in evaluated]
        swept_up = [trained[target] for target in shared if trained[target] not in selection.named]
        if len(swept_up) < len(selection.sources):
            selection.skip(swept_up, f"that {held_out.key} holds out")

        shared = [target for target in shared if trained[target] not in selection.skipped]
        swept_up = [evaluated[target] for target in shared if evaluated[target] not in held_out.named]
        if len(swept_up) < len(held_out.sources):
            held_out.skip(swept_up, f"that {selection.key} trains on")

        if both := [trained[target] for target in shared if evaluated[target] not in held_out.skipped]:
            log.warning(f"{held_out.key}: is not held out. {selection.key} also reads {_some(both)}.")


def announce(selection: Selection) -> None:
    key, paths = selection.key, selection.paths
    read = [f"hf:{source.name}" for source in selection.sources if isinstance(source, HubDataset)]
    if paths:
        read.append(f"{counted(len(paths), 'file')}: {_some(paths)}")
    log.info(f"{key}: reads {'; '.join(read)}")

    by_reason = defaultdict(list)
    for path, reason in selection.skipped.items():
        by_reason[reason].append(path)
    for reason, skipped in by_reason.items():
        log.warning(f"{key}: skips {counted(len(skipped), 'file')} {reason}: {_some(skipped)}.")


def warn_of_mixed_splits(training: Selection) -> None:
    """A downloaded dataset's folder often holds its test split beside the training one."""
    paths = [path for path in training.paths if path not in training.named]
    if not paths:
        return
    start = len(os.path.commonpath(paths))
    words = {path: set(re.findall("[a-z]+", str(path)[start:].lower())) for path in paths}
    held_out = [path for path in paths if words[path] & HELD_OUT_NAMES and not words[path] & TRAINING_NAMES]
    if held_out and any(found & TRAINING_NAMES for found in words.values()):
        log.warning(
            f"{training.key}: also trains on {_some(held_out)}. To hold that out, give it as data.eval."
        )


def _by_target(selection: Selection) -> dict[str, Path]:
    return {os.path.realpath(path): path for path in selection.paths}


def _some(paths: Sequence[Path]) -> str:
    if len(paths) == 1:
        return str(paths[0])
    folder = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    names = ", ".join(str(path.absolute().relative_to(folder)) for path in paths[:_FILES_NAMED])
    more = f" and {len(paths) - _FILES_NAMED:,} more" if len(paths) > _FILES_NAMED else ""
    return f"{names}{more} in {folder}"
