"""Whether saved weights suit a model: which differences are refused, and which get a warning."""

from typing import Any

from shardtrain.checkpoint.saved import SavedWeights
from shardtrain.config.schema.model import GptArgs, ModelConfig
from shardtrain.errors import UserError
from shardtrain.hf.factory import is_from_transformers
from shardtrain.hf.heads import class_parameters
from shardtrain.hf.traits import text_config
from shardtrain.terminal import log
from shardtrain.weights.blueprint import Blueprint
from shardtrain.weights.match import Match, in_words


def review_match(result: Match, model: Any, saved: SavedWeights, config: ModelConfig, as_start: bool) -> None:
    if not (details := in_words(result.missing, result.extra, result.misfits)):
        return
    is_transformers = not (config.name or config.factory)
    may_have_another_head = as_start and is_transformers and result.found and not result.misfits
    if may_have_another_head and all(_is_in_head(name, model) for name in result.missing + result.extra):
        log.warning(f"{saved.path} has another head than the model, which keeps its own:{details}")
        return
    advice = "Give the model the sizes that it was trained with"
    advice += ", or list what is to be left out in model.init_except." if as_start else "."
    raise UserError(f"The weights in {saved.path} do not fit the model:{details}\n{advice}")


def review_classes(model: Any, saved: SavedWeights, skipped: set[str], as_start: bool) -> list[int] | None:
    """A head for as many classes fits, whichever they were. Returns each class's row, if those moved."""
    before = saved.configs.get("config.json", {}).get("id2label") or {}
    if not before or not is_from_transformers(model) or "Classification" not in type(model).__name__:
        return None
    if len(before) != model.config.num_labels or skipped.intersection(class_parameters(model)):
        return None
    theirs = [str(name) for _, name in sorted((int(key), name) for key, name in before.items())]
    ours = [str(name) for _, name in sorted(model.config.id2label.items())]
    if theirs[0] == "LABEL_0" or ours == [str(label) for label in range(len(ours))]:
        return None
    rows = {name.casefold(): row for row, name in enumerate(theirs)}
    if len(rows) == len(ours) and rows.keys() == set(map(str.casefold, ours)):
        order = [rows[name.casefold()] for name in ours]
        return None if order == sorted(order) else order
    problem = f"The head in {saved.path} is for {', '.join(theirs):.200}, not {', '.join(ours):.200}."
    if not as_start:
        raise UserError(f"{problem} Use data with those classes.")
    log.warning(f"{problem} For a new one, list the head in model.init_except.")
    return None


def _is_in_head(name: str, model: Any) -> bool:
    """Outside the body that transformers' classes for the different tasks share."""
    prefix = f"{model.base_model_prefix}."
    part = name.removeprefix(prefix).partition(".")[0]
    return part == "pooler" or not (name.startswith(prefix) or hasattr(model.base_model, part))


def require_same_heads(blueprint: Blueprint, saved: SavedWeights, config: ModelConfig) -> None:
    """The number of attention heads changes what the weights mean, and none of their shapes."""
    if config.name == "gpt" and saved.settings.get("model.name") == "gpt":
        before, now = GptArgs(**saved.settings["model.args"]).heads, GptArgs(**config.args).heads
    elif not (config.name or config.factory) and "config.json" in saved.configs:
        architecture, stored = text_config(blueprint.module), saved.configs["config.json"]
        key = architecture.attribute_map.get("num_attention_heads", "num_attention_heads")
        now = getattr(architecture, key, 0)
        before = (stored.get("text_config") or stored).get(key, now)
    else:
        return
    if before != now:
        raise UserError(f"{saved.path} has {before} attention heads, and the model {now}. Set model.args.")
