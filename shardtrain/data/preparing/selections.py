"""Keeping held-out files out of training, and telling the user which files are read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from shardtrain.config.problems import counted
from shardtrain.data.preparing.files import HubDataset, Selection, kind_of
from shardtrain.data.preparing.rows import ROW_SUFFIXES
from shardtrain.terminal import log

TRAINING_NAMES = {"train", "training"}
HELD_OUT_NAMES = {"dev", "eval", "test", "testing", "val", "valid", "validation"}

_DATASET_SUFFIXES = (*ROW_SUFFIXES, ".bin", ".npy")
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


def leave_out_other_splits(training: Selection, held_out: Selection | None) -> None:
    """A downloaded dataset's folder often holds its test split beside the training one."""
    paths = [path for path in training.paths if path not in training.named]
    in_folder = defaultdict(set)  # the words of each name that says "train"
    for part in {part for path in paths for part in (path, *path.parents)}:
        if (words := _words(part)) & TRAINING_NAMES:
            in_folder[part.parent].add(words - TRAINING_NAMES)

    def is_held_out(part: Path, kind: str) -> bool:
        if part.parent not in in_folder or (words := _words(part)) & TRAINING_NAMES:
            return False
        # Among documents, blood_test.txt is no split of train_robbery.txt, nor is test.py of train.py.
        is_twin = kind == ".txt" and words - HELD_OUT_NAMES in in_folder[part.parent]
        return bool(words & HELD_OUT_NAMES) and (kind in _DATASET_SUFFIXES or is_twin)

    others = [p for p in paths if any(is_held_out(part, kind_of(p)) for part in (p, *p.parents))]
    training.skip(others, "named as a held-out split, which data.eval can name")
    if held_out:
        evaluated = _by_target(held_out)
        training.skip((p for p in others if p.resolve() in evaluated), f"that {held_out.key} holds out")


def _words(path: Path) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path.name).lower()))


def _by_target(selection: Selection) -> dict[Path, Path]:
    return {path.resolve(): path for path in selection.paths}


def _some(paths: Sequence[Path]) -> str:
    if len(paths) == 1:
        return str(paths[0])
    levels = zip(*(path.absolute().parent.parts for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    first = paths[0].absolute()
    names = ", ".join(
        str(Path(*path.absolute().parts[shared:]) if shared else path) for path in paths[:_FILES_NAMED]
    )
    more = f" and {len(paths) - _FILES_NAMED:,} more" if len(paths) > _FILES_NAMED else ""
    return f"{names}{more}" + (f" in {first.parents[-shared]}" if shared else "")  # they may be in two stores
