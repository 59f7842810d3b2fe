"""What a task declares of itself, for the code that runs before it exists, some of it without torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardtrain.config.problems import Problem


class Head(NamedTuple):
    """The kind of transformers model that a task trains."""

    auto_class: str
    mapping: str  # MODEL_{mapping}MAPPING is transformers' table of the configs that the class takes
    outputs: Literal["tokens", "classes", "embeddings"]  # the data names the classes, and they may be new
    task: str  # these two are for messages
    in_words: str
    peft_task: str | None = None
    advice: str = ""  # for a model that does not fit


@dataclass(frozen=True)
class TaskSpec:
    head: Head
    formats: tuple[str, ...]  # the values of `data.format` that feed it
    is_default: bool = False  # for those formats
    keys: tuple[str, ...] = ()  # of `task`, which have an effect only where a spec lists them
    data_keys: tuple[str, ...] = ()  # the same, of `data`
    image_head: Head | None = None  # in place of `head`, for images
    encoder_decoder_head: Head | None = None  # and for such a model
    consults: Literal["reference", "teacher"] | None = None  # a frozen model: its own start, or task.teacher
    needs_frozen_model: Callable[..., bool] = lambda task: True  # given the `task` section
    splits_sequences: bool = False  # whether it takes backend.context_parallel
    takes_built_in_models: bool = False
    rules: Callable[..., Iterable[Problem]] = lambda task, model, data: ()  # its own checks of these sections
