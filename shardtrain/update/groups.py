"""Which options apply to which parameter. Decided on the whole model, before an engine flattens it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardtrain.config.schema.optimizer import (
    BaseOptimizerConfig,
    FactoryConfig,
    MatrixOptimizerConfig,
    MuonConfig,
)
from shardtrain.config.schema.schedule import OptionSchedule, locate_option
from shardtrain.errors import UserError
from shardtrain.hf.traits import output_head
from shardtrain.models.build import matches
from shardtrain.terminal import log
from shardtrain.update.schedule import SCHEDULES

Options = dict[str, Any]

HEAD_NAMES = frozenset({"head", "lm_head", "classifier", "score", "output", "fc"})


def group_options(model: nn.Module, config: BaseOptimizerConfig) -> dict[str, Options]:
    """For each trainable parameter, the options in which it departs from the optimizer's."""
    names: dict[int, list[str]] = {}  # a tied parameter has several
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    embeddings = _parameters_of(model, nn.Embedding | nn.EmbeddingBag)
    norms = _parameters_of(model, nn.LayerNorm | nn.RMSNorm)  # their weights may have several dimensions
    head, stacks = _head_parameters(model), _stacks_of_matrices(model)
    biases = {f"{names[key][0]}_bias" for key in stacks}  # fused experts have a row of biases each
    splits_decay, schedules = _splits_decay(config), config.all_schedules()

    options, matched, found_stacks = {}, set(), []
    for name, parameter in model.named_parameters():
        key, own = id(parameter), Options()
        is_vector = parameter.ndim < 2 or key in norms or name in biases
        decays = config.decay_norm_and_bias if is_vector else config.decay_embeddings or key not in embeddings
        if splits_decay and not decays:
            own["weight_decay"] = 0.0
        groups = [
            group for group in config.groups if any(matches(alias, group.match) for alias in names[key])
        ]
        matched |= {group.match for group in groups}
        chosen = dict(groups[0].model_extra or {}) if groups else {}
        chosen.pop(SCHEDULES, None)
        group_key = f"groups.{config.groups.index(groups[0])}." if groups else ""
        if followed := _schedules_for(schedules, group_key, own | chosen):
            own[SCHEDULES] = followed
        is_undecided = (
            isinstance(config, MatrixOptimizerConfig) and chosen.get("stacked", config.stacked) is None
        )
        if is_undecided and key in stacks and parameter.requires_grad and not is_vector:
            chosen["stacked"] = True
            found_stacks.append(f"{name} {list(parameter.shape)}")
        if isinstance(config, MuonConfig):
            is_hidden_matrix = not is_vector and key not in embeddings | head
            wanted = chosen.pop("use_muon", config.use_muon)
            own["use_muon"] = is_hidden_matrix if wanted is None else wanted and parameter.ndim >= 2
            if "lr" in chosen or followed.get("lr", ("", False))[1]:
                own["adamw_lr_ratio"] = 1.0  # a rate that is given for these parameters is their rate
        if parameter.requires_grad:
            options[name] = own | chosen

    for group in config.groups:
        if group.match not in matched:
            log.warning(f"optimizer.groups: '{group.match}' matches no parameter.")
    if found_stacks:
        others = f", and {len(found_stacks) - 1} more" if found_stacks[1:] else ""
        log.info(
            f"Stepped as stacks of separate matrices: {found_stacks[0]}{others}. "
            "For one that is not, set stacked: false in optimizer.groups."
        )
    if isinstance(config, MuonConfig) and not any(own["use_muon"] for own in options.values()):
        raise UserError(
            "optimizer.name: muon would get no parameter: there are only embeddings, a head and vectors. "
            "Use adamw, or name a matrix in optimizer.groups with use_muon: true."
        )
    return options


def _schedules_for(
    schedules: Mapping[str, OptionSchedule], group_key: str, own: Options
) -> dict[str, tuple[str, bool]]:
    """A group's schedules, and the optimizer's, whose values give way to one that the group has itself."""
    followed = {}
    for key, schedule in schedules.items():
        owner, _, name = key.partition("schedules.")
        gives_values = schedule.points is not None
        if owner == group_key != "" or not (owner or (gives_values and locate_option(name, own))):
            followed[name] = key, gives_values
    return followed


def _splits_decay(config: BaseOptimizerConfig) -> bool:
    """A user's optimizer gets one plain group unless the recipe itself speaks of decay."""
    if "weight_decay" in config.schedules and "weight_decay" not in getattr(config, "args", ()):
        return True
    if isinstance(config, FactoryConfig):
        return config.weight_decay is not None
    return bool(config.options()["weight_decay"])


def _parameters_of(model: nn.Module, kinds: Any) -> set[int]:
    return {id(p) for module in model.modules() if isinstance(module, kinds) for p in module.parameters()}


def _stacks_of_matrices(model: nn.Module) -> set[int]:
    """Tensors such as fused experts, of (experts, rows, columns). The owner tells them from kernels."""
    kernels = _parameters_of(model, nn.Conv1d | nn.ConvTranspose1d | nn.Bilinear)  # weight-normed ones too
    return {
        id(parameter)
        for module in model.modules()
        if "conv" not in type(module).__name__.lower()  # a convolution that calls `F.conv1d` itself
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 3 and min(parameter.shape) > 1
    } - kernels


def _head_parameters(model: Any) -> set[int]:
    head = output_head(model)
    if head is None:
        head = next((child for name, child in model.named_children() if name in HEAD_NAMES), None)
    layers = [] if head is None else [module for module in head.modules() if list(module.parameters(False))]
    return {id(parameter) for layer in layers[-1:] for parameter in layer.parameters()}
