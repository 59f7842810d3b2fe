"""The values of a Hugging Face model's parameters, one parameter at a time."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.seeds import derive_seed
from shardtrain.terminal import log


class SeededWeights:
    """Runs the model's own initialisation on a weightless twin in which only one parameter is real."""

    def __init__(self, twin: Any, seed: int) -> None:
        self._twin = twin
        self._seed = seed

    @torch.no_grad()
    def __call__(self, name: str) -> Tensor:
        *path, attribute = name.split(".")
        lineage = [self._twin.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
        owner, placeholder = lineage[0], getattr(lineage[0], attribute)
        value = torch.full(placeholder.shape, torch.nan)
        setattr(owner, attribute, nn.Parameter(value))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, name))
            for module in lineage:  # innermost first: a parent may rescale its children
                self._twin._init_weights(module)
            if value.isnan().any() and hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
        value = getattr(owner, attribute).detach()
        setattr(owner, attribute, placeholder)
        if value.isnan().any():
            raise UserError(f"model.hf: the model's code does not say how to initialise {name}.")
        return value


class PretrainedWeights:
    """Reads from the model's safetensors files. Nothing is downloaded until a weight is asked for."""

    def __init__(self, model: Any, config: ModelConfig) -> None:
        self._config = config
        self._architecture = model.config
        self._prefix = f"{model.base_model_prefix}."
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        persistent = model.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}

    def __call__(self, name: str) -> Tensor:
        value = self._converted[name] if self._locations is None else _read(*self._locations[name])
        if value.shape != self._shapes[name]:
            raise UserError(
                f"model.args: {name} is {list(value.shape)} in {self._config.hf}, but these arguments make "
                f"it {list(self._shapes[name])}. Set model.pretrained: false to start from random weights."
            )
        return value.to(torch.float32, copy=True)  # a copy, so that the file is unmapped

    @cached_property
    def _locations(self) -> dict[str, tuple[Path, str]] | None:
        """The file and key of each tensor, or None where the files need transformers' conversions."""
        stored: dict[str, tuple[Path, str]] = {}
        for path in self._safetensors_files():
            with safe_open(path, "pt") as file:
                stored |= {key.removeprefix(self._prefix): (path, key) for key in file.keys()}  # noqa: SIM118
        wanted = {name: name.removeprefix(self._prefix) for name in (*self._shapes, *self._buffers)}
        if not stored.keys() >= set(wanted.values()):
            return None
        for name, buffer in self._buffers.items():
            buffer.copy_(_read(*stored[wanted[name]]))
        return {name: stored[key] for name, key in wanted.items()}

    @cached_property
    def _converted(self) -> dict[str, Tensor]:
        log.warning(f"The files of {self._config.hf} need converting, so each rank loads them whole, once.")
        try:
            model = require("transformers", "hf").AutoModelForCausalLM.from_pretrained(
                self._config.hf, config=self._architecture, trust_remote_code=self._config.trust_remote_code
            )
        except (OSError, RuntimeError) as error:
            raise UserError(f"model.hf: cannot load the weights of {self._config.hf}: {error}") from error
        weights = model.state_dict()
        for name, buffer in self._buffers.items():
            buffer.copy_(weights[name])
        return weights

    def _safetensors_files(self) -> list[Path]:
        cached_file = require("transformers.utils", "hf").cached_file

        def fetch(name: str) -> str | None:
            return cached_file(self._config.hf, name, _raise_exceptions_for_missing_entries=False)

        if single := fetch("model.safetensors"):
            return [Path(single)]
        if index := fetch("model.safetensors.index.json"):
            names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return [Path(path) for name in names if (path := fetch(name))]
        return []


def _read(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)
