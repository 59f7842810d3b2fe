"""The `backend` section, and all that the rest of shardtrain knows about a backend without running it."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from shardtrain.config.schema.base import AnyCase, Auto, Count, Number, Positive, Section, Whole

Name = Literal["ddp", "fsdp", "deepspeed"]
Style = Literal[
    "colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "replicated_with_grad_allreduce"
]
DEFAULT_STAGE = 2
FOUR_BIT_LAYOUTS = (
    "ZeRO-3, tensor_parallel and expert_parallel cannot hold those. fsdp shards them, and ddp and ZeRO 0-2 "
    "keep them whole."
)

# The name and the stage behind each label that `verify` and `check-config --deep` list.
BACKENDS: dict[str, tuple[str, int | None]] = {
    **{name: (name, None) for name in get_args(Name) if name != "deepspeed"},
    **{f"zero{stage}": ("deepspeed", stage) for stage in range(4)},
}


class BackendConfig(Section):
    """How the work is spread over ranks."""

    name: Annotated[Literal[Name, "auto"], AnyCase] = "ddp"
    """The engine. `auto` chooses it, with any of replicas, splits, recomputation and offload left unset."""
    stage: Annotated[int, Field(ge=0, le=3), Whole] | None = None
    """`deepspeed` only. The ZeRO stage. Default: 2."""
    replicas: Annotated[Count | None, Auto] = None
    """Copies of the model. `auto`: every rank under `ddp`, else 1. `demo` and `sync` need it stated
    on several ranks."""
    tensor_parallel: Count = 1
    """`fsdp` only. Ranks of one node that split each layer's weights, and share their samples."""
    tensor_parallel_plan: dict[str, Style] = Field(default_factory=dict)
    """For `model.factory`: the style in which to split each module, by pattern. Default: its `tp_plan`."""
    context_parallel: Count = 1
    """Ranks that split each sequence of a language model, and share their samples."""
    expert_parallel: Count = 1
    """`fsdp` only. Ranks that a layer's experts are spread over. Each takes its own samples."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase] = "auto"
    """Of the passes; trained weights and optimizer state stay fp32.
    `auto`: bf16 on a GPU that has it, else fp32."""
    loss_scale: Annotated[float, Field(ge=1), Number] = 4096.0
    """fp16 only. The first loss scale. It halves at an overflow and doubles after 1,000 steps without one."""
    offload: Annotated[Literal["none", "optimizer", "all"], AnyCase] = "none"
    """Keep the optimizer in host memory; `all` (`fsdp` and ZeRO-3) keeps the weights there too."""
    offload_embedding: bool = False
    """Keep a frozen embedding in host memory, unless the head is tied to it."""
    blocks: Annotated[list[str] | None, Auto] = None
    """Shell patterns of the modules to gather, recompute and compile as units. `auto`: the layers."""
    activation_checkpointing: bool | Annotated[Literal["selective", "offload"], AnyCase] = False
    """Recompute each block in the backward pass. `selective` keeps its matrix products and attention;
    `offload` keeps even its input in host memory."""
    compile: bool | Annotated[Literal["inductor", "aot_eager"], AnyCase] = False
    """Compile the model block by block, and a language model's head with its loss. `true` is `inductor`."""
    reshard_after_forward: bool = True
    """`fsdp` only. False keeps the gathered weights until a step's last pass: less traffic, more memory."""
    reduce_dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = "fp32"
    """`fsdp` only. What gradients are summed in across ranks. bf16 halves that traffic, and rounds more."""
    exchange_bucket_mb: Positive = 256.0
    """Most gradient, in MB, that an owner receives at once. A larger tensor travels alone."""
    timeout_s: Positive = 600.0
    """End the job when a rank makes no progress, or does not arrive, for this many seconds."""
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """`deepspeed` only. Tuning keys for the engine, laid out as in a DeepSpeed config."""

    @property
    def zero_stage(self) -> int | None:
        return DEFAULT_STAGE if self.name == "deepspeed" and self.stage is None else self.stage

    @property
    def label(self) -> str:
        """Its key in `BACKENDS`."""
        return self.name if self.zero_stage is None else f"zero{self.zero_stage}"

    @property
    def ranks_per_sample(self) -> int:
        return self.tensor_parallel * self.context_parallel

    @property
    def splits_weights(self) -> bool:
        """Whether a rank computes with only a part of some layers."""
        return self.tensor_parallel > 1 or self.expert_parallel > 1

    @property
    def recomputes_all(self) -> bool:
        return self.activation_checkpointing in (True, "offload")

    @property
    def holds_four_bits(self) -> bool:
        return not self.splits_weights and self.zero_stage != 3

    @property
    def gathers_weights(self) -> bool:
        """Whether a rank has a block's whole weights only while the block runs. `auto` may come to that."""
        return self.label in ("fsdp", "zero3", "auto")

    @property
    def is_sharded(self) -> bool:
        """Whether a rank exposes only its own range of each parameter."""
        return self.gathers_weights or self.label in ("zero1", "zero2")
