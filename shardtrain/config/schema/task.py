"""The `task` section."""

from typing import Annotated, Literal

from pydantic import Field

from shardtrain.config.schema.base import AnyCase, Fraction, Number, Positive, Section

Name = Literal["causal_lm", "masked_lm", "seq2seq", "classification", "dpo", "distill", "contrastive"]

# The tasks that each format can feed. The first is its default.
FORMAT_TASKS: dict[str, tuple[Name, ...]] = {
    "text": ("causal_lm", "masked_lm", "distill"),
    "chat": ("causal_lm", "distill"),
    "tokens": ("causal_lm", "distill"),
    "images": ("classification",),
    "labelled": ("classification",),
    "pairs": ("seq2seq", "contrastive"),
    "preferences": ("dpo",),
}

# The keys that have an effect in only some tasks.
TASK_KEYS = {
    "causal_lm": ("z_loss",),
    "classification": ("regression",),
    "masked_lm": ("mask_probability",),
    "dpo": ("beta",),
    "distill": ("teacher", "temperature", "alpha"),
    "contrastive": ("scale",),
}


class TaskConfig(Section):
    """What is learnt."""

    name: Annotated[Name | None, AnyCase] = None
    """Default: follows from `data.format`."""

    z_loss: Annotated[float, Field(ge=0, allow_inf_nan=False), Number] = 0.0
    """`causal_lm` only. Training adds this times the square of each target's log-sum-exp. PaLM has 1e-4."""

    regression: bool | None = None
    """`classification` only. Predict the label as a number. Default: if some label has a fraction."""

    mask_probability: Annotated[float, Field(gt=0, le=1), Number] = 0.15
    """`masked_lm` only. The share of the tokens that are to be predicted."""

    beta: Positive = 0.1
    """`dpo` only. The higher it is, the nearer the model stays to its reference."""

    teacher: str | None = None
    """`distill` only. A Hugging Face hub id or a folder, with the same vocabulary as the model."""
    temperature: Positive = 1.0
    """`distill` only. Divides both models' logits."""
    alpha: Fraction = 0.5
    """`distill` only. The divergence's share of the loss; the rest is the plain next-token loss."""

    scale: Positive = 20.0
    """`contrastive` only. Multiplies the cosine similarities."""


def default_task(data_format: str | None) -> Name | None:
    """None for a user's own data: the form of its batches says what is learnt."""
    return FORMAT_TASKS[data_format][0] if data_format in FORMAT_TASKS else None
