"""From a recipe's `model` section to a blueprint and a loss."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.config.schema.model import ConvnetArgs, GptArgs, ModelConfig
from shardtrain.config.schema.task import task_spec
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.hf.blueprint import hf_blueprint
from shardtrain.hf.conversion import plain_twin
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.factory import adopt, is_from_transformers, require_task_fit
from shardtrain.hf.heads import kind_of
from shardtrain.hf.internals import never_rescale
from shardtrain.hf.lora import add_lora
from shardtrain.hf.sentence import as_sentence_model
from shardtrain.hf.token_limits import context_of, vocabulary_of
from shardtrain.hf.towers import absent_towers, steady_towers, takes_images
from shardtrain.hf.traits import without_peft
from shardtrain.models.convnet import ConvNet
from shardtrain.models.gpt import GPT
from shardtrain.models.modes import begin_training
from shardtrain.seeds import seed_host
from shardtrain.weights.blueprint import Blueprint, sliced
from shardtrain.weights.recording import writes_of
from shardtrain.weights.seeded import draw_range

Shapes = Mapping[str, Sequence[int]]


def build_blueprint(
    config: ModelConfig,
    data: DataShape,
    seed: int,
    shapes_only: bool = False,
    resumed: Shapes | None = None,
    ranks: Group | None = None,
) -> Blueprint:
    """`resumed` has the shapes of a checkpoint's parameters. `ranks` all build it together."""
    seed_host(seed)
    if config.hf or config.architecture:
        blueprint = _from_transformers(config, data, seed, shapes_only, resumed, ranks)
        if config.trust_remote_code:
            begin_training(blueprint.module)
    elif config.name == "gpt":
        blueprint = _gpt(GptArgs(**config.args), data, seed)
    elif config.name == "convnet":
        blueprint = _from_module(_convnet(ConvnetArgs(**config.args), data))
    else:
        blueprint = _from_factory(config, data, seed, shapes_only)
    if task_spec(data.task).head.outputs == "embeddings" and not config.has_own_loss:
        blueprint = as_sentence_model(blueprint, config, data.seq_len)
    if data.chats_have_images:
        _fit_to_images(blueprint.module, config)
    never_rescale(blueprint.module)
    _freeze(blueprint.module, config.freeze)
    if config.factory is None and data.largest_token is not None:
        _check_tokens_fit(blueprint.module, data.largest_token, data.seq_len)
    return blueprint


def matches(name: str, pattern: str) -> bool:
    """Whether a shell pattern names this parameter, or a module that holds it."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def _from_transformers(
    config: ModelConfig,
    data: DataShape,
    seed: int,
    shapes_only: bool,
    resumed: Shapes | None,
    ranks: Group | None,
) -> Blueprint:
    """A run goes on with the parameters that it began with, though a new one would be built otherwise."""
    config = config.model_copy(update={"discard": ["*"]}) if resumed else config
    build = partial(hf_blueprint, config, data, seed, shapes_only, ranks=ranks)
    recorded = {name: torch.Size(shape) for name, shape in (resumed or {}).items()}
    for as_recorded in (False, True) if recorded else ():
        with suppress(UserError):
            if (blueprint := build(as_recorded)).shapes == recorded:
                return blueprint
    return build()


def _fit_to_images(model: nn.Module, config: ModelConfig) -> None:
    if is_from_transformers(base := without_peft(model)) and takes_images(base):
        steady_towers(base)
    elif config.factory is None:
        raise UserError(f"model: the chats have images, and {type(model).__name__} takes none.")


def _gpt(args: GptArgs, data: DataShape, seed: int) -> Blueprint:
    sizes: dict[str, Any] = {
        "vocab_size": args.vocab_size or data.vocab_size or 256,
        "context": args.context or data.seq_len,
    }
    with torch.device("meta"):
        model = GPT(**args.model_dump() | sizes)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def read_range(name: str, start: int, stop: int) -> torch.Tensor:
        writes = writes_of(partial(_initialise_gpt_weight, name, args.layers), shapes[name])
        return draw_range(writes, seed, name, start, stop)

    return Blueprint(model, read_range)


def _initialise_gpt_weight(name: str, layers: int, weight: torch.Tensor) -> None:
    if weight.dim() == 1:
        weight.fill_(1 if name.endswith("weight") else 0)
    else:  # layers that write to the residual stream start smaller, so that it does not grow with depth
        weight.normal_(0, 0.02 / (2 * layers) ** 0.5 if name.endswith("_out.weight") else 0.02)


def _convnet(args: ConvnetArgs, data: DataShape) -> nn.Module:
    classes = args.classes or len(data.classes) or 10
    if classes < len(data.classes):
        raise UserError(f"model.args.classes: the data has {len(data.classes)} classes, not {classes}.")
    return ConvNet(args.width, args.stages, args.channels, classes)


def _from_factory(config: ModelConfig, data: DataShape, seed: int, shapes_only: bool) -> Blueprint:
    model = _call_factory(config, shapes_only)
    begin_training(model)
    blueprint, kind = _from_module(model), None
    if is_from_transformers(model):
        if not config.has_own_loss:
            require_task_fit(model, data)
        blueprint, kind = (
            replace(blueprint, save_config=adopt(model, data, config.has_own_loss)),
            kind_of(model),
        )
    return add_lora(blueprint, config, seed, kind) if config.lora else blueprint


def _call_factory(config: ModelConfig, shapes_only: bool) -> nn.Module:
    assert config.factory is not None
    factory = load_factory(config.factory, "model.factory")
    model = None
    if shapes_only:
        with suppress(Exception), torch.device("meta"):  # one that reads its weights needs real ones
            model = factory(**config.args)
    if model is None:
        with blame("model.factory", config.factory):
            model = factory(**config.args)
    if not isinstance(model, nn.Module):
        raise UserError(f"model.factory: {config.factory} returned {type(model).__name__}, not an nn.Module.")
    _require_shardable(model, shapes_only)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.numel():  # there is nothing to learn, and engines fail to shard it
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
    return model


def _require_shardable(model: nn.Module, shapes_only: bool) -> None:
    by_address: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        lacks_values = nn.parameter.is_lazy(parameter) or (parameter.is_meta and not shapes_only)
        if lacks_values or not parameter.is_floating_point():
            raise UserError(
                f"model.factory: {name} must hold real floating-point values when it is returned."
            )
        if parameter.data_ptr() and (first := by_address.setdefault(parameter.data_ptr(), name)) != name:
            raise UserError(
                f"model.factory: {first} and {name} are two parameters in the same memory, which sharding "
                "would part. To tie them, assign the parameter itself; to copy one, clone it."
            )
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UserError(
                f"model.factory: {name or 'the model'} is TorchScript, whose weights no backend can reach. "
                "Build it as a plain module, and for speed set backend.compile: true."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise UserError("model.factory: sparse gradients cannot be sharded. Build with sparse=False.")


def _from_module(model: nn.Module) -> Blueprint:
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return Blueprint(model, sliced(weights.__getitem__))


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    named = list(model.named_parameters(remove_duplicate=False))
    absent = (
        [name for name, _ in plain_twin(model).named_parameters()]
        if patterns and absent_towers(model)
        else []
    )
    for pattern in patterns:
        found = [parameter for name, parameter in named if matches(name, pattern)]
        if not found and not any(matches(name, pattern) for name in absent):
            examples = ", ".join(name for name, _ in named[:3])
            raise UserError(f"model.freeze: '{pattern}' matches no parameter. Names look like: {examples}.")
        for parameter in found:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in named):
        raise UserError("model: there is nothing to train; no parameter requires a gradient.")


def _check_tokens_fit(model: Any, largest_token: int, seq_len: int) -> None:
    if isinstance(model, ConvNet):
        raise UserError("model.name: convnet takes images, and the data is tokens.")
    if (vocab_size := vocabulary_of(model)) and largest_token >= vocab_size:
        raise UserError(
            f"data: token {largest_token} is beyond the model's vocabulary of {vocab_size}. "
            "Use the model's own tokenizer, or raise model.args.vocab_size."
        )
    if (context := context_of(model)) and seq_len > context:
        raise UserError(f"data.seq_len: the model takes at most {context} tokens, not {seq_len}.")
