"""What is split, or why it cannot be. It reads only shapes, and needs neither weights nor other ranks."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from math import gcd
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from shardtrain.config.parallel_dims import divisors
from shardtrain.config.problems import counted, listed
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.shard import balanced_sizes
from shardtrain.errors import UserError
from shardtrain.hf import traits
from shardtrain.hf.internals import LORA_DOWN, LORA_UP, is_stacked_experts
from shardtrain.hf.traits import without_adapters, without_peft
from shardtrain.terminal import log

# The styles have transformers' names.
COLWISE, GATHERED = "colwise", "colwise_gather_output"
ROWWISE, SPLIT_INPUT = "rowwise", "rowwise_split_input"
EMBEDDING, PARTIAL, LATENT = "embedding_rowwise", "replicated_with_grad_allreduce", "mla_kv_a_proj"

_TENSORS, _EXPERTS = "backend.tensor_parallel", "backend.expert_parallel"
PLAN_KEY = "backend.tensor_parallel_plan"


@dataclass(frozen=True)
class Partition:
    """The part of a parameter that a rank computes with: some rows, or some columns."""

    along: Literal["tp", "ep"]
    ranks: int
    # To cut columns: the length of the rows that the elements are read in. Every rank takes as many of each.
    columns: int | None = None

    def shape(self, whole: torch.Size, index: int) -> torch.Size:
        if self.columns:
            return torch.Size([*whole[:-1], whole[-1] // self.ranks])
        return torch.Size([balanced_sizes(whole[0], self.ranks)[index], *whole[1:]])

    def start(self, whole: torch.Size, index: int) -> int:
        """The first element of a rank's rows."""
        return sum(balanced_sizes(whole[0], self.ranks)[:index]) * whole[1:].numel()

    def part(self, whole: Tensor, index: int) -> Tensor:
        if not self.columns:
            return whole.tensor_split(self.ranks)[index]
        runs = whole.reshape(-1, self.ranks, self.columns // self.ranks)
        return runs[:, index].reshape(self.shape(whole.shape, index))


class Layer(NamedTuple):
    module: Any
    style: str
    parent: Any


@dataclass
class SplitPlan:
    layers: dict[str, Layer] = field(default_factory=dict)  # along `tp`
    experts: dict[str, Any] = field(default_factory=dict)  # each layer's, with any adapters around them
    # By parameter. Of a `partial` one, every rank along `tp` has all the weights and a term of the gradient.
    cuts: dict[str, Partition] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)


def plan_split(model: nn.Module, config: BackendConfig) -> SplitPlan:
    tp, ep = config.tensor_parallel, config.expert_parallel
    plan = SplitPlan(experts=_find_experts(model) if max(tp, ep) > 1 else {})
    names = {parameter: name for name, parameter in model.named_parameters()}
    if ep > 1:
        plan.cuts |= {names[p]: cut for p, cut in _expert_cuts(model, plan.experts, ep)}
    if tp == 1:
        return plan
    plan.layers = _find_layers(model, config.tensor_parallel_plan, has_experts=bool(plan.experts))
    _require_divisible(model, plan.layers, tp)
    for name, layer in plan.layers.items():
        for parameter, cut in _layer_cuts(name, layer, tp):
            if cut is None:
                plan.partial.add(names[parameter])
            else:
                plan.cuts[names[parameter]] = cut
    _require_ties_to_hold(model, plan)
    return plan


def plan_what_can_be_split(model: nn.Module, config: BackendConfig) -> SplitPlan:
    """For a teacher, which may have no experts, or other heads. Whole, it gives the same logits."""
    with suppress(UserError):
        return plan_split(model, config)
    with suppress(UserError):
        own = config.model_copy(update={"expert_parallel": 1, "tensor_parallel_plan": {}})
        return replace(plan_split(model, own), experts={})
    log.info(f"{_TENSORS}: the frozen {type(model).__name__} cannot be split, and is only sharded.")
    return SplitPlan()


def _find_layers(model: nn.Module, given: Mapping[str, str], has_experts: bool) -> dict[str, Layer]:
    root: Any = model if given else without_peft(model)
    patterns = given or traits.tensor_plan(root)
    modules, layers = dict(root.named_modules()), dict[str, Layer]()
    for pattern, style in patterns.items():
        found = [name for name in modules if _matches(name, pattern)]
        if given and not found:
            linear = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
            raise UserError(
                f"{PLAN_KEY}: '{pattern}' matches no module. Names look like: {', '.join(linear[:3])}."
            )
        for name in found:
            is_embedding = isinstance(modules[name], nn.Embedding) and style == ROWWISE
            parent = modules[name.rpartition(".")[0]]
            layers.setdefault(name, Layer(modules[name], EMBEDDING if is_embedding else style, parent))

    if not given:
        _require_one_sum_in_attention(layers)
        layers = dict(_left_out(layers)) | layers

    head = traits.output_head(root)
    only_ends = all(layer.module is head or layer.style == EMBEDDING for layer in layers.values())
    if only_ends and not given and not has_experts:
        raise UserError(
            f"{_TENSORS}: {type(root).__name__} has no plan that splits its layers. Use fsdp without "
            f"it or, for a model of your own, name the layers in {PLAN_KEY}."
        )
    for name, layer in layers.items():
        if layer.module is head and layer.style in (ROWWISE, SPLIT_INPUT, COLWISE):
            raise UserError(
                f"{PLAN_KEY if given else _TENSORS}: the head {name} can be split only as {GATHERED}, and "
                f"the plan has {layer.style}."
            )
    return layers


def _require_one_sum_in_attention(layers: Mapping[str, Layer]) -> None:
    """A row-wise layer's output has every head. Only the last layer's does not meet the split ones again."""
    first: dict[nn.Module, str] = {}
    for name, (_, style, parent) in layers.items():
        if style == ROWWISE and traits.is_attention(parent) and first.setdefault(parent, name) != name:
            raise UserError(
                f"{_TENSORS}: {type(parent).__name__} mixes its heads in both {first[parent]} and {name}, "
                "so they cannot be split. Use fsdp alone."
            )


def _left_out(layers: Mapping[str, Layer]) -> Iterator[tuple[str, Layer]]:
    for name, (_, style, parent) in layers.items():
        for key, child in traits.forgotten_by_plans(parent) if style == ROWWISE else ():
            yield f"{name.rpartition('.')[0]}.{key}", Layer(child, PARTIAL, parent)


def _matches(name: str, pattern: str) -> bool:
    """As in torch's plans, a `*` stands for one level."""
    levels, wanted = name.split("."), pattern.split(".")
    return bool(name) and len(levels) == len(wanted) and all(map(fnmatchcase, levels, wanted))


def _require_divisible(model: nn.Module, layers: Mapping[str, Layer], ranks: int) -> None:
    """Outputs that are gathered at once, such as a vocabulary, may be cut unevenly."""
    counts: dict[str, int] = {}
    for name, (module, style, parent) in layers.items():
        if not isinstance(linear := without_adapters(module), nn.Linear):
            continue
        if style == COLWISE and (heads := traits.heads_in(linear, parent, without_peft(model))):
            counts[f"{counted(heads, 'head')} of {name}"] = heads
        elif style == COLWISE:
            counts[f"{counted(linear.out_features, 'output')} of {name}"] = linear.out_features
        elif style in (ROWWISE, SPLIT_INPUT):
            counts[f"{counted(linear.in_features, 'input')} of {name}"] = linear.in_features
    for what, count in counts.items():
        if count % ranks:
            raise UserError(
                f"{_TENSORS}: {ranks} does not divide the {what}. "
                f"Use {listed(divisors(gcd(*counts.values())))}."
            )


def _layer_cuts(name: str, layer: Layer, ranks: int) -> Iterator[tuple[Any, Partition | None]]:
    """None for a parameter that stays whole, and gets a partial gradient."""
    module, style, base = layer.module, layer.style, without_adapters(layer.module)
    if style == PARTIAL:
        yield from ((parameter, None) for parameter in module.parameters())
        return
    if style == LATENT:
        return
    if style == EMBEDDING and isinstance(module, nn.Embedding) and not module.scale_grad_by_freq:
        yield module.weight, Partition("tp", ranks)
        return
    own = dict(module.named_parameters())
    down, up = ([p for key, p in own.items() if f".{key}".startswith(half)] for half in (LORA_DOWN, LORA_UP))
    is_linear = type(base).forward is nn.Linear.forward and isinstance(
        base._parameters.get("weight"), nn.Parameter
    )
    if style not in (COLWISE, GATHERED, ROWWISE, SPLIT_INPUT) or not is_linear:
        raise UserError(
            f"{_TENSORS}: the plan has {style} for {name}, a {type(base).__name__}, which cannot be split "
            "that way. An nn.Linear is split by columns or rows, and an nn.Embedding by rows. For a model "
            "whose plan needs more, use fsdp alone."
        )
    if len(own) != len([*base.parameters(), *down, *up]):
        raise UserError(f"{_TENSORS}: {name} has an adapter that is not plain LoRA. Use fsdp without it.")
    if style in (COLWISE, GATHERED):
        yield from ((parameter, Partition("tp", ranks)) for parameter in (*base.parameters(), *up))
        yield from ((parameter, None) for parameter in down)
    else:  # the bias is added after the sum
        yield from (
            (parameter, Partition("tp", ranks, base.in_features)) for parameter in (base.weight, *down)
        )
        yield from ((parameter, None) for parameter in up)


def _require_ties_to_hold(model: nn.Module, plan: SplitPlan) -> None:
    """Every module that holds a parameter must split it, and in the same way."""
    way_of = {ROWWISE: "columns", SPLIT_INPUT: "columns", PARTIAL: PARTIAL}
    ways = {
        part: way_of.get(style, "rows")
        for module, style, _ in plan.layers.values()
        for part in module.modules()
    }
    first: dict[nn.Parameter, tuple[str, nn.Module]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            other_name, other = first.setdefault(parameter, (name, module))
            if ways.get(module) != ways.get(other):
                raise UserError(
                    f"{_TENSORS}: {other_name} and {name} share a parameter, and the plan does not split it "
                    f"alike in both. A tied embedding is {ROWWISE}, with its head {GATHERED}."
                )


def _find_experts(model: nn.Module) -> dict[str, Any]:
    """Each layer's, with any adapters around them."""
    outermost: dict[nn.Module, tuple[str, nn.Module]] = {}
    for name, module in model.named_modules():
        experts = without_adapters(module)
        if is_stacked_experts(experts):
            outermost.setdefault(experts, (name, module))
    return dict(outermost.values())


def _expert_cuts(
    model: nn.Module, found: Mapping[str, Any], ranks: int
) -> Iterator[tuple[nn.Parameter, Partition]]:
    if not found:
        raise UserError(
            f"{_EXPERTS}: {type(without_peft(model)).__name__} has no experts that can be spread. It takes "
            "one of transformers' mixtures with stacked experts, such as qwen3_moe. Use 1."
        )
    for name, module in found.items():
        experts = without_adapters(module)
        if (count := experts.num_experts) % ranks:
            raise UserError(
                f"{_EXPERTS}: {ranks} does not divide the {counted(count, 'expert')} of {name}. "
                f"Use {listed(divisors(count))}."
            )
        for key, parameter in module.named_parameters():
            if LORA_UP in f".{key}":  # peft interleaves the experts' columns
                yield parameter, Partition("ep", ranks, count)
            elif LORA_DOWN in f".{key}" or (parameter.ndim > 1 and len(parameter) == count):
                yield parameter, Partition("ep", ranks)
            else:
                raise UserError(f"{_EXPERTS}: {name}.{key} belongs to no single expert. Use 1.")
