"""Which of the user's own Python files a run depends on, and their digests."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_RUN_BY_US = ("shardtrain", "torch", "transformers", "deepspeed")


class _Code(NamedTuple):
    digest: str
    imports: list[tuple[int, str]]


def users_code(references: Iterable[str], observers: Iterable[str]) -> dict[str, str]:
    """The digests of the referenced files and of all that they import, apart from installed packages.

    `observers`, such as callbacks, do not decide the weights, and nor does what only they import.
    """
    of_observers = {path for file in _files_of(observers) for path in _imported_by(file)}
    digests = {}
    for file in _files_of(references):
        # What was imported by a computed name shows only among the loaded modules.
        beside = {path for path in _loaded_files() if path.is_relative_to(file.parent)} - of_observers
        for path, module in (dict.fromkeys(beside, "") | _imported_by(file)).items():
            name = path.relative_to(file.parent) if path.is_relative_to(file.parent) else module
            digests[f"the code in {name}"] = code_digest(path)
    return dict(sorted(digests.items()))


def code_digest(path: Path) -> str:
    """Comments and layout do not count."""
    return _read(path).digest


def _files_of(references: Iterable[str]) -> Iterator[Path]:
    for location in dict.fromkeys(reference.rpartition(":")[0] for reference in references):
        yield from filter(_is_users, [Path(location)] if location.endswith(".py") else _places_of(location))


def _places_of(module: str) -> Iterator[Path]:
    """Nothing is imported: an optimizer's package could take hold of the job's process group."""
    package, *inner = module.split(".")
    with suppress(ImportError, ValueError):  # which loading it will report
        if (spec := importlib.util.find_spec(package)) is None:
            return
        if not inner:
            yield Path(spec.origin or "")
        for folder in (spec.submodule_search_locations or ()) if inner else ():
            yield from (Path(f"{Path(folder, *inner)}.py"), Path(folder, *inner, "__init__.py"))


def _imported_by(first: Path) -> dict[Path, str]:
    """Directly or not, with the modules' names. It reads the source, so an import in a function counts."""
    found, unread = {first: first.stem}, [first]
    while unread:
        file = unread.pop()
        for level, name in _read(file).imports:
            folder = file.parents[min(level, len(file.parents)) - 1] if level else first.parent
            place = folder.joinpath(*name.split("."))
            paths = [Path(f"{place}.py"), place / "__init__.py"]
            if not level:
                loaded = _file_of(sys.modules.get(name))
                paths = [Path(loaded)] if loaded else [*paths, *_places_of(name)]
            for path in paths:
                if path not in found and _is_users(path):
                    found[path] = f"{path.parent.name}/{path.name}" if level else name
                    unread.append(path)
    return found


def _imports_in(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Each name that may be a module, after its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None)
            for alias in node.names:
                parts = (f"{package}.{alias.name}" if package else alias.name).split(".")
                for length in range(1, len(parts) + 1):
                    yield getattr(node, "level", 0), ".".join(parts[:length])


def _read(path: Path) -> _Code:
    try:
        return _parsed(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # it is being edited
        return _parsed(b"")


@cache
def _parsed(source: bytes) -> _Code:
    tree = ast.parse(source)
    return _Code(hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), list(_imports_in(tree)))


def _loaded_files() -> Iterator[Path]:
    # Nearly all of the thousands are installed, and a `Path` is slow to make.
    files = (file for file in map(_file_of, list(sys.modules.values())) if "/site-packages/" not in file)
    return filter(_is_users, map(Path, files))


def _file_of(module: object) -> str:
    """Not by `getattr`, on which a lazy module imports."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else ""


def _is_users(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return (
        path.suffix == ".py"
        and not is_installed
        and not str(path).startswith(_libraries(tuple(sys.path)))
        and path.is_file()
    )


@cache
def _libraries(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Packages outside site-packages that are not the user's: from `pip --target`, or a checkout of torch."""
    folders = [Path(sysconfig.get_path("stdlib"))]
    for spec in map(importlib.util.find_spec, _RUN_BY_US):
        folders += map(Path, (spec and spec.submodule_search_locations) or ())
    for entry in (entry for entry in search_path if not entry.endswith("-packages")):
        for record in Path(entry).absolute().glob("*.dist-info/RECORD"):
            tops = {line.partition("/")[0] for line in record.read_text(errors="replace").splitlines()}
            folders += (record.parents[1] / top for top in tops if top.isidentifier())
    return tuple(f"{folder}/" for folder in folders)
