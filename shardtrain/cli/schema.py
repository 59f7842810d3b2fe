"""`shardtrain schema`."""

from typing import Annotated

import typer

from shardtrain.config.schema.reference import json_schema_text, reference_page


def schema(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference page instead.")] = False,
) -> None:
    """Print the JSON Schema of a recipe, for completion in an editor."""
    print(reference_page() if markdown else json_schema_text(), end="")
