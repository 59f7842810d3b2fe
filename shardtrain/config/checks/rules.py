"""Rules between the keys of a valid section. A setting is honoured or refused, never ignored."""

from collections.abc import Callable, Iterator
from inspect import signature

from shardtrain.config.checks.across_sections import steering_problems, sync_problems, task_problems
from shardtrain.config.checks.data_rules import data_problems
from shardtrain.config.checks.deepspeed_keys import pass_through_problems
from shardtrain.config.checks.rollout_rules import rollout_problems
from shardtrain.config.checks.schedule_rules import schedule_problems
from shardtrain.config.checks.validation import validate
from shardtrain.config.files.document import dotted
from shardtrain.config.problems import Problem, did_you_mean, nearest, nearest_multiples, warning
from shardtrain.config.schema.backend import FOUR_BIT_LAYOUTS, BackendConfig
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import BUILT_IN_ARGS, GptArgs, ModelConfig
from shardtrain.config.schema.optimizer import BaseOptimizerConfig, DeMoConfig, FactoryConfig, SGDConfig
from shardtrain.config.schema.recipe import ScheduleConfig, TrainConfig
from shardtrain.hf.internals import model_types

_NOT_FOR_GROUPS = {"name", "factory", "args", "needs", *BaseOptimizerConfig.model_fields} - {"schedules"}


def rule_problems(sections: dict[str, Section]) -> Iterator[Problem]:
    """A rule gets the sections that its parameters name.

    `sections` lacks those that failed validation. A rule that needs one of them waits for the next round.
    """
    for rule in _RULES:
        wanted = signature(rule).parameters
        if all(name in sections or wanted[name].default is None for name in wanted):
            yield from rule(**{name: sections.get(name) for name in wanted})


def _model(model: ModelConfig, data: DataConfig | None = None) -> Iterator[Problem]:
    if model.architecture is not None:
        yield from _architecture(model.architecture)
        if model.lora and not model.init_from:
            message = "the frozen weights are random. To adapt a trained model, name it in model.hf."
            yield warning("model.lora", message)
    if model.name is None:
        return
    args, problems = validate(BUILT_IN_ARGS[model.name], model.args, "model.args")
    yield from problems
    if not isinstance(args, GptArgs):
        return
    if args.dim % args.heads:
        sizes = nearest_multiples(args.dim, args.heads)
        yield Problem("model.args.dim", f"{args.dim} is not a multiple of {args.heads} heads. Use {sizes}.")
    if args.context and data and data.format and args.context < (seq_len := data.stated_seq_len or 0):
        message = f"{args.context} is shorter than data.seq_len. Use {seq_len} or more."
        yield Problem("model.args.context", message)


def _architecture(name: str) -> Iterator[Problem]:
    if "/" in name or not name:
        yield Problem("model.architecture", "takes a model type, such as qwen3. A hub id goes in model.hf.")
    elif (known := model_types(name)) and name not in known:
        yield Problem(
            "model.architecture", f"transformers has no model type {name}.{did_you_mean(name, known)}"
        )


def _backend(backend: BackendConfig) -> Iterator[Problem]:
    if backend.offload == "all" and not backend.gathers_weights:
        message = "`all` needs sharded weights: fsdp, or deepspeed with stage 3. Here, use `optimizer`."
        yield Problem("backend.offload", message)
    if backend.name == "deepspeed":
        yield from pass_through_problems(backend)


def _model_on_backend(backend: BackendConfig, model: ModelConfig) -> Iterator[Problem]:
    if model.quantize and not backend.holds_four_bits:
        yield Problem("model.quantize", f"makes 4-bit weights. {FOUR_BIT_LAYOUTS}")
    if model.lora and model.lora.use_dora and backend.tensor_parallel > 1:
        message = "DoRA takes the length of whole rows, which tensor_parallel splits. Use fsdp without it."
        yield Problem("model.lora.use_dora", message)
    if backend.tensor_parallel_plan and not model.factory:
        message = "is for a model.factory. Other models are split by their own plans. Remove it."
        yield Problem("backend.tensor_parallel_plan", message)


def _optimizer(optimizer: BaseOptimizerConfig) -> Iterator[Problem]:
    options = {"optimizer": optimizer.options()}
    for index, group in enumerate(optimizer.groups):
        key, extras = f"optimizer.groups.{index}", group.model_extra or {}
        options[key] = optimizer.options() | extras
        for name in sorted(_NOT_FOR_GROUPS & extras.keys()):
            yield Problem(dotted(key, name), f"is for the whole optimizer. Move it to optimizer.{name}.")
    for key, schedule in optimizer.all_schedules().items():
        if schedule.warmup_steps and schedule.warmup_ratio is not None:
            yield Problem(f"optimizer.{key}", "give warmup_steps or warmup_ratio, not both.")
    if isinstance(optimizer, SGDConfig):
        for key, chosen in options.items():
            if chosen["nesterov"] and (chosen["momentum"] == 0 or chosen["dampening"] != 0):
                yield Problem(f"{key}.nesterov", "needs a momentum above 0, and no dampening.")
                break
    if isinstance(optimizer, DeMoConfig) and optimizer.eps is not None:
        yield warning("optimizer.eps", "DeMo does not use it: its step is a sign, with no denominator.")
    if isinstance(optimizer, FactoryConfig):
        yield from _factory_optimizer(optimizer)


def _factory_optimizer(optimizer: FactoryConfig) -> Iterator[Problem]:
    extras = optimizer.model_extra or {}
    for name in extras:
        if near := nearest(name, [*FactoryConfig.model_fields, "learning_rate"], cutoff=0.85):
            message = f"unknown key. Did you mean {near}? If the optimizer takes it, put it under args."
            yield Problem(f"optimizer.{name}", message)
    for name in ("decay_norm_and_bias", "decay_embeddings"):
        if "weight_decay" in optimizer.args and not getattr(optimizer, name):
            message = f"decays every parameter. Give it as optimizer.weight_decay for {name}: false to hold."
            yield warning("optimizer.args.weight_decay", message)
            break
    for name in optimizer.args:
        if name in extras or (name in ("lr", "weight_decay") and getattr(optimizer, name) is not None):
            yield Problem(
                f"optimizer.args.{name}", f"is also given as optimizer.{name}. Keep one of the two."
            )


def _schedule(schedule: ScheduleConfig, train: TrainConfig) -> Iterator[Problem]:
    if not (steps := train.steps):
        return
    # Warnings only: `train.steps=3` is how a long recipe is tried out.
    if schedule.warmup_steps > steps:
        yield warning(
            "schedule.warmup_steps", f"the run ends at step {steps}, before the full learning rate."
        )
    elif schedule.warmup_of(steps) + (schedule.decay_steps or 0) > steps:
        yield warning("schedule.decay_steps", f"in a run of {steps} steps, the decay overlaps the warm-up.")


_RULES: tuple[Callable[..., Iterator[Problem]], ...] = (
    *(_model, task_problems, data_problems, _backend, _model_on_backend),
    *(_optimizer, schedule_problems, _schedule, steering_problems, sync_problems, rollout_problems),
)
