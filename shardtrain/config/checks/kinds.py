"""Keys that belong to one kind of model, data, backend, optimizer or schedule.

Written beside another kind, such a key is an error. Inherited from under a layer that switches the kind,
it is dropped with a warning. These rules read raw values, so that they also speak when other keys are wrong.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from shardtrain.config.files.document import Document, dotted
from shardtrain.config.problems import Problem, listed
from shardtrain.config.schema.data import FORMAT_KEYS
from shardtrain.config.schema.optimizer import OPTIMIZERS, optimizer_kind
from shardtrain.config.schema.recipe import SECTIONS
from shardtrain.config.schema.task import TASKS, default_task


@dataclass(frozen=True)
class Rivals:
    """Keys of a section that exclude each other."""

    section: str
    names: tuple[str, ...]
    required: bool = False

    def given(self, document: Document) -> list[str]:
        return [name for name in self.names if document.get(dotted(self.section, name)) is not None]


@dataclass(frozen=True)
class Needs:
    """Keys of a section that have an effect only while `switch` is set, or is set to one of `choices`."""

    section: str
    names: tuple[str, ...]
    switch: str
    choices: tuple[str, ...] = ()
    other_switches: tuple[str, ...] = ()  # setting one of these does as well

    def met(self, document: Document) -> bool:
        if any(document.get(dotted(self.section, name)) is not None for name in self.other_switches):
            return True
        value = document.get(dotted(self.section, self.switch), _default(self.section, self.switch))
        if value is None and self.section == "task":
            value = default_task(str(document.get("data.format")).strip().lower())
        values = (
            [value, *own_formats(document)] if (self.section, self.switch) == ("data", "format") else [value]
        )
        return (
            any(str(v).strip().lower() in self.choices for v in values) if self.choices else value is not None
        )

    def __str__(self) -> str:
        switches = listed(dotted(self.section, name) for name in (self.switch, *self.other_switches))
        return switches + (f": {listed(self.choices)}" if self.choices else "")


def own_formats(document: Document) -> list[Any]:
    """What each source of a mixture, and then each named held-out set, says of its format. Else None."""
    mixture = document.get("data.mixture")
    parts = [*(mixture if isinstance(mixture, list) else ()), *document.section("data.eval").values()]
    return [part.get("format") if isinstance(part, dict) else None for part in parts]


def _of_some_kinds(section: str, switch: str, kinds: Mapping[str, tuple[str, ...]]) -> Iterator[Needs]:
    for key in dict.fromkeys(chain(*kinds.values())):
        yield Needs(section, (key,), switch, tuple(name for name, keys in kinds.items() if key in keys))


MODEL_KINDS = Rivals("model", ("name", "architecture", "hf", "factory"), required=True)
TRAINING_DATA = Rivals("data", ("train", "mixture"))
RIVALS = (
    MODEL_KINDS,
    Rivals("model", ("loss", "encode")),
    Rivals("data", ("format", "factory"), required=True),
    TRAINING_DATA,
    Rivals("data", ("eval", "eval_fraction")),
    Rivals("optimizer", ("name", "factory")),
    Rivals("schedule", ("name", "factory")),
    Rivals("schedule", ("warmup_steps", "warmup_ratio")),
    Rivals("train", ("steps", "epochs", "tokens"), required=True),
)
NEEDS = (
    Needs("model", ("pretrained", "trust_remote_code", "discard"), "hf"),
    Needs("model", ("lora",), "hf", other_switches=("architecture", "factory")),
    Needs("model", ("encode",), "batch_loss"),
    Needs("model", ("batch_loss",), "encode"),
    Needs("model", ("predict",), "score"),
    Needs("model", ("score",), "predict"),
    Needs("model", ("init_except",), "init_from"),
    Needs("data", ("train", "mixture", "eval", "cache_dir"), "format"),
    Needs("data", ("args", "already_sharded"), "factory"),
    *_of_some_kinds("data", "format", FORMAT_KEYS),
    *_of_some_kinds("task", "name", {name: spec.keys for name, spec in TASKS.items()}),
    Needs("backend", ("stage", "deepspeed"), "name", ("deepspeed",)),
    Needs("backend", ("reshard_after_forward", "reduce_dtype"), "name", ("fsdp", "auto")),
    Needs("backend", ("loss_scale",), "precision", ("fp16",)),
    Needs("schedule", ("args",), "factory"),
    Needs("sync", ("every", "lr", "momentum", "compression_bits", "offload"), "name"),
    Needs("schedule", ("decay_steps",), "name", ("wsd",)),
    Needs("schedule", ("min_lr_ratio",), "name", ("cosine", "linear", "wsd")),
)


def kind_problems(document: Document) -> Iterator[Problem]:
    for rivals in RIVALS:
        given = rivals.given(document)
        if len(given) > 1:
            message = f"cannot be given with {given[0]}. Keep one of {listed(given, 'and')}."
            yield Problem(dotted(rivals.section, given[-1]), message)
        elif rivals.required and not given and isinstance(document.get(rivals.section), dict):
            yield Problem(rivals.section, f"needs one of {listed(rivals.names, 'and')}.")
    if document.get("data.format") and not TRAINING_DATA.given(document):
        yield Problem("data.train", "is missing. Give the files to train on, or data.mixture.")
    for needs in NEEDS:
        for name in () if needs.met(document) else needs.names:
            key, default = dotted(needs.section, name), _default(needs.section, name)
            if document.get(key, default) != default:
                yield Problem(key, f"has an effect only with {needs}. Set that, or remove this key.")


def stale_keys(base: Document, layer: Document, merged: Document) -> Iterator[tuple[str, str]]:
    """Keys of `base` that belong to a kind that `layer` replaces, each with the key that replaces it."""
    for rivals in RIVALS:
        if chosen := rivals.given(layer):
            for name in rivals.given(base):
                if name not in chosen:
                    yield dotted(rivals.section, name), dotted(rivals.section, chosen[0])
    for needs in NEEDS:
        if needs.met(base) and not needs.met(merged):
            for name in needs.names:
                yield dotted(needs.section, name), dotted(needs.section, needs.switch)
    if _model_kind(base) and _model_kind(layer) not in ("", _model_kind(base)):
        yield "model.args", dotted("model", MODEL_KINDS.given(layer)[0])
    if base.get("backend.stage") == 3 != merged.get("backend.stage"):
        tuning = "backend.deepspeed.zero_optimization"
        yield from (
            (dotted(tuning, name), "backend.stage") for name in base.section(tuning) if "stage3_" in name
        )
    yield from _stale_optimizer_options(base, merged)


def _model_kind(document: Document) -> str:
    return str(document.get("model.name", "".join(MODEL_KINDS.given(document)))).lower()


def _stale_optimizer_options(base: Document, merged: Document) -> Iterator[tuple[str, str]]:
    old, new = (optimizer_kind(document.section("optimizer")) for document in (base, merged))
    if old == new or old not in OPTIMIZERS or new not in OPTIMIZERS:
        return
    groups = base.get("optimizer.groups")
    indices = range(len(groups) if isinstance(groups, list) else 0)
    for section in ["optimizer", *(f"optimizer.groups.{index}" for index in indices)]:
        for name in base.section(section):
            was_an_option = name in OPTIMIZERS[old].model_fields or (old == "factory" and name != "match")
            if was_an_option and name not in OPTIMIZERS[new].model_fields:
                yield dotted(section, name), "optimizer.factory" if new == "factory" else "optimizer.name"


def _default(section: str, name: str) -> Any:
    return SECTIONS[section].model_fields[name].get_default(call_default_factory=True)
