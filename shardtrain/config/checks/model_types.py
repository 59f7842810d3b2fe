"""The model types of the installed transformers, read from its source: importing it would import torch."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_ENTRY = re.compile(r'"([\w.-]+)"[,:]\s*"\w+Config"')


@cache
def model_types() -> set[str]:
    """Empty where they cannot be found. Building the model checks its type in any case."""
    package = find_spec("transformers")
    if package is None or package.origin is None:
        return set()
    tables = (Path(package.origin).parent / "models" / "auto").glob("*.py")
    return {name for table in tables for name in _ENTRY.findall(table.read_text(encoding="utf-8"))}
