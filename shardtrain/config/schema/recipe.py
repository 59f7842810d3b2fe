"""A whole recipe, and its smaller sections."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.schema.base import (
    AnyCase,
    Auto,
    Count,
    Natural,
    NonNegative,
    Positive,
    Section,
)
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.optimizer import AdamWConfig, OptimizerConfig, nested_references
from shardtrain.config.schema.schedule import ScheduleConfig
from shardtrain.config.schema.steering import BestConfig, CallbackConfig, RampStage, SpikesConfig, StepRange
from shardtrain.config.schema.sync import SyncConfig
from shardtrain.config.schema.task import TaskConfig, default_task

_THOUSANDS = "KMBT"


def _with_zeros(count: Any) -> Any:
    """`10B`, `2.5T`, `300M`."""
    short = isinstance(count, str) and re.fullmatch(
        r"(\d{1,15}(?:\.\d{1,12})?) ?([KMBT])", count.strip().upper()
    )
    return int(Decimal(short[1]) * 1000 ** (1 + _THOUSANDS.index(short[2]))) if short else count


def _int_if_whole(number: float) -> float:
    return int(number) if number.is_integer() else number


class BatchConfig(Section):
    """`train_batch_size = micro_batch_size × grad_accum_steps × ranks`. Give any subset."""

    train_batch_size: Annotated[Count | None, Auto] = None
    """Samples in one optimizer step, over all ranks."""
    micro_batch_size: Annotated[Count | Literal["fit"] | None, Auto, AnyCase] = None
    """Samples in one forward pass, on one rank. `fit`: as many as memory allows, of `train_batch_size`."""
    grad_accum_steps: Annotated[Count | None, Auto] = None
    """Forward passes that each rank makes for one optimizer step."""
    uneven: bool = False
    """Accept a `train_batch_size` that the ranks cannot split evenly, and train on exactly that many."""
    ramp: list[RampStage] = Field(default_factory=list)
    """The sizes of the first steps, in order. `train_batch_size` follows them."""
    dropout_per: Annotated[Literal["sample", "micro_batch"] | None, Auto, AnyCase] = None
    """What dropout's masks are drawn for. `auto`: the sample, unless `micro_batch_size` is a number."""
    group_by_length: Annotated[bool | None, Auto] = None
    """Put a step's rows of like length into one pass. `auto`: unless its samples affect each other."""

    @property
    def stated_micro_batch(self) -> int | None:
        return None if self.micro_batch_size == "fit" else self.micro_batch_size


class TrainConfig(Section):
    """How long to train, and what to do on the way. Give `steps`, `epochs` or `tokens`."""

    steps: Count | None = None
    """Optimizer steps."""
    epochs: Annotated[Positive, AfterValidator(_int_if_whole)] | None = None
    """Passes over the training data, such as 3 or 0.5."""
    tokens: Annotated[Count, BeforeValidator(_with_zeros)] | None = None
    """End with the step that reaches this many tokens, such as `300M`, `10B` or `1.5T`."""
    max_grad_norm: NonNegative | None = None
    """Clip the gradient to this global norm. Default, or 0: no clipping."""
    eval_every: Count | None = None
    """Steps between evaluations. There is always one at the end, if there is held-out data."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. There is always one at the end."""
    checkpoint_every_s: Positive | None = None
    """Save and keep a checkpoint once the last is this many seconds old. Default: automatic checkpoints."""
    keep_checkpoints: Count | None = None
    """Keep only this many of the newest checkpoints that you asked for. Default: all."""
    time_limit_s: Positive | None = None
    """Save and stop once the command has run for this many seconds."""
    max_skipped_steps: Count = 5
    """End the run after this many non-finite steps in a row that a lower loss scale cannot explain."""
    skip_spikes: SpikesConfig | None = None
    """Skip a step whose gradient norm is far above the recent ones."""
    skip_steps: list[StepRange] = Field(default_factory=list)
    """`[first, last]` pairs. These steps pass over their data, and train nothing."""
    ema: Annotated[Positive, Field(lt=1)] | None = None
    """The decay of a moving average of the weights, which is evaluated too, and written to `ema/`."""
    best: BestConfig | None = None
    """Keep the best weights, and stop early."""


class LoggingConfig(Section):
    """Where results go, besides metrics.jsonl."""

    trackers: list[Annotated[Literal["tensorboard", "wandb", "mlflow"], AnyCase]] = Field(
        default_factory=list
    )
    """Experiment trackers."""
    project: str = "shardtrain"
    """The trackers' project or experiment name."""
    norms_every: Count | None = None
    """Steps between the norms of each layer's weights, gradient and update. Default: never."""
    peak_tflops: Positive | None = None
    """One device's peak, for FLOPs utilisation. Default: known for common GPUs."""
    completions: Natural = 1
    """On `prompts`: how many groups of each step and evaluation are written to completions.jsonl."""
    prompts: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """A language model answers these at each evaluation, in completions.jsonl."""
    max_new_tokens: Count = 128
    """The most tokens in such an answer."""


class ExportConfig(Section):
    """The folders of trained weights: `final/`, `best/` and `ema/`."""

    dtype: Annotated[Literal["fp32", "bf16", "fp16", "source"], AnyCase] = "fp32"
    """Of their weights. `source`: as in the files that the model started from, or fp32 without any."""


class RunConfig(Section):
    """The keys outside any section."""

    output_dir: Annotated[str, Field(min_length=1)]
    """Where the run writes, relative to the working folder. Default: `runs/<recipe name>`."""
    seed: Natural = 0
    """Decides the initial weights, the order of the data and all other randomness."""
    callbacks: list[CallbackConfig] = Field(default_factory=list)
    """Objects of yours that watch the run, and may add metrics or stop it."""


class Recipe(RunConfig):
    """A training run."""

    model: ModelConfig
    task: TaskConfig = TaskConfig()
    data: DataConfig
    batch: BatchConfig = BatchConfig()
    backend: BackendConfig = BackendConfig()
    optimizer: OptimizerConfig = AdamWConfig()
    sync: SyncConfig = SyncConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    train: TrainConfig
    logging: LoggingConfig = LoggingConfig()
    export: ExportConfig = ExportConfig()

    def steering_code(self) -> dict[str, str]:
        """References to the user's schedules, callbacks and optimizer's arguments, by their keys."""
        code = {f"callbacks.{index}.factory": each.factory for index, each in enumerate(self.callbacks)}
        nested = nested_references(self.optimizer.model_dump())
        code |= {key: reference for key, reference in nested if key.endswith(".factory")}
        return code | ({"schedule.factory": self.schedule.factory} if self.schedule.factory else {})

    @property
    def leaves_layout_open(self) -> bool:
        """Its plan then has only the batch's size and the checks right, until a layout is chosen."""
        return self.backend.name == "auto" or self.batch.micro_batch_size == "fit"

    @property
    def task_name(self) -> str | None:
        return self.task.name or default_task(self.data.format)


SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "task": TaskConfig,
    "data": DataConfig,
    "batch": BatchConfig,
    "backend": BackendConfig,
    "optimizer": AdamWConfig,  # the default; `OPTIMIZERS` has them all
    "sync": SyncConfig,
    "schedule": ScheduleConfig,
    "train": TrainConfig,
    "logging": LoggingConfig,
    "export": ExportConfig,
}
