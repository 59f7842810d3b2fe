"""The schema, for editors as JSON Schema and for people as a reference page."""

import json
from collections.abc import Container, Iterator
from typing import Any

from pydantic import TypeAdapter

from shardtrain.config.schema.base import Auto, Section, subsections
from shardtrain.config.schema.model import BUILT_IN_ARGS
from shardtrain.config.schema.optimizer import OPTIMIZERS, BaseOptimizerConfig
from shardtrain.config.schema.recipe import SECTIONS, Recipe, RunConfig
from shardtrain.config.schema.steering import CallbackConfig

Schema = dict[str, Any]

_EXTENDS = "A recipe to start from, relative to this file. This file's keys win."
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"boolean": "true or false", "integer": "whole number", "object": "mapping", "string": "text"}


def json_schema() -> Schema:
    """Nothing is required in it, since any key can come from the file that a recipe extends."""
    schema = Recipe.model_json_schema()
    definitions = schema["$defs"]
    for section in [*SECTIONS.values(), *OPTIMIZERS.values()]:
        definition = definitions[section.__name__]
        definition["properties"] = _properties(section)
        if "lr" in definition["properties"]:
            definition["properties"]["learning_rate"] = definition["properties"]["lr"]
    definitions["ModelConfig"]["allOf"] = [
        {
            "if": {"properties": {"name": {"const": name}}, "required": ["name"]},
            "then": {"properties": {"args": args.model_json_schema()}},
        }
        for name, args in BUILT_IN_ARGS.items()
    ]
    schema["properties"] = {
        "extends": {"type": "string", "description": _EXTENDS},
        **_properties(RunConfig),
        **{name: {"$ref": f"#/$defs/{section.__name__}"} for name, section in SECTIONS.items()},
        "optimizer": {"anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in OPTIMIZERS.values()]},
    }
    schema["patternProperties"] = {r"^(_|x-|\$schema)": {}}
    del schema["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def json_schema_text() -> str:
    return json.dumps(json_schema(), indent=2, ensure_ascii=False) + "\n"


def reference_page() -> str:
    lines = [
        "# Recipe reference",
        "",
        "Every key of a recipe. [recipes.md](recipes.md) explains how to write one.",
        "`shardtrain schema --markdown` generates this page from the schema.",
        *_table("## Top level", RunConfig, about=""),
        f"| `extends` | text | | {_EXTENDS} |",
        *_table("### callbacks", CallbackConfig),
    ]
    for name, section in SECTIONS.items():
        if name == "optimizer":
            about = (
                "Give `name` (default `adamw`) or `factory`. Every optimizer has these keys, besides its own."
            )
            lines += _table(f"## {name}", BaseOptimizerConfig, about)
        else:
            lines += _table(f"## {name}", section)
        for model, args in BUILT_IN_ARGS.items() if name == "model" else ():
            lines += _table(f"### model.args of {model}", args)
        for key, subsection in subsections(section).items():
            lines += _table(f"### {name}.{key}", subsection)
        for kind, options in OPTIMIZERS.items() if name == "optimizer" else ():
            lines += _table(
                f"### optimizer: {kind}", options, skip={"name", *BaseOptimizerConfig.model_fields}
            )
    return "\n".join(lines) + "\n"


def _properties(section: type[Section]) -> dict[str, Schema]:
    properties = TypeAdapter(section).json_schema()["properties"]
    for name, field in section.model_fields.items():
        properties[name].pop("title", None)
        if Auto in field.metadata:
            properties[name]["anyOf"].append({"const": "auto"})
            properties[name]["default"] = "auto"
    return properties


def _table(
    heading: str, section: type[Section], about: str | None = None, skip: Container[str] = ()
) -> Iterator[str]:
    about = section.__doc__ if about is None else about
    yield from ["", heading, "", *([about, ""] if about else [])]
    yield from ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, schema in _properties(section).items():
        if name not in skip:
            default = schema.get("default")
            shown = "" if default is None else f"`{json.dumps(default).strip(chr(34))}`"
            yield f"| `{name}` | {_type(schema)} | {shown} | {schema['description']} |"


def _type(schema: Schema) -> str:
    if "anyOf" in schema:
        return ", or ".join(_type(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum", [schema.get("const")]))
    if "$ref" in schema:
        return "mapping (see below)"
    if "prefixItems" in schema:
        return "pair of numbers"
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    bounds = " and ".join(f"{sign} {schema[bound]:g}" for bound, sign in _BOUNDS.items() if bound in schema)
    return f"{_TYPES.get(schema['type'], schema['type'])} {bounds}".strip()
