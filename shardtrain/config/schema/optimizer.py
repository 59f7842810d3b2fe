"""The `optimizer` section: one class for each optimizer, whose fields are its options."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Discriminator, Field, Tag, TypeAdapter, field_validator

from shardtrain.config.schema.base import (
    AnyCase,
    Auto,
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Reference,
    Section,
    Whole,
)
from shardtrain.config.schema.schedule import OptionSchedule

Needs = Literal["elements", "tensors", "model"]
Decay = Annotated[float, Field(ge=0, lt=1), Number]
DecayOrSum = Annotated[float, Field(gt=0, le=1), Number]
Betas = Annotated[tuple[Decay, Decay], Field(strict=False)]
LearningRate = Annotated[NonNegative, Field(validation_alias=AliasChoices("lr", "learning_rate"))]


class GroupConfig(Section):
    """Options for some parameters. Every key but `match` is an option of the optimizer, or `schedules`."""

    model_config = ConfigDict(extra="allow")

    match: str
    """A shell pattern of parameter names."""


class BaseOptimizerConfig(Section):
    """Keys that every optimizer has."""

    decay_norm_and_bias: bool = False
    """Apply `weight_decay` to norm layers, biases and other vectors too."""
    decay_embeddings: bool = False
    """Apply `weight_decay` to embeddings too."""
    groups: list[GroupConfig] = Field(default_factory=list)
    """Other options for some parameters; the first match wins."""
    schedules: dict[str, OptionSchedule] = Field(default_factory=dict)
    """A schedule for each of some numeric options, by its name. `beta2` is the second of `betas`."""
    metrics_log_interval: Count = 1
    """Steps between the optimizer's own metrics in metrics.jsonl."""

    @field_validator("groups")
    @classmethod
    def _read_group_options(cls, groups: list[GroupConfig]) -> list[GroupConfig]:
        """A group's options get the same checks and conversions as the optimizer's own."""
        required = {"factory": "any:any"} if "factory" in cls.model_fields else {}
        written = [required | (group.model_extra or {}) for group in groups]
        checked: list[Section] = TypeAdapter(list[cls]).validate_python(written)  # type: ignore[valid-type]
        return [
            GroupConfig(match=group.match, **options.model_dump(exclude_unset=True, exclude=set(required)))
            for group, options in zip(groups, checked, strict=True)
        ]

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the optimizer's class."""
        return self.model_dump(exclude={"name", *BaseOptimizerConfig.model_fields})

    def all_schedules(self) -> dict[str, OptionSchedule]:
        """Its own and its groups', by their keys within this section."""
        found = {f"schedules.{name}": schedule for name, schedule in self.schedules.items()}
        for index, group in enumerate(self.groups):
            for name, keys in (group.model_extra or {}).get("schedules", {}).items():
                found[f"groups.{index}.schedules.{name}"] = OptionSchedule(**keys)
        return found


class MatrixOptimizerConfig(BaseOptimizerConfig):
    """Keys of the optimizers whose step depends on a tensor's shape."""

    stacked: bool | None = None
    """Treat (..., rows, columns) as separate matrices. Default: in three dimensions, unless a convolution."""


class AdamWConfig(BaseOptimizerConfig):
    """`torch.optim.AdamW`."""

    name: Annotated[Literal["adamw"], AnyCase] = "adamw"
    lr: LearningRate = 1e-3
    """Learning rate; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    betas: Betas = (0.9, 0.999)
    """Decay of the averages of the gradient and of its square."""
    eps: NonNegative = 1e-8
    """Added to the denominator."""
    amsgrad: bool = False
    """Divide by the largest average so far."""
    maximize: bool = False
    """Climb the loss."""


class AdamW8bitConfig(BaseOptimizerConfig):
    """bitsandbytes' `AdamW8bit`, whose state takes 2 bytes for each weight in place of 8."""

    factory: ClassVar[str] = "bitsandbytes.optim:AdamW8bit"  # it runs as a user's optimizer does
    needs: ClassVar[Needs] = "tensors"

    name: Annotated[Literal["adamw_8bit"], AnyCase] = "adamw_8bit"
    lr: LearningRate = 1e-3
    """Learning rate; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    betas: Betas = (0.9, 0.999)
    """Decay of the averages of the gradient and of its square."""
    eps: NonNegative = 1e-8
    """Added to the denominator."""


class SGDConfig(BaseOptimizerConfig):
    """`torch.optim.SGD`."""

    name: Annotated[Literal["sgd"], AnyCase] = "sgd"
    lr: LearningRate = 1e-3
    """Learning rate; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """L2 penalty, added to the gradient."""
    momentum: NonNegative = 0.0
    """Decay of the sum of gradients."""
    dampening: NonNegative = 0.0
    """Share of each gradient that is kept out of the momentum."""
    nesterov: bool = False
    """Nesterov momentum; needs `momentum` and no `dampening`."""
    maximize: bool = False
    """Climb the loss."""


class ShampooConfig(MatrixOptimizerConfig):
    """`shardtrain.optim.Shampoo`."""

    name: Annotated[Literal["shampoo"], AnyCase] = "shampoo"
    lr: LearningRate = 3e-3
    """Learning rate, on the grafted method's scale; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    betas: Annotated[tuple[Decay, DecayOrSum], Field(strict=False)] = (0.9, 0.99)
    """Decay of the momentum and of the factors. With a second of 1, the factors are plain sums."""
    eps: Positive = 1e-12
    """Added to the factors' eigenvalues."""
    max_preconditioner_dim: Count = 1024
    """Longest side of a block."""
    precondition_frequency: Count = 10
    """Steps between computations of the inverse roots."""
    start_preconditioning_step: Count = 10
    """Before this step, the grafted method steps alone."""
    grafting: Annotated[Literal["adam", "adagrad", "sgd", "none"], AnyCase] = "adam"
    """The method that gives each block's step its length."""
    grafting_beta2: Decay = 0.99
    """Decay of the squared gradients of `adam` grafting."""
    grafting_eps: Positive = 1e-8
    """Added to the denominator of `adam` and `adagrad` grafting."""


class SOAPConfig(MatrixOptimizerConfig):
    """`shardtrain.optim.SOAP`."""

    name: Annotated[Literal["soap"], AnyCase] = "soap"
    lr: LearningRate = 3e-3
    """Learning rate; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    betas: Betas = (0.9, 0.99)
    """Decay of the momentum, and of the squared gradients and the factors."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    max_preconditioner_dim: Count = 1024
    """Longest side of a block."""
    precondition_frequency: Count = 10
    """Steps between refreshes of the basis."""


class MuonConfig(MatrixOptimizerConfig):
    """`shardtrain.optim.Muon`: Muon for hidden matrices, AdamW for embeddings, the head and vectors."""

    name: Annotated[Literal["muon"], AnyCase] = "muon"
    lr: LearningRate = 0.02
    """Learning rate of the matrices; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    momentum: Decay = 0.95
    """Decay of the average of the gradient."""
    nesterov: bool = True
    """Nesterov momentum."""
    ns_steps: Annotated[int, Field(ge=1, lt=100), Whole] = 5
    """Newton-Schulz iterations."""
    ns_precision: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = "auto"
    """Of the iterations. `auto`: bf16 when the passes are in 16 bits on a GPU, else fp32."""
    adjust_lr_fn: Annotated[Literal["original", "match_rms_adamw"], AnyCase] = "original"
    """How a matrix's shape scales its step, as in `torch.optim.Muon`."""
    use_muon: bool | None = None
    """For `groups`: send the matches to Muon or to AdamW, whatever their role."""
    adamw_lr_ratio: NonNegative | None = None
    """AdamW's learning rate as a share of `lr`. Default: 0.15, or 1 with `match_rms_adamw`."""
    adamw_betas: Betas = (0.9, 0.99)
    """AdamW's `betas`."""
    adamw_eps: Positive = 1e-8
    """AdamW's `eps`."""


class DeMoConfig(MatrixOptimizerConfig):
    """`shardtrain.optim.DeMo`."""

    name: Annotated[Literal["demo"], AnyCase] = "demo"
    lr: LearningRate = 1e-3
    """How far each weight moves in a step; also spelt `learning_rate`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    compression_decay: Fraction = 0.999
    """Decay of the residual that was not sent."""
    compression_topk: Count = 32
    """Coefficients sent for each tile."""
    compression_chunk: Annotated[int, Field(ge=1, le=256), Whole] = 64
    """Longest side of a tile."""
    eps: NonNegative | None = None
    """Accepted with a warning: DeMo does not use it."""

    def options(self) -> dict[str, Any]:
        return {key: value for key, value in super().options().items() if key != "eps"}


class FactoryConfig(BaseOptimizerConfig):
    """Any `torch.optim.Optimizer`. Other keys are passed on like `args`."""

    model_config = ConfigDict(extra="allow")

    factory: Reference
    """Called as `factory(params, lr=..., **args)`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Its other arguments. `{factory: REF, args: {...}}` is a call, and `{import: REF}` an object."""
    needs: Annotated[Needs | None, AnyCase, Auto] = None
    """What it must see at once: any run of elements, whole tensors, or every tensor. Default: by trial."""
    lr: Annotated[NonNegative | None, Field(validation_alias=AliasChoices("lr", "learning_rate"))] = None
    """Learning rate. Default: the class's own."""
    weight_decay: NonNegative | None = None
    """Passed on, and set to 0 where the `decay_` keys say. Default: the class's own, on every parameter."""

    def options(self) -> dict[str, Any]:
        given = {"lr": self.lr, "weight_decay": self.weight_decay}
        return self.args | (self.model_extra or {}) | {k: v for k, v in given.items() if v is not None}


def names_object(value: Any) -> str | None:
    """The key, `factory` or `import`, by which an argument of a user's optimizer refers to code."""
    if not isinstance(value, dict) or set(value) not in ({"factory"}, {"factory", "args"}, {"import"}):
        return None
    key = "import" if "import" in value else "factory"
    return key if isinstance(value[key], str) and ":" in value[key] else None


def nested_references(value: Any, key: str = "optimizer") -> Iterator[tuple[str, str]]:
    """The references to code in the section's arguments and schedules, with their dotted keys."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, item in items:
        if isinstance(item, dict):
            kind = "factory" if key.endswith(".schedules") else names_object(item)
            if kind and isinstance(item.get(kind), str):
                yield f"{key}.{name}.{kind}", item[kind]
        yield from nested_references(item, f"{key}.{name}")


OPTIMIZERS: dict[str, type[BaseOptimizerConfig]] = {
    "adamw": AdamWConfig,
    "adamw_8bit": AdamW8bitConfig,
    "sgd": SGDConfig,
    "shampoo": ShampooConfig,
    "soap": SOAPConfig,
    "muon": MuonConfig,
    "demo": DeMoConfig,
    "factory": FactoryConfig,
}


def optimizer_kind(section: Any) -> str:
    """The section's key in `OPTIMIZERS`, if it is valid."""
    keys = dict(section) if isinstance(section, dict | Section) else {}
    return "factory" if keys.get("factory") is not None else str(keys.get("name") or "adamw").strip().lower()


OptimizerConfig = Annotated[
    Annotated[AdamWConfig, Tag("adamw")]
    | Annotated[AdamW8bitConfig, Tag("adamw_8bit")]
    | Annotated[SGDConfig, Tag("sgd")]
    | Annotated[ShampooConfig, Tag("shampoo")]
    | Annotated[SOAPConfig, Tag("soap")]
    | Annotated[MuonConfig, Tag("muon")]
    | Annotated[DeMoConfig, Tag("demo")]
    | Annotated[FactoryConfig, Tag("factory")],
    Discriminator(optimizer_kind),
]
