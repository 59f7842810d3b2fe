"""A recipe and its overrides as Python values, turned into what the command line takes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardtrain.config.files.document import MAX_DEPTH, Document, dotted, leaves
from shardtrain.config.files.yaml_io import dump_yaml
from shardtrain.config.loading import draft_recipe
from shardtrain.config.loading.environment import overrides_with_placeholders
from shardtrain.config.problems import Origin
from shardtrain.errors import UserError
from shardtrain.redaction import with_placeholders
from shardtrain.storage import as_path
from shardtrain.terminal import log

_MAPPING = Path("recipe")  # stands for a file in the working folder, in messages and for relative paths
_IN_A_FILE = "Ranks are processes of their own. Put the code in a file, and name it as 'task.py:NAME'."


def as_arguments(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str],
    scratch: Path,
) -> tuple[list[str], dict[str, str], Path]:
    """The arguments, the variables that carry their secrets, and the `output_dir`.

    The recipe's own mistakes are raised here, before a rank starts.
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={dump_yaml(_plain(value, key))}" for key, value in overrides.items()]
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(recipe, Mapping):
        draft = draft_recipe(_MAPPING, overrides, Document(_plain(recipe, ""), {"": Origin(_MAPPING)}))
    else:
        draft = draft_recipe(Path(recipe), overrides)
    for key, value in leaves(draft.document.values):
        if isinstance(value, str) and value.startswith("__main__:"):
            raise UserError(f"{key}: {value} is in the calling script or notebook. {_IN_A_FILE}")
    resolved = draft.finish()
    output_dir = as_path(resolved.output_dir).expanduser().absolute()
    secrets: dict[str, str] = {}
    if not isinstance(recipe, Mapping):
        return [os.fspath(recipe), *overrides_with_placeholders(overrides, secrets)], secrets, output_dir
    stated = with_placeholders(draft.document.values, secrets)  # without defaults, which a resume may replace
    (file := scratch / "recipe.yaml").write_text(dump_yaml(stated), encoding="utf-8")
    repeated = {(problem.key, problem.message) for problem in draft_recipe(file, []).problems}
    for problem in draft.problems:
        if (problem.key, problem.message) not in repeated:  # by the run
            log.warning(problem)
    return [str(file)], secrets, output_dir


def _plain(value: Any, key: str) -> Any:
    """A copy that YAML can hold. Paths become text, and NumPy's numbers Python's."""
    if key.count(".") > MAX_DEPTH:
        raise UserError(f"{key:.60}: is nested too deeply.")
    if isinstance(value, Mapping):
        return {str(name): _plain(inner, dotted(key, name)) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, dotted(key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _plain(value.tolist(), key)
    raise UserError(f"{key}: a recipe holds plain values, not a {type(value).__name__}. {_IN_A_FILE}")
