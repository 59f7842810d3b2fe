"""The `optimizer` and `scheduler` blocks of a DeepSpeed config."""

from typing import Any

from shardtrain.config.foreign.translation import Translation
from shardtrain.config.problems import did_you_mean

_PARAMS = "optimizer.params"
_ADAM_OPTIONS = {"lr": float, "weight_decay": float, "betas": list[float], "eps": float, "amsgrad": bool}
_BUILT_IN: dict[str, tuple[str, dict[str, type]]] = {
    "adam": ("adamw", _ADAM_OPTIONS),
    "adamw": ("adamw", _ADAM_OPTIONS),
    "muon": ("muon", {"lr": float, "weight_decay": float, "momentum": float}),
    "sgd": (
        "sgd",
        {"lr": float, "weight_decay": float, "momentum": float, "dampening": float, "nesterov": bool},
    ),
}
# DeepSpeed looks any other type up in torch.optim.
_IN_TORCH = ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")
# All that DeepSpeed can build: its own optimizers in any case, and the rest exactly as they are spelt.
OWN_OPTIMIZERS = {"adagrad", "adam", "adamw", "lamb", "lion", "muadam", "muadamw", "muon", "musgd"}
TORCH_OPTIMIZERS = {*_IN_TORCH, "Adam", "AdamW", "LBFGS", "Muon", "SGD", "SparseAdam"}
SCHEDULERS = """LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR ChainedScheduler ConstantLR
    CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR LinearLR MultiStepLR
    MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR"""
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def translate_optimizer(config: Translation) -> None:
    if (kind := _type_of(config, "optimizer")) is None:
        return
    if config.source.get(f"{_PARAMS}.max_grad_norm") is not None:
        config.refuse(f"{_PARAMS}.max_grad_norm", "DeepSpeed refuses it here. Use gradient_clipping.")
    if kind.lower() not in OWN_OPTIMIZERS and kind not in TORCH_OPTIMIZERS:
        advice = did_you_mean(kind, TORCH_OPTIMIZERS)
        config.no_longer_read("optimizer.type", f"DeepSpeed 0.20 has no {kind!r}, and refuses it.{advice}")
    if kind.lower() in _BUILT_IN:
        _built_in(config, kind.lower())
    elif name := next((name for name in _IN_TORCH if name.lower() == kind.lower()), None):
        _from_torch(config, name)
    else:
        advice = did_you_mean(kind, _BUILT_IN) or " optimizer.factory takes any class."
        config.lacks("optimizer", f"the optimizer {kind!r} built in", advice)
    if config.recipe.get("optimizer.weight_decay"):  # DeepSpeed decays every parameter that it is handed
        config.put("optimizer.decay_norm_and_bias", True)
        config.put("optimizer.decay_embeddings", True)


def _built_in(config: Translation, kind: str) -> None:
    name, options = _BUILT_IN[kind]
    decoupled = config.take(f"{_PARAMS}.adam_w_mode", bool)
    decays = config.source.get(f"{_PARAMS}.weight_decay") not in (None, 0)
    if kind == "adam" and decoupled is False and decays:
        config.put("optimizer.factory", "torch.optim:Adam")
        config.put("optimizer.needs", "elements")
    else:
        config.put("optimizer.name", name)
    if kind == "adam" and decoupled is None and decays:
        config.warn("optimizer.type", "DeepSpeed's Adam is AdamW, unless params.adam_w_mode is false.")
    if kind == "muon":
        config.differs(
            "optimizer.type", "shardtrain's Muon has its own defaults, and its own rate for AdamW."
        )
    for option, option_type in options.items():
        config.carry(f"{_PARAMS}.{option}", option_type, f"optimizer.{option}")
    if config.take(f"{_PARAMS}.bias_correction", bool) is False:
        config.differs(
            f"{_PARAMS}.bias_correction", "shardtrain always corrects the bias, so early steps differ."
        )
    for key in config.unread(_PARAMS):
        option = key.removeprefix(f"{_PARAMS}.")
        if option in ("torch_adam", "fused", "foreach", "set_grad_none", "fp32_optimizer_states"):
            config.leave_out(key, "it chooses between implementations of the same step")
        else:
            config.warn(key, f"is not a known option of {kind}.{did_you_mean(option, options)}")
            config.differs(key, f"shardtrain's {name} has no such option.")


def _from_torch(config: Translation, name: str) -> None:
    config.put("optimizer.factory", f"torch.optim:{name}")
    config.carry(f"{_PARAMS}.lr", float, "optimizer.lr")
    config.carry(f"{_PARAMS}.weight_decay", float, "optimizer.weight_decay")
    for key in config.unread(_PARAMS):
        config.carry(key, type(config.source.get(key)), key.replace(_PARAMS, "optimizer.args", 1))


def translate_scheduler(config: Translation) -> None:
    if (kind := _type_of(config, "scheduler")) is None:
        return
    if kind not in SCHEDULERS.split():
        advice = did_you_mean(kind, SCHEDULERS.split())
        config.no_longer_read("scheduler.type", f"DeepSpeed 0.20 has no {kind!r}, and refuses it.{advice}")
    if kind not in _SCHEDULES:
        config.lacks("scheduler", f"the schedule {kind!r}", did_you_mean(kind, _SCHEDULES))
        return
    config.put("schedule.name", _SCHEDULES[kind])
    if warmup := _parameter(config, "warmup_num_steps", int, default=1000, least=1):
        config.put("schedule.warmup_steps", warmup)
        if _parameter(config, "warmup_type", str, default="log") != "linear":
            message = "DeepSpeed warms up along a logarithm unless this is linear; shardtrain, along a line."
            config.differs("scheduler.params.warmup_type", message)
    config.mark_if_auto("scheduler.params.warmup_num_steps", "schedule.warmup_steps")
    if kind != "WarmupLR":
        if config.source.get(key := "scheduler.params.total_num_steps") is None:
            config.refuse(key, f"is missing, and {kind} needs it.")
        config.carry(key, int, "train.steps", least=1)
    if kind == "WarmupCosineLR":
        config.put("schedule.min_lr_ratio", _parameter(config, "cos_min_ratio", float, default=1e-4) or 0.0)
    else:
        _peak_rate(config, kind)
    floor = "warmup_min_ratio" if kind == "WarmupCosineLR" else "warmup_min_lr"
    if _parameter(config, floor, float, default=0):
        config.differs(f"scheduler.params.{floor}", "shardtrain's warm-up starts from 0.")
    for key in config.unread("scheduler.params"):
        config.leave_out(key, "shardtrain's schedules have no such option")


def _peak_rate(config: Translation, kind: str) -> None:
    """These schedulers overwrite the optimizer's rate, and WarmupDecayLR does so even when given none."""
    peak = _parameter(config, "warmup_max_lr", float, default=1e-3 if kind == "WarmupDecayLR" else None)
    if peak is None:
        return
    if config.source.get(f"{_PARAMS}.lr", peak) != peak:
        config.ignored(f"{_PARAMS}.lr", f"the scheduler replaces it with its warmup_max_lr, {peak:g}")
    config.put("optimizer.lr", peak, "scheduler.params.warmup_max_lr")


def _parameter(config: Translation, name: str, kind: type, default: Any, least: int | None = None) -> Any:
    key = f"scheduler.params.{name}"
    return default if config.source.get(key) is None else config.take(key, kind, least)


def _type_of(config: Translation, block: str) -> str | None:
    if config.source.section(block) and config.source.get(f"{block}.type") is None:
        config.ignored(block, "DeepSpeed ignores the block, since it has no type")
    return config.take(f"{block}.type", str)
