"""The user's tools, described as chat templates expect them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.factories import load_factory


class Tool(NamedTuple):
    function: Callable[..., Any]
    schema: dict[str, Any]


def load_tools(references: Sequence[str]) -> dict[str, Tool]:
    """By the names that the model calls them by."""
    tools = {}
    for index, reference in enumerate(references):
        function = load_factory(reference, key := f"task.tools.{index}")
        describe = require("transformers.utils", "hf").get_json_schema
        try:
            schema = describe(function)
        except Exception as error:  # its own kinds have no common base
            raise UserError(
                f"{key}: {reference} needs type hints, and a docstring that describes each argument under "
                f"`Args:`. {error}"
            ) from None
        if (name := schema["function"]["name"]) in tools:
            raise UserError(f"{key}: there is another tool named {name}. Rename one.")
        tools[name] = Tool(function, schema)
    return tools
