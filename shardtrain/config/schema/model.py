"""The `model` section."""

from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from shardtrain.config.schema.base import AnyCase, Count, Fraction, Positive, Reference, Section

CODE_KEYS = tuple(f"model.{name}" for name in ("factory", "loss", "encode", "batch_loss", "predict", "score"))
# `from_pretrained` takes these for itself, and they would apply to the config alone.
_LOADING_ARGUMENTS = (
    *("revision", "code_revision", "subfolder", "gguf_file", "trust_remote_code"),
    *("token", "cache_dir", "force_download", "local_files_only", "proxies"),
)


class GptArgs(Section):
    """`model.args` of the built-in `gpt`."""

    dim: Count = 128
    """Width of the model; a multiple of `heads`."""
    layers: Count = 4
    """Transformer blocks."""
    heads: Count = 4
    """Attention heads in a block."""
    dropout: Fraction = 0.0
    """Dropout on each block's two branches."""
    tie_embeddings: bool = False
    """Use the token embedding as the output head."""
    vocab_size: Count | None = None
    """Default: the data's vocabulary."""
    context: Count | None = None
    """Longest sequence. Default: `data.seq_len`, or else the longest row, and at least 128."""


class ConvnetArgs(Section):
    """`model.args` of the built-in `convnet`."""

    width: Count = 64
    """Channels of the first convolution; each later stage doubles them."""
    stages: Count = 2
    """Stages after the first convolution; each halves the image."""
    channels: Count = 3
    """Channels of an image."""
    classes: Count | None = None
    """Default: the classes of an `images` folder, else 10."""


BUILT_IN_ARGS: dict[str, type[Section]] = {"gpt": GptArgs, "convnet": ConvnetArgs}


class LoraConfig(Section):
    """Train low-rank adapters on a frozen model."""

    r: Count = 8
    """Rank of each adapter."""
    alpha: Positive = 16
    """An adapter's output is scaled by `alpha / r`."""
    dropout: Fraction = 0.0
    """Dropout on an adapter's input."""
    target_modules: str | list[str] = "all-linear"
    """The layers to adapt, as peft names them."""
    modules_to_save: list[str] = Field(default_factory=list)
    """Modules to train whole beside the adapters. A transformers classifier's head always is."""
    use_dora: bool = False
    """DoRA: also train the length of each output's weights, apart from their direction."""
    use_rslora: bool = False
    """rsLoRA: scale by `alpha / sqrt(r)`, which suits high ranks."""


class ModelConfig(Section):
    """What to train. Give exactly one of `name`, `architecture`, `hf` and `factory`."""

    name: Annotated[Literal["gpt", "convnet"] | None, AnyCase] = None
    """A built-in model."""
    architecture: str | None = None
    """A transformers model type, such as `qwen3` or `llama`, with new weights. Nothing is downloaded."""
    hf: str | None = None
    """A Hugging Face hub id or a folder. It is loaded with the head that the task needs."""
    revision: str | None = None
    """`hf` only. The branch, tag or commit of its weights, config and tokenizer. A resume keeps it."""
    factory: Reference | None = None
    """Your own model: `build(**args) -> nn.Module`, as `file.py:build` or `package.module:build`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the built-in model or the factory; for `architecture` and `hf`, keys of its config."""
    loss: Reference | None = None
    """Your own `loss(model, batch)`: a mean over the samples, `(total, count)`, or a mapping of `loss` and
    other metrics to either. Default: the task's."""
    encode: Reference | None = None
    """In place of `loss`, your own `encode(model, batch)`: tensors with a row for each sample."""
    batch_loss: Reference | None = None
    """Your own `batch_loss(*tensors)`: the loss of the rows that `encode` gave for the whole global batch."""
    predict: Reference | None = None
    """Your own `predict(model, batch)`: a tensor, or a tuple of them, with a row for each held-out sample."""
    score: Reference | None = None
    """Your own `score(*tensors)`: from all the rows of `predict`, a mapping of names to numbers."""
    init_from: str | None = None
    """Start from the weights of a run, a checkpoint or an exported folder. Nothing else carries over."""
    init_except: list[str] = Field(default_factory=list)
    """Tensors not to take from `init_from`, such as a head of another size, as shell patterns."""
    discard: list[str] = Field(default_factory=list)
    """`hf` only. Tensors of another head in its files that may be left out, as shell patterns."""
    pretrained: bool = True
    """`hf` only. False takes the architecture and starts from random weights."""
    trust_remote_code: bool = False
    """`hf` only. Run Python code that comes with the model."""
    lora: LoraConfig | None = None
    """Not for a built-in model. Train adapters in place of the weights."""
    quantize: Annotated[Literal["nf4"] | None, AnyCase] = None
    """`lora` only. Hold the frozen linear layers and experts in 4 bits, which changes the result."""
    freeze: list[str] = Field(default_factory=list)
    """Parameters to leave untrained, as shell patterns of their names."""
    keep_towers: bool = False
    """Keep a multimodal model's towers on the device, though your own data or loss looks like text alone."""

    @property
    def source(self) -> str | None:
        """`hf` with its revision, as `ID@REVISION`."""
        return f"{self.hf.partition('@')[0]}@{self.revision}" if self.hf and self.revision else self.hf

    @property
    def has_own_loss(self) -> bool:
        return bool(self.loss or self.encode)

    @property
    def has_users_code(self) -> bool:
        return bool(self.factory or self.has_own_loss or self.trust_remote_code)

    @field_validator("quantize")
    @classmethod
    def _require_lora(cls, quantize: str | None, info: ValidationInfo) -> str | None:
        if quantize and info.data.get("lora", True) is None:
            raise PydanticCustomError(
                "quantize", "expected only with model.lora, since 4-bit weights are frozen"
            )
        return quantize

    @field_validator("revision")
    @classmethod
    def _require_hub_id(cls, revision: str | None, info: ValidationInfo) -> str | None:
        if revision and PurePath(info.data.get("hf") or "/").is_absolute():
            raise PydanticCustomError("revision", "expected only with a hub id in model.hf")
        return revision

    @field_validator("args")
    @classmethod
    def _refuse_loading_arguments(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for key in filter(args.__contains__, _LOADING_ARGUMENTS if info.data.get("hf") else ()):
            instead = f" (use model.{key})" if key in cls.model_fields else ""
            raise PydanticCustomError(
                "loading", f"expected keys of the model's config, and {key} is for loading{instead}"
            )
        return args

    @field_validator("args")
    @classmethod
    def _convert_built_in_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """So that `dim: 1e3` is 1000. The rules report wrong ones, beside the section's other problems."""
        if schema := BUILT_IN_ARGS.get(info.data.get("name") or ""):
            with suppress(ValidationError):
                return schema.model_validate(args).model_dump(exclude_unset=True)
        return args
