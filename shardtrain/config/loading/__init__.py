"""From a file and overrides to a `Recipe`, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.config.checks.kinds import kind_problems, own_formats
from shardtrain.config.checks.rules import rule_problems
from shardtrain.config.checks.validation import unknown_key, validate
from shardtrain.config.files.document import Document
from shardtrain.config.files.yaml_io import dump_yaml
from shardtrain.config.loading.environment import fill_from_environment
from shardtrain.config.loading.layers import stack_layers
from shardtrain.config.loading.paths import anchor_paths
from shardtrain.config.problems import Problem, did_you_mean, listed, raise_if_fatal, shown
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.optimizer import OPTIMIZERS, optimizer_kind
from shardtrain.config.schema.recipe import SECTIONS, Recipe, RunConfig
from shardtrain.redaction import with_placeholders


@dataclass
class Draft:
    """As much of a recipe as is valid, so that later checks can add their problems to the same report."""

    document: Document
    sections: dict[str, Any]  # the valid ones, by name
    problems: list[Problem]

    def finish(self) -> Recipe:
        self.problems = self.document.locate(self.problems)
        raise_if_fatal(self.problems)
        return Recipe.model_validate(self.document.values | self.sections)


def dump_recipe(recipe: Recipe) -> str:
    """YAML that loads back to an equal recipe from any folder, given its secrets in the environment.

    It spells out defaults, which may change.
    """
    values = with_placeholders(recipe.model_dump(exclude_none=True))
    if recipe.backend.name == "auto":  # a key that is spelt out would no longer be chosen
        values["backend"] = recipe.backend.model_dump(exclude_none=True, exclude_unset=True)
    if recipe.schedule.factory:
        del values["schedule"]["name"]
    if recipe.schedule.warmup_ratio is not None:
        del values["schedule"]["warmup_steps"]
    if "token_dtype" not in recipe.data.model_fields_set:  # a file's header may differ from the default
        del values["data"]["token_dtype"]
    kind = {key: value for key, value in values["optimizer"].items() if key in ("name", "factory")}
    return dump_yaml(values | {"optimizer": kind | values["optimizer"]})


def draft_recipe(path: Path, overrides: Sequence[str], content: Document | None = None) -> Draft:
    """`content` stands in for what the file holds."""
    document, problems = stack_layers(path, overrides, content)
    document.values.setdefault("output_dir", f"runs/{path.stem}")
    _default_format(document)
    problems += fill_from_environment(document)
    problems += anchor_paths(document)
    problems += _top_level_problems(document)
    sections = {}
    for name in SECTIONS:
        section, found = _validate_section(document, name)
        problems += found
        if section is not None:
            sections[name] = section
    return Draft(document, sections, [*problems, *kind_problems(document), *rule_problems(sections)])


def _default_format(document: Document) -> None:
    """Where every source of a mixture has its own format, the section has the first one's."""
    sources = document.get("data.mixture")
    if isinstance(sources, list) and sources and all(formats := own_formats(document)[: len(sources)]):
        document.section("data").setdefault("format", formats[0])


def _top_level_problems(document: Document) -> list[Problem]:
    known = ["extends", *Recipe.model_fields]
    scalars = {name: value for name, value in document.values.items() if name in RunConfig.model_fields}
    problems = validate(RunConfig, scalars, "")[1]
    for name in document.values:
        if name == "extends":
            problems.append(Problem(name, "works only in a file."))
        elif "." in name:
            problems.append(Problem(name, "a dotted key works only on the command line. In a file, nest it."))
        elif name not in known:
            problems.append(unknown_key(name, known))
    return problems


def _validate_section(document: Document, name: str) -> tuple[Section | None, list[Problem]]:
    if name not in document.values and Recipe.model_fields[name].is_required():
        return None, [Problem(name, f"is missing. {SECTIONS[name].__doc__}")]
    values = document.values.get(name, {})
    if name != "optimizer":
        return validate(SECTIONS[name], values, name)
    if (kind := optimizer_kind(values)) not in OPTIMIZERS or (kind == "factory" and "factory" not in values):
        names = [kind for kind in OPTIMIZERS if kind != "factory"]
        message = f"expected {listed(names)}, not {shown(values['name'])}.{did_you_mean(kind, names)}"
        return None, [Problem("optimizer.name", f"{message}\nFor any other, use factory: torch.optim:NAME.")]
    if {"lr", "learning_rate"} <= document.section(name).keys():
        return None, [Problem("optimizer.learning_rate", "is another spelling of lr. Keep one of the two.")]
    return validate(OPTIMIZERS[kind], values, name)
