"""Rules for the `data` section: mixtures, held-out sets, masked documents, and a length in tokens."""

import re
from collections.abc import Iterator

from shardtrain.config.problems import Problem, listed, warning
from shardtrain.config.schema.data import (
    DEFAULT_SEQ_LEN,
    FORMAT_KEYS,
    NAME,
    NEXT_TOKEN_FORMATS,
    DataConfig,
    HeldOutSet,
    MixtureSource,
    OwnFormat,
)
from shardtrain.config.schema.recipe import TrainConfig
from shardtrain.config.schema.task import TaskConfig, default_task, task_spec
from shardtrain.metric_names import EMA_PREFIX, HELD_OUT


def data_problems(
    data: DataConfig, task: TaskConfig | None = None, train: TrainConfig | None = None
) -> Iterator[Problem]:
    for name in ("seq_len", "tokenizer") if data.format == "images" else ():
        if getattr(data, name) not in (None, DEFAULT_SEQ_LEN):  # the recipe.yaml of a run has the default
            yield Problem(f"data.{name}", f"has no effect on {data.format}. Remove it.")
    if train and train.eval_every and data.lacks_held_out:
        message = "there is no held-out data to evaluate on. Give data.eval or data.eval_fraction."
        yield warning("train.eval_every", message)
    sets = data.eval if isinstance(data.eval, dict) else {}
    for name in sets:
        if not re.fullmatch(NAME, name) or f"{HELD_OUT}{name}_".startswith(EMA_PREFIX):
            yield Problem(f"data.eval.{name}", "a set's name is letters, digits, _ and -, and is not ema.")
    if data.mixture:
        yield from _mixture(data.mixture)
    if task and data.format:
        parts: dict[str, OwnFormat] = {f"data.mixture.{i}": each for i, each in enumerate(data.mixture or [])}
        parts |= {f"data.eval.{name}": each for name, each in sets.items() if isinstance(each, HeldOutSet)}
        yield from _formats(data, parts, task.name or default_task(data.format))
    if data.eos_token_id is not None and not data.mask_documents:
        yield Problem(
            "data.eos_token_id", "has an effect only with data.mask_documents. Set that, or remove it."
        )
    if train and train.tokens:
        if data.factory and not data.seq_len:
            yield Problem("train.tokens", "needs the tokens in a sample of data.factory. Give data.seq_len.")
        elif data.format in ("images", "prompts"):
            yield Problem("train.tokens", f"cannot be counted in {data.format}. Give train.steps or epochs.")


def _mixture(sources: list[MixtureSource]) -> Iterator[Problem]:
    for step in sorted({step for source in sources for step in source.weights}):
        if not any(source.weight_at(step) for source in sources):
            yield Problem("data.mixture", f"at step {step}, no source has a weight above 0.")
            break
    names = [source.name for source in sources]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            yield Problem(f"data.mixture.{index}.name", f"another source is called {name}.")


def _formats(data: DataConfig, parts: dict[str, OwnFormat], task: str | None) -> Iterator[Problem]:
    spec = task_spec(task)
    predicts_next_tokens = set(NEXT_TOKEN_FORMATS) <= set(spec.formats)
    if data.mask_documents and not predicts_next_tokens:
        yield Problem("data.mask_documents", f"is for predicting the next token, not for {task}. Remove it.")
    for key, part in parts.items():
        own = part.format or data.format or ""
        if own != data.format and not (
            predicts_next_tokens and {own, data.format} <= set(NEXT_TOKEN_FORMATS)
        ):
            message = f"only {listed(NEXT_TOKEN_FORMATS, 'and')} can be mixed, for predicting the next token."
            yield Problem(f"{key}.format", f"is {own} beside {data.format}, and {message}")
        for name in ("text_field", "token_dtype"):
            if getattr(part, name) and name not in FORMAT_KEYS.get(own, ()):
                yield Problem(f"{key}.{name}", f"has no effect on {own}. Remove it.")
    if len(data.formats) > 1 and data.collate:
        yield Problem(
            "data.collate", "would be given samples of several formats. Use one, or a data.factory."
        )
