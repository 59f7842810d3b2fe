"""Paths become absolute, each from the folder of the file that wrote it, so a recipe runs from anywhere."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from shardtrain.config.chat_templates import STANDARD_TEMPLATES
from shardtrain.config.files.document import Document, dotted
from shardtrain.config.problems import Problem, did_you_mean, shown, warning
from shardtrain.config.schema.data import is_jinja
from shardtrain.config.schema.model import CODE_KEYS
from shardtrain.config.schema.optimizer import nested_references
from shardtrain.errors import UserError
from shardtrain.storage import as_path, is_remote, is_url
from shardtrain.storage.store import require_client

BUILT_IN_DATA = "builtin:python-stdlib"
_CHAINED_URLS = re.compile(r"\w+::.*://")
_DATASETS_ID = re.compile(r"\w[\w-]*/\w[\w-]*")

# Unlike pathlib's, these take any text: an unknown ~user, a name that is too long, a locked folder.
expand_user, exists, is_file, is_dir = os.path.expanduser, os.path.exists, os.path.isfile, os.path.isdir


class _Missing(Exception):
    """A path leads nowhere; the argument says so in words."""


def anchor_paths(document: Document) -> Iterator[Problem]:
    """Rewrite the document's paths in place, and report those that lead nowhere."""
    for key, anchor in _path_keys(document):
        written, origin = document.get(key), document.origin(key)
        if not isinstance(written, str) or origin is None:
            continue
        if not written.strip() or "\0" in written:
            yield Problem(key, f"expected a path, not {shown(written)}.")
            continue
        try:
            if anchor is not _reference and (is_url(written) or _CHAINED_URLS.match(written)):
                written = _url(written, may_be_remote=anchor in (_data, _earlier_run, _as_written, _absolute))
                document.set(key, written)
                if is_url(written):
                    continue
            anchored = anchor(written, origin.folder)
        except (_Missing, UserError) as missing:
            yield Problem(key, str(missing))
            continue
        document.set(key, anchored)
        if anchor is _earlier_run and not is_dir(anchored):
            yield warning(key, f"there is no folder {anchored}, so the run could resume, but not start.")
        if anchor is _data and _DATASETS_ID.fullmatch(anchored) and is_dir((origin.folder / written).parent):
            yield Problem(
                key, f"there is no {origin.folder / written}. For a datasets id, write hf:{written}."
            )


def any_case_extension(pattern: str) -> str:
    """A glob for `*.jpg` that also finds a camera's `*.JPG`."""
    return re.sub(r"(?<=\.)\w+$", lambda end: "".join(f"[{c.lower()}{c.upper()}]" for c in end[0]), pattern)


def _path_keys(document: Document) -> Iterator[tuple[str, Callable[[str, Path], str]]]:
    def items(key: str) -> list[str]:
        value = document.get(key)
        return [dotted(key, index) for index in range(len(value))] if isinstance(value, list) else [key]

    named = document.section("data.eval").items()
    held_out = [f"data.eval.{name}" + ".files" * isinstance(value, dict) for name, value in named]
    for files in [
        "data.train",
        *(held_out or ["data.eval"]),
        *(f"{source}.train" for source in items("data.mixture")),
    ]:
        yield from ((key, _data) for key in items(files))
    for key in (*CODE_KEYS, "data.factory", "data.collate", "optimizer.factory"):
        yield key, _reference
    for section in ("schedule", *items("callbacks")):
        yield f"{section}.factory", _reference
    yield from ((key, _reference) for key, _ in list(nested_references(document.get("optimizer"))))
    yield "model.hf", _folder_or_hub_id
    yield "model.init_from", _earlier_run
    yield "task.teacher", _folder_or_hub_id
    for key in (*items("task.rewards"), *items("task.tools")):
        yield from ((key, _reference), (f"{key}.function", _reference), (f"{key}.model", _run_or_hub_id))
    yield "data.image_processor", _folder_or_hub_id
    if document.get("data.tokenizer") != "bytes":
        yield "data.tokenizer", _folder_or_hub_id
    if (
        not is_jinja(template := str(document.get("data.chat_template")))
        and template not in STANDARD_TEMPLATES
    ):
        yield "data.chat_template", _file
    yield "data.cache_dir", _absolute
    yield "output_dir", _as_written


def _url(written: str, may_be_remote: bool) -> str:
    """Without its credentials, so that no recipe holds any. The store is not asked until it is needed."""
    if not is_url(written):
        raise _Missing("expected a path or one URL, such as s3://BUCKET/KEY.")
    if is_remote(path := as_path(written)):
        if not may_be_remote:
            raise _Missing(
                f"{path.scheme}:// is not supported here. Only data, output_dir and init_from may be URLs."
            )
        require_client(path.scheme)
    return str(path)


def _as_written(written: str, _folder: Path) -> str:
    return written


def _absolute(written: str, folder: Path) -> str:
    return os.path.normpath(folder / expand_user(written))


def _earlier_run(written: str, folder: Path) -> str:
    """Also from the working folder, as the `output_dir` that it names was. It may be yet to come, or gone."""
    beside, here = _absolute(written, folder), _absolute(written, Path.cwd())
    return here if exists(here) and not exists(beside) else beside


def _data(written: str, folder: Path) -> str:
    if written.startswith("hf:") or written == BUILT_IN_DATA:
        return written
    if written.startswith("builtin:"):
        raise _Missing(f"there is no {written}. The built-in data is {BUILT_IN_DATA}.")
    if exists(path := _absolute(written, folder)):
        return path
    if _DATASETS_ID.fullmatch(written):
        return written
    if glob.escape(written) == written:
        raise _no_such("file or folder", path)
    pattern = _absolute(written, Path(glob.escape(str(folder))))
    if not any(glob.iglob(any_case_extension(pattern), recursive=True)):  # noqa: PTH207
        raise _Missing(f"no file matches {path}.")
    return pattern


def _file(written: str, folder: Path) -> str:
    if not is_file(path := _absolute(written, folder)):
        raise _no_such("file", path)
    return path


def _reference(written: str, folder: Path) -> str:
    location, _, name = written.rpartition(":")
    if not location.endswith(".py"):
        return written
    return f"{_file(location, folder)}:{name}"


def _folder_or_hub_id(written: str, folder: Path) -> str:
    if is_dir(path := _absolute(written, folder)):
        return path
    if written.startswith((".", "/", "~")) or written.partition("@")[0].count("/") > 1:
        raise _no_such("folder", path)
    return written


def _run_or_hub_id(written: str, folder: Path) -> str:
    return run if is_dir(run := _earlier_run(written, folder)) else _folder_or_hub_id(written, folder)


def _no_such(thing: str, path: str) -> _Missing:
    folder, name = os.path.split(path)
    return _Missing(f"there is no {thing} {path}." + did_you_mean(name, glob.iglob("*", root_dir=folder)))  # noqa: PTH207
