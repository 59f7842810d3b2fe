"""The user's code and the files that it is given, which a recipe names but does not hold."""

import ast
import hashlib
import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.format import MANIFEST
from shardtrain.config.files.document import leaves
from shardtrain.config.schema.model import CODE_KEYS
from shardtrain.config.schema.recipe import Recipe
from shardtrain.terminal import log

_CODE = (*CODE_KEYS, "data.factory", "data.collate", "optimizer.factory")
_PATHS = ("model.hf", "model.args.", "data.args.", "optimizer.args.")
_HASHED_BYTES = 2**24  # at each end of a file


class Sources:
    """A resume names a change in them and goes on, since users also fix typos."""

    def __init__(self, recipe: Recipe) -> None:
        self._fingerprints: dict[str, str] = {}
        settings = dict(leaves(recipe.model_dump(mode="json")))
        code = [*(settings[key] for key in _CODE if settings.get(key)), *recipe.steering_code().values()]
        for location in dict.fromkeys(reference.rpartition(":")[0] for reference in code):
            self._fingerprints |= _code_beside(location)
        for key, value in settings.items():
            if key.startswith(_PATHS) and isinstance(value, str) and value and os.path.exists(value):  # noqa: PTH110
                self._fingerprints[f"what {key} names"] = _of_path(Path(value))
        if (start := recipe.model.init_from) and Path(start).is_dir():
            self._fingerprints["the weights in model.init_from"] = _of_weights(Path(start))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._fingerprints)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, found in self._fingerprints.items() if state.get(name, found) != found]:
            log.warning(
                f"Changed since the checkpoint: {', '.join(changed)}. Its weights were trained before that; "
                "--resume never starts again."
            )


def _code_beside(location: str) -> dict[str, str]:
    """The file or module, and what has been imported from its folder. Installed packages are left out."""
    file = location if location.endswith(".py") else getattr(sys.modules.get(location), "__file__", None)
    if file is None or _is_installed(file):
        return {}
    folder = Path(file).parent
    files = {
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if isinstance(module, ModuleType)
    }
    return {
        f"the code in {Path(path).relative_to(folder)}": _of_code(Path(path))
        for path in sorted(path for path in files if isinstance(path, str))
        if path.startswith(f"{folder}{os.sep}") and path.endswith(".py") and not _is_installed(path)
    }


def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith(
        (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))
    )


def _of_code(path: Path) -> str:
    """Comments and layout do not count."""
    try:
        return _of_source(path.read_bytes())
    except (OSError, SyntaxError):  # it is being edited
        return ""


@cache
def _of_source(source: bytes) -> str:
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()


def _of_weights(source: Path) -> str:
    """By their content, since an earlier stage is trained again in the same place."""
    folder = source / "final" if (source / "final").is_dir() else locate_checkpoint(source)
    return _of_path(max([*folder.glob(MANIFEST)] or folder.glob("*.safetensors"), default=folder))


def _of_path(path: Path) -> str:
    """A file by its content, so that it may move; a folder by its place."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return str(path.absolute())
    with path.open("rb") as file:
        digest, size = hashlib.sha256(file.read(_HASHED_BYTES)), path.stat().st_size
        file.seek(max(file.tell(), size - _HASHED_BYTES))
        digest.update(file.read())
    return f"{size} {digest.hexdigest()}"
