"""The `task` section, and each task's spec."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from shardtrain.config.problems import Problem
from shardtrain.config.schema.base import AnyCase, Fraction, Number, Positive, Section
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task_spec import Head, TaskSpec

Name = Literal["causal_lm", "masked_lm", "seq2seq", "classification", "dpo", "distill", "contrastive"]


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


def _masked_lm_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if data.add_bos is not None:
        message = "has no effect on masked_lm, whose samples all get their special tokens."
        yield Problem("data.add_bos", message)


def _causal_lm_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if task.z_loss and model.has_own_loss:
        message = "has no effect on a loss of your own. Add the term there, and remove this."
        yield Problem("task.z_loss", message)


def _classification_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if task.regression and data.format == "images":
        message = "the folders of `images` are classes. For numbers, give data.factory."
        yield Problem("task.regression", message)


def _distill_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if task.teacher is None:
        yield Problem("task.teacher", "is missing. Give the hub id or the folder of the model to learn from.")


def _contrastive_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if model.has_own_loss and task.scale != TaskConfig().scale:
        yield Problem("task.scale", "has no effect on a loss of your own. Remove it.")
    if not model.has_own_loss and (data.factory or data.collate):
        message = "contrastive takes data.format pairs as it is. For other batches, give model.encode."
        yield Problem("data.collate" if data.collate else "data.factory", message)


CAUSAL_LM = Head(
    "AutoModelForCausalLM", "FOR_CAUSAL_LM_", "tokens", "causal_lm", "a causal language model", "CAUSAL_LM"
)
MASKED_LM = Head("AutoModelForMaskedLM", "FOR_MASKED_LM_", "tokens", "masked_lm", "a masked language model")
_SEQ2SEQ = Head(
    "AutoModelForSeq2SeqLM",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "tokens",
    "seq2seq",
    "an encoder-decoder for text",
    "SEQ_2_SEQ_LM",
    advice=" To learn embeddings from pairs, set task.name: contrastive.",
)
_TEXT_CLASSIFIER = Head(
    "AutoModelForSequenceClassification",
    "FOR_SEQUENCE_CLASSIFICATION_",
    "classes",
    "classification of text",
    "a model that can classify text",
    "SEQ_CLS",
)
_IMAGE_CLASSIFIER = Head(
    "AutoModelForImageClassification",
    "FOR_IMAGE_CLASSIFICATION_",
    "classes",
    "classification of images",
    "a model that can classify images",
)
_ENCODER = Head(
    "AutoModel", "", "embeddings", "contrastive", "a model that can embed text", "FEATURE_EXTRACTION"
)

# A factory's model is taken to have the first head that it fits, and BART's class fits the first two.
TASKS: dict[str, TaskSpec] = {
    "seq2seq": TaskSpec(_SEQ2SEQ, ("pairs",), is_default=True),
    "masked_lm": TaskSpec(MASKED_LM, ("text",), keys=("mask_probability",), rules=_masked_lm_rules),
    "causal_lm": TaskSpec(
        CAUSAL_LM,
        ("text", "chat", "tokens"),
        is_default=True,
        keys=("z_loss",),
        splits_sequences=True,
        takes_built_in_models=True,
        rules=_causal_lm_rules,
    ),
    "classification": TaskSpec(
        _TEXT_CLASSIFIER,
        ("images", "labelled"),
        is_default=True,
        keys=("regression",),
        image_head=_IMAGE_CLASSIFIER,
        takes_built_in_models=True,
        rules=_classification_rules,
    ),
    "dpo": TaskSpec(
        CAUSAL_LM,
        ("preferences",),
        is_default=True,
        keys=("beta",),
        consults="reference",
        splits_sequences=True,
        takes_built_in_models=True,
    ),
    "distill": TaskSpec(
        CAUSAL_LM,
        ("text", "chat", "tokens"),
        keys=("teacher", "temperature", "alpha"),
        consults="teacher",
        splits_sequences=True,
        takes_built_in_models=True,
        rules=_distill_rules,
    ),
    "contrastive": TaskSpec(
        _ENCODER,
        ("pairs",),
        keys=("scale",),
        data_keys=("negative_field",),
        encoder_decoder_head=_ENCODER._replace(
            auto_class="AutoModelForTextEncoding", mapping="FOR_TEXT_ENCODING_"
        ),
        rules=_contrastive_rules,
    ),
}


def task_spec(name: str | None) -> TaskSpec:
    """Without a name, `model.hf` is built as a causal language model."""
    return TASKS[name or "causal_lm"]


def default_task(data_format: str | None) -> str | None:
    """None for a user's own data: the form of its batches says what is learnt."""
    return next(
        (name for name, spec in TASKS.items() if spec.is_default and data_format in spec.formats), None
    )
