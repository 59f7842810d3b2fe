"""What sentence-transformers puts around a transformers model: read from `model.hf`, and exported again."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardtrain.config.problems import listed
from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.hf.factory import is_from_transformers
from shardtrain.hf.files import fetch
from shardtrain.hf.heads import CAUSAL_LM, MASKED_LM
from shardtrain.terminal import log
from shardtrain.weights.blueprint import Blueprint

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER = "sentence_bert_config.json"
_KINDS = ["Transformer", "Pooling", "Normalize"]
_FOLDERS = ["", "1_Pooling", "2_Normalize"]
# How its older releases name the modes, in the order in which their vectors are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Settings that would make sentence-transformers compute another embedding than the one that is trained.
_NOT_APPLIED = (
    "default_prompt_name",
    "truncate_dim",
    "processing_kwargs",
    "query_expansion",
    "tokenizer_args",
)


@dataclass(frozen=True)
class SentenceModules:
    """The contents of its files."""

    transformer: dict[str, Any]
    pooling: dict[str, Any]
    normalises: bool
    settings: dict[str, Any]

    @property
    def modes(self) -> list[str]:
        named = self.pooling.get("pooling_mode") or [
            m for m, flag in _FLAGS.items() if self.pooling.get(flag)
        ]
        return [named] if isinstance(named, str) else named or ["mean"]

    def save(self, folder: Path, seq_len: int) -> None:
        transformer = dict(self.transformer)
        if transformer.get("max_seq_length"):  # a text that was trained whole must not be cut
            transformer["max_seq_length"] = max(transformer["max_seq_length"], seq_len)
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(zip(_KINDS, _FOLDERS, strict=True))
        ]
        files = {
            _MODULES: modules[: 3 if self.normalises else 2],
            _TRANSFORMER: transformer,
            _SETTINGS: self.settings | {"similarity_fn_name": "cosine"},
            f"{_FOLDERS[1]}/config.json": self.pooling,
        }
        (folder / _FOLDERS[1]).mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def sentence_modules(config: ModelConfig, model: Any) -> SentenceModules:
    """The model's own. Without any: the mean over the tokens, or for a decoder the last one, normalised."""
    if type(model).__module__.startswith("sentence_transformers."):
        raise UserError("model.factory: for contrastive, name a sentence-transformers model in model.hf.")
    if config.source and (modules := _read(config.source, _MODULES)):
        return _stored(config.source, modules)
    mode, width = "mean", None
    if is_from_transformers(model):
        width = model.config.get_text_config().hidden_size
        if CAUSAL_LM.takes(model.config) and not MASKED_LM.takes(model.config):
            mode = "lasttoken"
    pooling = {"word_embedding_dimension": width, _FLAGS["mean"]: False} | {_FLAGS[mode]: True}
    return SentenceModules({"do_lower_case": False}, pooling, normalises=True, settings={})


def retrieval_prompts(config: ModelConfig) -> tuple[str, str]:
    """What sentence-transformers' `encode_query` and `encode_document` put before a text."""
    settings = _read(config.source, _SETTINGS) if config.source and not config.has_own_loss else None
    prompts = (settings or {}).get("prompts") or {}
    document = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
    return prompts.get("query") or "", document


def as_sentence_model(blueprint: Blueprint, config: ModelConfig, seq_len: int) -> Blueprint:
    modules, save_config = sentence_modules(config, blueprint.module), blueprint.save_config
    if (similarity := modules.settings.get("similarity_fn_name")) not in (None, "cosine"):
        log.warning(f"model.hf: {config.hf} compares by {similarity}. It is trained and exported for cosine.")
    if save_config is None or not is_from_transformers(blueprint.module):
        return blueprint

    def save(folder: Path) -> None:
        save_config(folder)
        modules.save(folder, seq_len)

    return replace(blueprint, save_config=save)


def _stored(source: str, modules: list[dict[str, Any]]) -> SentenceModules:
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (str(module.get("type")) for module in modules)
    ]
    if kinds not in (_KINDS, _KINDS[:2]) or modules[0].get("path"):
        _refuse(source, f"the modules {listed(kinds, 'and')}, where only {listed(_KINDS, 'and')} are known")
    if not (pooling := _read(source, f"{modules[1].get('path')}/config.json")):
        _refuse(source, "no config.json for its Pooling")
    found = SentenceModules(
        _read(source, _TRANSFORMER) or {}, pooling, len(kinds) == 3, _read(source, _SETTINGS) or {}
    )
    given = found.transformer | found.settings
    for key in filter(given.get, _NOT_APPLIED):
        _refuse(source, f"the setting {key}")
    for mode in set(found.modes) - _FLAGS.keys():
        _refuse(source, f"the pooling {mode}")
    if not pooling.get("include_prompt", True):
        _refuse(source, "the setting include_prompt: false")
    if given.get("do_lower_case") and not (_read(source, "tokenizer_config.json") or {}).get("do_lower_case"):
        _refuse(source, "the setting do_lower_case, with a tokenizer that keeps the case")
    return found


def _refuse(source: str, what: str) -> NoReturn:
    raise UserError(
        f"model.hf: {source} has {what}, so contrastive would train another embedding than "
        "sentence-transformers computes. Use another model, or build it in model.factory, with model.encode."
    )


def _read(source: str, name: str) -> Any:
    path = fetch(source, name)
    try:
        return json.loads(path.read_bytes()) if path else None
    except ValueError as error:
        raise UserError(f"model.hf: {path} is not JSON: {error}") from error


def _weighted(states_BTD: Tensor, weights_BT1: Tensor) -> Tensor:
    return (states_BTD * weights_BT1).sum(1) / weights_BT1.sum(1)


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted(states, mask.cumsum(1) * mask),
    "lasttoken": lambda states, mask: states.take_along_dim(mask.sum(1, keepdim=True) - 1, dim=1).squeeze(1),
}


def pooled(states_BTD: Tensor, mask_BT: Tensor, modes: Sequence[str]) -> Tensor:
    """For texts that are padded on the right. Several modes' vectors are put end to end."""
    return torch.cat([POOLINGS[mode](states_BTD, mask_BT[..., None]) for mode in modes], dim=1)
