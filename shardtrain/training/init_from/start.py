"""Where a run's first weights come from: `model.init_from`, and under LoRA, the files of the frozen ones."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from shardtrain.checkpoint.base_files import describe_base, find_base
from shardtrain.checkpoint.carried import saving_carried
from shardtrain.checkpoint.export.adapters import ADAPTER_CONFIG, is_in_plain_model
from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.saved import SavedWeights, open_saved
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import consulted_model
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf.conversion import locate, plain_twin
from shardtrain.hf.files import commit_of, weight_files
from shardtrain.hf.internals import plain_name
from shardtrain.hub import split_revision
from shardtrain.storage import as_path, is_url
from shardtrain.training.init_from.loading import Loaded, load_weights
from shardtrain.training.resuming.output_dir import WEIGHT_FOLDERS
from shardtrain.weights.blueprint import Blueprint
from shardtrain.weights.files import tensors_in
from shardtrain.weights.frozen_base import FrozenBase


@dataclass
class Start:
    """`ranks` all apply it together, and share the reading."""

    config: ModelConfig
    ranks: Group | None = None

    @property
    def resumed_shapes(self) -> dict[str, list[int]] | None:
        return None

    def apply(self, blueprint: Blueprint) -> Blueprint:
        blueprint = self._with_first_weights(blueprint)
        return saving_carried(blueprint, blueprint.carried())

    def _with_first_weights(self, blueprint: Blueprint) -> Blueprint:
        config = self.config
        if config.init_from:
            _require_finished(as_path(config.init_from))
            loaded = self._load(blueprint)
            if not blueprint.adapters:
                return loaded.blueprint
            base = loaded.base if self._saved.adapters else describe_base(str(self._saved.path), self.ranks)
            return self._refer_to(base, loaded.from_base, loaded.blueprint)
        if blueprint.adapters and config.source and config.pretrained and weight_files(config.source):
            name, commit = split_revision(config.source)[0], commit_of(config.source)
            base = describe_base(f"{name}@{commit}" if commit else name, self.ranks)
            return self._refer_to(base, _found_in(base, blueprint), blueprint)
        return blueprint

    @cached_property
    def _saved(self) -> SavedWeights:
        assert self.config.init_from is not None
        return open_saved(as_path(self.config.init_from), self.ranks)

    def _load(self, blueprint: Blueprint) -> Loaded:
        try:
            return load_weights(blueprint, self._saved, self.config, self.ranks, as_start=True)
        except UserError as error:
            raise UserError(f"model.init_from: {error}") from error

    def _refer_to(
        self, base: FrozenBase | None, in_base: Mapping[str, str], blueprint: Blueprint
    ) -> Blueprint:
        if base is None:
            return blueprint
        # A checkpoint may be pruned, and a model with code of its own could not be read without running it.
        can_borrow = (
            not self.config.trust_remote_code and as_path(base.folder).is_dir() and weight_files(base.folder)
        )
        frozen = {name for name, weight in blueprint.module.named_parameters() if not weight.requires_grad}
        borrowed = {name: key for name, key in in_base.items() if can_borrow and name in frozen}
        if can_borrow and (carried := blueprint.carried()):
            stored = tensors_in(weight_files(base.folder))
            borrowed |= {key: key for key in carried if key in stored}
        save_config = blueprint.save_config

        def name_the_base(folder: Path) -> None:
            assert save_config is not None
            save_config(folder)
            settings = json.loads((path := folder / ADAPTER_CONFIG).read_bytes())
            name, revision = (base.source, None) if is_url(base.source) else split_revision(base.source)
            path.write_text(
                json.dumps(settings | {"base_model_name_or_path": name, "revision": revision}, indent=2)
            )

        save = save_config if base.source == self.config.hf else name_the_base
        return replace(blueprint, base=replace(base, borrowed=borrowed), save_config=save)


@dataclass
class PastStart(Start):
    """Later weights are about to replace the first ones, which so matter only to a task that reads them."""

    resumed: Checkpoint | None = None
    may_be_read: bool = True

    @property
    def resumed_shapes(self) -> dict[str, list[int]] | None:
        return self.resumed.manifest.model.shapes if self.resumed else None

    def _with_first_weights(self, blueprint: Blueprint) -> Blueprint:
        if self.config.init_from and self.may_be_read:
            blueprint = self._load_or_refuse_later(blueprint)
        if self.resumed is None:
            return blueprint
        blueprint = replace(blueprint, carried=self.resumed.carried)
        if blueprint.adapters and (base := self.resumed.manifest.model.base):
            if base.borrowed:
                base = self.resumed.base = self._find_again(base, self.resumed.path)
            return self._refer_to(base, base.borrowed, blueprint)
        return blueprint

    def _load_or_refuse_later(self, blueprint: Blueprint) -> Blueprint:
        try:
            return self._load(blueprint).blueprint
        except UserError as error:
            message = f"{error}\nThis task compares the model with its first weights, so it still needs them."

            def refuse(*_: object) -> NoReturn:
                raise UserError(message)

            return replace(blueprint, weights=refuse)

    def _find_again(self, base: FrozenBase, checkpoint: Path) -> FrozenBase:
        hf, start = self.config.source, self.config.init_from
        # A start may be a run, or an adapter on other files.
        places = [start, f"{start}/final", base.folder, hf, base.source] if start else [hf]
        if (found := find_base(base, places, self.ranks)) is not None:
            return found
        raise UserError(
            f"{f'model.init_from: {start}' if start else f'model.hf: {hf}'} does not have the frozen weights "
            f"that {checkpoint} was trained on, which were in {base.folder}. Name a copy of those, or start "
            "again with --resume never or another output_dir."
        )


def start_of(recipe: Recipe, ranks: Group, resumed: Checkpoint | None) -> Start:
    _require_inputs_to_stay(recipe, is_resumed=resumed is not None)
    if resumed is not None:
        is_reference = consulted_model(recipe.task_name, recipe.task) == "reference"
        return PastStart(recipe.model, ranks, resumed, may_be_read=is_reference)
    return Start(recipe.model, ranks)


def _require_finished(run: Path) -> None:
    """Or a chain of commands would go on from a stage that failed, or was stopped half-way."""
    if (published := CheckpointFolder(run).published()) and not (run / "final").is_dir():
        raise UserError(
            f"model.init_from: {run} has not finished. Finish it, or name a checkpoint, such as "
            f"{published[max(published)]}."
        )


def _require_inputs_to_stay(recipe: Recipe, is_resumed: bool) -> None:
    output_dir, data = as_path(recipe.output_dir).expanduser().resolve(), recipe.data
    runs = {f"task.rewards.{index}.model": reward.model for index, reward in enumerate(recipe.task.rewards)}
    runs["model.init_from"] = None if is_resumed else recipe.model.init_from
    inputs = runs | {
        "model.hf": recipe.model.hf,
        "task.teacher": recipe.task.teacher,
        "data.tokenizer": data.tokenizer,
        "data.image_processor": data.image_processor,
    }
    for key, source in inputs.items():
        if source is None or not as_path(source).is_absolute():  # a hub id
            continue
        place = as_path(source).resolve()
        is_the_run = key in runs and place == output_dir
        if is_the_run or any(output_dir / name in (place, *place.parents) for name in WEIGHT_FOLDERS):
            raise UserError(
                f"{key}: {source} is in this run's own output_dir, whose contents it would move aside. "
                "Give this stage another output_dir."
            )


def _found_in(base: FrozenBase, blueprint: Blueprint) -> dict[str, str]:
    """The parameters that a pretrained model takes from its files as they are, and their names there."""
    model = blueprint.module
    tensors, _ = locate(plain_twin(model), tensors_in(weight_files(base.folder)))
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    # A classifier's head may be made anew, or reordered to suit the data's classes.
    body = f"{model.base_model_prefix}." if type(model).__name__.endswith("Classification") else ""
    found: dict[str, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        stored = tensors.get(plain_name(name)) if is_in_plain_model(name) and name.startswith(body) else None
        if stored is not None and stored.shape == parameter.shape:
            found.setdefault(first_names[parameter], plain_name(name))
    return found
