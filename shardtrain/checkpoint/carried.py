"""Tensors that a checkpoint keeps only for its export, such as a vision tower's."""

from dataclasses import replace
from pathlib import Path

from shardtrain.weights.blueprint import Blueprint
from shardtrain.weights.files import tensors_in
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.safetensors_file import TensorFile

_FILE = "carried.safetensors"  # among the assets. Those in the files of LoRA's base are borrowed instead


def saving_carried(blueprint: Blueprint, carried: dict[str, LazyTensor]) -> Blueprint:
    """The blueprint, which writes these with its config."""
    save_config, borrowed = blueprint.save_config, blueprint.base.borrowed if blueprint.base else {}
    own = {key: tensor for key, tensor in carried.items() if key not in borrowed}

    def save(assets: Path) -> None:
        assert save_config is not None
        save_config(assets)
        with (assets / _FILE).open("wb") as file:
            file.writelines(TensorFile(own).chunks())

    return replace(blueprint, save_config=save if own else save_config, carried=carried.copy)


def read_carried(assets: Path) -> dict[str, LazyTensor]:
    return tensors_in(assets.glob(_FILE))
