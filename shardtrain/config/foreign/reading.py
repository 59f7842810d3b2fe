"""The two uses of another tool's config: to check it as it is, and to import it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardtrain.config.batch import BatchSizes, resolve_batch
from shardtrain.config.checks.validation import validate
from shardtrain.config.files.document import Document
from shardtrain.config.files.formats import format_of
from shardtrain.config.files.yaml_io import dump_yaml
from shardtrain.config.foreign.accelerate import translate_accelerate
from shardtrain.config.foreign.deepspeed import BATCH_KEYS, translate_deepspeed
from shardtrain.config.foreign.translation import Translation
from shardtrain.config.loading.layers import merge, parse_overrides
from shardtrain.config.plan import aligned
from shardtrain.config.problems import InvalidConfig, Problem, counted, raise_if_fatal, shown, warning
from shardtrain.config.ranks import Ranks
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.optimizer import OPTIMIZERS, optimizer_kind
from shardtrain.config.schema.recipe import SECTIONS, BatchConfig
from shardtrain.config.splits import EXPERTS, TENSORS

PLACEHOLDER_STEPS = 1000


@dataclass(frozen=True)
class Checked:
    """What a config means on a number of ranks."""

    config: Translation
    ranks: Ranks
    batch: BatchSizes | None  # None if the training script decides
    warnings: list[Problem]

    @property
    def replicas(self) -> int:
        backend = self.config.recipe.section("backend")
        unsharded = backend["name"] == "ddp" or backend.get("stage") == 0
        per_copy = self.config.model_parallel // backend.get("context_parallel", 1)
        return self.ranks.size // per_copy if unsharded else backend.get("replicas", 1)

    def describe(self) -> list[str]:
        recipe, sharing = self.config.recipe, self.config.model_parallel
        backend = {key: value for key, value in recipe.section("backend").items() if key != "deepspeed"}
        split = f"; {self.ranks.size // sharing} of them take different samples" if sharing > 1 else ""
        limit = recipe.get("train.max_grad_norm")
        unclipped = "none" if backend["name"] == "deepspeed" else "set by the training script"
        batch = self.batch.describe(BATCH_KEYS) if self.batch else [("batch", "set by the training script")]
        engine = ", ".join([backend.pop("name"), *(f"{key} {value}" for key, value in backend.items())])
        clipping = f"to a global norm of {limit:g}" if limit else unclipped
        ranks = f"{self.ranks}{split}"
        return aligned([("ranks", ranks), *batch, ("backend", engine), ("clipping", clipping)])


def translate(document: Document, overrides: Sequence[str] = ()) -> Translation:
    layer, problems = parse_overrides(overrides)
    source = Document(merge(document.values, layer.values), document.origins | layer.origins)
    config = Translation(source, problems=problems)
    (translate_deepspeed if format_of(document.values) == "DeepSpeed" else translate_accelerate)(config)
    for name, schema in _schemas(config.recipe).items():
        if name in config.recipe.values:
            config.problems += config.recipe.locate(validate(schema, config.recipe.values[name], name)[1])
    return config


def check(config: Translation, ranks: Ranks) -> Checked:
    """Raises `InvalidConfig` where the config's own tool would fail."""
    problems = [*config.problems, *config.outdated, *config.unsupported]
    batch = None
    if ranks.size % config.model_parallel:
        message = f"Each sample is split over {config.model_parallel} ranks, which does not divide {ranks}."
        problems.append(Problem("", f"{message} Give --world-size."))
    elif not any(problem.fatal and problem.key in BATCH_KEYS for problem in problems):
        try:
            batch = _batch(config, ranks.size // config.model_parallel, problems)
        except InvalidConfig as invalid:
            problems += invalid.errors
    problems = config.source.locate(problems)
    raise_if_fatal(problems)
    return Checked(config, ranks, batch, problems)


def _batch(config: Translation, ranks: int, problems: list[Problem]) -> BatchSizes | None:
    given = BatchConfig(**config.recipe.section("batch"))
    if not (given.train_batch_size or given.micro_batch_size):
        if format_of(config.source.values) == "accelerate":
            return None
        if any(config.source.get(key) == "auto" for key in BATCH_KEYS[:2]):
            advice = f"To see the numbers on {counted(ranks, 'rank')}, add {BATCH_KEYS[1]}=N."
            problems.append(warning(BATCH_KEYS[0], f'"auto" is for the training script to fill in. {advice}'))
            return None
    return resolve_batch(given, ranks, BATCH_KEYS)


def import_recipe(
    config: Translation, drop_unsupported: bool = False
) -> tuple[str, list[tuple[str, Problem]]]:
    """YAML that needs only a model and data, and a labelled note on all that it does not carry over."""
    unsupported = [
        replace(
            problem, fatal=True, message=f"{problem.message}\nTo import the rest, add --drop-unsupported."
        )
        for problem in ([] if drop_unsupported else config.unsupported)
    ]
    raise_if_fatal(config.source.locate([*config.problems, *unsupported]))
    _move_to_fsdp(config)
    sections, placeholders = _complete(config)
    changed = [*config.unsupported, *config.differences]
    explained = {problem.message for problem in config.left_out}
    notes = {
        "left out": config.left_out,
        "note": [problem for problem in config.problems if problem.message not in explained],
        "placeholder": placeholders,
        "CHANGES THE RESULT": changed,
    }
    comments = [
        "Add `model` and `data` to make this a recipe.",
        *(f"Placeholder, {problem.key}: {problem.message}" for problem in placeholders),
        *(f"Changes the result, {problem.key}: {problem.message}" for problem in changed),
    ]
    header = "".join(f"# {' '.join(comment.split())}\n" for comment in comments)
    return header + dump_yaml(sections), [(label, note) for label, found in notes.items() for note in found]


def _move_to_fsdp(config: Translation) -> None:
    """The only backend that splits weights. The weights that a recipe trains do not depend on it."""
    recipe = config.recipe
    split = next(filter(recipe.get, (TENSORS, EXPERTS)), None)
    if split is None or (name := recipe.get("backend.name")) == "fsdp":
        return
    for key in ("backend.stage", "backend.deepspeed"):
        recipe.remove(key)
    recipe.set("backend.name", "fsdp")
    config.leave_out(f"backend.name: {name}", f"{split} needs fsdp, which takes its place and its tuning's")


def _complete(config: Translation) -> tuple[dict[str, Any], list[Problem]]:
    """Fill in what a recipe must state and these configs leave to a training script."""
    recipe, placeholders = config.recipe, []
    if len(recipe.section("batch")) == len(BATCH_KEYS):
        recipe.remove("batch.grad_accum_steps")
        config.leave_out(BATCH_KEYS[2], "it follows from the other two sizes, on any number of ranks")
    if not (recipe.get("batch.train_batch_size") or recipe.get("batch.micro_batch_size")):
        recipe.set("batch.micro_batch_size", 1)
        placeholders.append(warning("batch.micro_batch_size", "use your script's batch size per device."))
    if not recipe.get("train.steps"):
        recipe.set("train.steps", PLACEHOLDER_STEPS + recipe.get("schedule.warmup_steps", 0))
        placeholders.append(warning("train.steps", "use your script's number of steps, or train.epochs."))
    # Sizes and steps are settled above. The rate is the script's also where the file does not mention it.
    open_keys = [key for key in config.auto if not key.startswith(("batch.", "train.steps", "optimizer.lr"))]
    for key in ([] if recipe.get("optimizer.lr") is not None else ["optimizer.lr"]) + open_keys:
        placeholders.append(
            warning(key, f"use your script's value. Until then {_value_in_effect(recipe, key)}.")
        )
    return {name: recipe.values[name] for name in SECTIONS if name in recipe.values}, placeholders


def _schemas(recipe: Document) -> dict[str, type[Section]]:
    return SECTIONS | {"optimizer": OPTIMIZERS[optimizer_kind(recipe.section("optimizer"))]}


def _value_in_effect(recipe: Document, key: str) -> str:
    section, _, name = key.partition(".")
    declared = _schemas(recipe)[section].model_fields.get(name)
    value = recipe.get(key, declared and declared.default)
    return "the default applies" if value is None else f"it is {shown(value)}"
