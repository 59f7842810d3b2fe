"""The small files beside a model's weights, which loaders need to compute what training did."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardtrain.hf.files import fetch
from shardtrain.hf.saving import config_from

GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)
# transformers no longer saves these, and converters such as llama.cpp's still read them.
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
_CUTS_OR_PADS = re.compile(rb'"(truncation|padding)": ?\{')  # they come first, and the rest is slow to parse
_DTYPE_KEYS = ("dtype", "torch_dtype")
_LOADING_ARGUMENTS = ("local_files_only", "is_local", "name_or_path", "revision", "trust_remote_code")


def spell_config_as_source(source: str, folder: Path) -> None:
    """Makes the config the source's own file with our changes, where that means the same.

    transformers renames keys as it loads them, and other tools would miss a `rope_theta` without a word.
    """
    if not (path := folder / "config.json").exists() or not (original := fetch(source, path.name)):
        return
    ours, theirs = _read(path), _read(original)
    for part in (theirs, theirs.get("text_config") or {}):  # an export is never quantized
        part.pop("quantization_config", None)
    if (as_loaded := config_from(theirs)) is None:
        return
    patched = _with_changes(theirs, json.loads(as_loaded.to_json_string()), ours)
    if patched is not None and config_from(patched).to_dict() == config_from(ours).to_dict():
        _write(path, patched)


def _with_changes(spelt: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> Any:
    """None if a setting has changed that `spelt` has under other keys, which would then be stale."""
    patched = dict(spelt)
    for key in [key for key in after if after[key] != before.get(key)]:
        if key == "rope_parameters" and key not in spelt:
            return None
        patched[key] = after[key]
        if key.endswith("config") and all(
            isinstance(each.get(key), Mapping) for each in (spelt, before, after)
        ):
            patched[key] = _with_changes(spelt[key], before[key], after[key]) or after[key]
    return patched


def copy_processor_files(source: str, folder: Path) -> None:
    _copy(source, _PROCESSOR_FILES, folder)


def copy_processor(source: str, folder: Path) -> None:
    """Unless the data's own has been saved, since the model was then trained with that."""
    if not any((folder / name).exists() for name in _PROCESSOR_FILES):
        copy_processor_files(source, folder)
    if not (folder / "chat_template.jinja").exists():
        _copy(source, ["chat_template.json"], folder)


def complete_tokenizer(source: str, folder: Path, is_altered: bool) -> None:
    """Puts the source's own files in place of the saved ones, unless it was altered or given a padding token.

    Otherwise it adds what saving left out, and takes out how the tokenizer was loaded and last called.
    """
    if not (path := folder / "tokenizer_config.json").exists():
        return
    _copy(source, _VOCABULARIES, folder)
    own = {name: file for name in _TOKENIZER_FILES if not is_altered and (file := fetch(source, name))}
    if own.keys() >= set(_TOKENIZER_FILES[:2]) and _padding(own[path.name]) == _padding(path):
        for name, file in own.items():
            shutil.copyfile(file, folder / name)
        return
    _write(path, {key: value for key, value in _read(path).items() if key not in _LOADING_ARGUMENTS})
    if (path := folder / "tokenizer.json").exists() and _CUTS_OR_PADS.search(path.read_bytes(), endpos=512):
        as_it_came = _read(original) if (original := fetch(source, path.name)) else {}
        _write(path, _read(path) | {key: as_it_came.get(key) for key in ("truncation", "padding")})


def start_as_trained(model: Any, folder: Path, empty_target: Sequence[int]) -> None:
    """Has `generate` begin as the decoder's inputs did. `empty_target` is the framing around no text."""
    if not empty_target or not model.can_generate():
        return
    wanted: dict[str, int | None] = {}
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):  # mBART's takes the last token
        wanted["decoder_start_token_id"] = int(shift(torch.tensor([empty_target]))[0, 0])
    if _read(folder / "tokenizer_config.json").get("tgt_lang"):
        has_prefix = empty_target[0] != model.config.eos_token_id
        wanted["forced_bos_token_id"] = empty_target[0] if has_prefix else None
    path = folder / GENERATION_CONFIG
    settings = _read(path) if path.exists() else model.generation_config.to_diff_dict()
    if any(settings.get(key) != value for key, value in wanted.items()):
        settings.pop("_from_model_config", None)
        _write(path, settings | wanted)


def with_dtype(config: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """In its parts' configs too, where they state one."""
    parts = {
        key: with_dtype(part, dtype)
        for key, part in config.items()
        if isinstance(part, Mapping) and key.endswith("config") and any(map(part.get, _DTYPE_KEYS))
    }
    keys = [key for key in _DTYPE_KEYS if key in config] or ["dtype"]
    return {**config, **parts, **dict.fromkeys(keys, str(dtype).removeprefix("torch."))}


def _padding(tokenizer_config: Path) -> str | None:
    token = _read(tokenizer_config).get("pad_token")
    return token.get("content") if isinstance(token, Mapping) else token


def _copy(source: str, names: Sequence[str], folder: Path) -> None:
    for name in names:
        if not (folder / name).exists() and (path := fetch(source, name)):
            shutil.copyfile(path, folder / name)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
