"""The `task` section, and each task's spec."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from shardtrain.config.problems import Problem, listed, warning
from shardtrain.config.schema.base import (
    AnyCase,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Number,
    Positive,
    Reference,
    Section,
    Whole,
)
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task_spec import Head, TaskSpec

Name = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "classification",
    "dpo",
    "distill",
    "contrastive",
    "grpo",
    "reward_model",
    "token_classification",
]
DpoLoss = Literal["sigmoid", "ipo", "simpo", "orpo"]
GrpoLoss = Literal["dapo", "grpo", "dr_grpo"]

_SAMPLING_KEYS = ("max_completion_length", "top_k", "top_p", "chat_template_kwargs")


class RewardConfig(Section):
    """One of `task.rewards`. Give `function` or `model`. A reference alone stands for a function."""

    function: Reference | None = None
    """`function(prompts, completions, **columns)` returns a number, or None, for each completion."""
    model: str | None = None
    """A reward model: a run of `reward_model`, a folder or a hub id."""
    weight: Annotated[float, Number] = 1.0
    """Its factor in the sum of the rewards."""


def _reference_as_reward(value: Any) -> Any:
    return {"function": value} if isinstance(value, str) else value


class TaskConfig(Section):
    """What is learnt."""

    name: Annotated[Name | None, AnyCase] = None
    """Default: follows from `data.format`."""

    z_loss: NonNegative = 0.0
    """`causal_lm` only. Training adds this times the square of each target's log-sum-exp. PaLM has 1e-4."""

    regression: bool | None = None
    """`classification` only. Predict the label as a number. Default: if some label has a fraction."""

    mask_probability: Annotated[float, Field(gt=0, le=1), Number] = 0.15
    """`masked_lm` only. The share of the tokens that are to be predicted."""

    beta: NonNegative = 0.1
    """`dpo` and `grpo`. The higher, the nearer the model stays to its start. For `grpo`, the default is 0."""
    loss_type: Annotated[Literal[DpoLoss, GrpoLoss] | None, AnyCase] = None
    """For `dpo`: `sigmoid` (default), `ipo`, `simpo`, `orpo`. For `grpo`: `dapo` (default) and the rest."""
    simpo_gamma: NonNegative = 0.5
    """`dpo` with `loss_type: simpo` only. The margin by which the chosen reply's reward should lead."""

    center_rewards_coefficient: NonNegative = 0.0
    """`reward_model` only. Adds this times the square of a pair's summed rewards, to keep them near 0."""

    rewards: list[Annotated[RewardConfig, BeforeValidator(_reference_as_reward)]] = Field(
        default_factory=list
    )
    """`grpo` only. What scores a completion. Its reward is their weighted sum."""
    num_generations: Annotated[int, Field(ge=2), Whole] = 8
    """`grpo` only. Completions of each prompt, which are compared with each other."""
    num_generations_eval: Count | None = None
    """`grpo` only. The same for a held-out prompt. Default: `num_generations`."""
    num_iterations: Count = 1
    """`grpo` only. Optimizer steps on each set of completions."""
    epsilon: Positive = 0.2
    """`grpo` only. How far below 1 a token's probability ratio is clipped."""
    epsilon_high: Positive | None = None
    """`grpo` only. How far above 1. Default: `epsilon`."""
    scale_rewards: Annotated[Literal["group", "none"], AnyCase] = "group"
    """`grpo` only. Whether advantages are divided by the standard deviation of their group."""
    mask_truncated_completions: bool = False
    """`grpo` only. Give no loss to a completion that was cut."""
    tools: list[Reference] = Field(default_factory=list)
    """`grpo` only. Functions with type hints and a docstring, which the model may call."""
    max_tool_calling_iterations: Count | None = None
    """`grpo` only. Rounds of tool calls in a completion. Default: as many as it has room for."""

    max_completion_length: Count = 512
    """With `data.format: prompts`. A completion is cut at this many tokens, tools' results included."""
    top_k: Natural = 0
    """With `prompts`. Draw among this many of the likeliest tokens. 0: among all."""
    top_p: Annotated[float, Field(gt=0, le=1), Number] = 1.0
    """With `prompts`. Draw among the likeliest tokens that have this probability between them."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """With `prompts`. Variables for the chat template, such as `enable_thinking`."""

    teacher: str | None = None
    """`distill` only. A Hugging Face hub id or a folder, with the same vocabulary as the model."""
    temperature: Positive = 1.0
    """`distill` and `grpo`. Divides the logits, for the loss and for sampling."""
    alpha: Fraction = 0.5
    """`distill` only. The divergence's share of the loss; the rest is cross-entropy. On `prompts`: 1."""

    scale: Positive = 20.0
    """`contrastive` only. Multiplies the cosine similarities."""

    @model_validator(mode="before")
    @classmethod
    def _without_kl_by_default(cls, keys: Any) -> Any:
        """`rewards` marks grpo, whose name may be left to `data.format`."""
        return {"beta": 0.0} | keys if isinstance(keys, dict) and keys.get("rewards") else keys

    @property
    def group_size(self) -> int:
        """Completions of each prompt in a step."""
        return self.num_generations if self.rewards else 1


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
    if data.format != "prompts":
        for key in _changed(task, *_SAMPLING_KEYS):
            yield Problem(f"task.{key}", "has an effect only with data.format: prompts. Remove it.")
    elif task.alpha != 1 and "alpha" in task.model_fields_set:
        report = Problem if _changed(task, "alpha") else warning  # the recipe.yaml of a run has the default
        yield report("task.alpha", "is 1 on prompts, which have no text to imitate. Remove it.")


def _dpo_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    yield from _loss_type_problems(task, "dpo", get_args(DpoLoss))
    if not task.beta:
        yield Problem("task.beta", "must be above 0 for dpo.")
    if task.loss_type != "simpo" and _changed(task, "simpo_gamma"):
        yield Problem("task.simpo_gamma", "has an effect only with task.loss_type: simpo.")


def _grpo_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    yield from _loss_type_problems(task, "grpo", get_args(GrpoLoss))
    if not task.rewards:
        yield Problem(
            "task.rewards", "is missing. List what scores a completion, as in [rewards.py:correct]."
        )
    for index, reward in enumerate(task.rewards):
        if (reward.function is None) == (reward.model is None):
            yield Problem(f"task.rewards.{index}", "needs either `function` or `model`.")
    if task.max_tool_calling_iterations and not task.tools:
        yield Problem("task.max_tool_calling_iterations", "has an effect only with task.tools.")


def _loss_type_problems(task: TaskConfig, name: str, known: tuple[str, ...]) -> Iterator[Problem]:
    if task.loss_type not in (None, *known):
        yield Problem("task.loss_type", f"{name} takes {listed(known)}, not {task.loss_type}.")


def _changed(task: TaskConfig, *keys: str) -> list[str]:
    return [key for key in keys if getattr(task, key) != getattr(TaskConfig(), key)]


def _contrastive_rules(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if model.has_own_loss and _changed(task, "scale"):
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
_TOKEN_CLASSIFIER = Head(
    "AutoModelForTokenClassification",
    "FOR_TOKEN_CLASSIFICATION_",
    "classes",
    "token_classification",
    "a model that can tag tokens",
    "TOKEN_CLS",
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
    "reward_model": TaskSpec(
        _TEXT_CLASSIFIER._replace(task="reward_model", in_words="a model that can score text"),
        ("preferences",),
        keys=("center_rewards_coefficient",),
    ),
    "token_classification": TaskSpec(_TOKEN_CLASSIFIER, ("tagged",), is_default=True),
    "dpo": TaskSpec(
        CAUSAL_LM,
        ("preferences",),
        is_default=True,
        keys=("beta", "loss_type", "simpo_gamma"),
        consults="reference",
        needs_frozen_model=lambda task: task.loss_type not in ("simpo", "orpo"),
        splits_sequences=True,
        takes_built_in_models=True,
        rules=_dpo_rules,
    ),
    "distill": TaskSpec(
        CAUSAL_LM,
        ("text", "chat", "tokens", "prompts"),
        keys=("teacher", "temperature", "alpha", *_SAMPLING_KEYS),
        consults="teacher",
        splits_sequences=True,
        takes_built_in_models=True,
        rules=_distill_rules,
    ),
    "grpo": TaskSpec(
        CAUSAL_LM,
        ("prompts",),
        is_default=True,
        keys=(
            *("rewards", "num_generations", "num_generations_eval", "num_iterations", "beta", "loss_type"),
            *("epsilon", "epsilon_high", "scale_rewards", "mask_truncated_completions", "temperature"),
            *("tools", "max_tool_calling_iterations", *_SAMPLING_KEYS),
        ),
        consults="reference",
        needs_frozen_model=lambda task: task.beta > 0,
        takes_built_in_models=True,
        rules=_grpo_rules,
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


def consulted_model(name: str | None, task: TaskConfig) -> Literal["reference", "teacher"] | None:
    """The frozen model that a task needs with these keys."""
    spec = task_spec(name)
    return spec.consults if spec.needs_frozen_model(task) else None


def default_task(data_format: str | None) -> str | None:
    """None for a user's own data: the form of its batches says what is learnt."""
    return next(
        (name for name, spec in TASKS.items() if spec.is_default and data_format in spec.formats), None
    )
