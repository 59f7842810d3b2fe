"""A trained reward model, whole on one device."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError, first_line
from shardtrain.extras import require
from shardtrain.hf.config import stored_config
from shardtrain.hf.files import fetch
from shardtrain.hf.token_limits import context_of
from shardtrain.hub import load_tokenizer, split_revision


def count_parameters(source: str, key: str, trusted: bool) -> int:
    """From its config alone. An adapter counts as its base."""
    kind = require("transformers", "hf").AutoModelForSequenceClassification
    with _loading(source := _export_of(source), key):
        if adapter := fetch(source, "adapter_config.json"):
            source = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        config = stored_config(ModelConfig(hf=source, args={"num_labels": 1}, trust_remote_code=trusted))
        with torch.device("meta"):
            return kind.from_config(config, trust_remote_code=trusted).num_parameters()


@contextmanager
def _loading(source: str, key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, UserError) as error:
        reason = first_line(error).removeprefix("model.hf: ")
        raise UserError(f"{key}: cannot load {source} as a model with one output: {reason}") from error


def _export_of(source: str) -> str:
    return str(final) if (final := Path(source, "final")).is_dir() else source


class RewardScorer:
    """Called as a reward function is. It reads a text as `reward_model` trains on one."""

    def __init__(self, source: str, key: str, precision: str, trusted: bool) -> None:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else "cpu"
        has_bf16 = device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bf16 and precision != "fp32" else torch.float32
        name, revision = split_revision(source := _export_of(source))
        kind = require("transformers", "hf").AutoModelForSequenceClassification
        options = {"revision": revision, "trust_remote_code": trusted, "dtype": dtype, "num_labels": 1}
        with _loading(source, key):
            self._tokenizer = load_tokenizer(source, trusted)
            model, report = kind.from_pretrained(name, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{key}: {source} has no {missing[0]}. Train it with task.name: reward_model.")
        self._model, self._key = model.to(device).eval(), key
        if self._tokenizer.pad_token_id is not None:  # an adapter's base may know of none
            model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        """One at a time, so that no score depends on another text or its padding."""
        rows = [self._ids(*pair) for pair in zip(prompts, completions, strict=True)]
        context = context_of(self._model)
        if context and (longest := max(map(len, rows))) > context:
            raise UserError(
                f"{self._key}: it takes {context:,} tokens, and a prompt with its reply has {longest:,}. "
                "Lower task.max_completion_length."
            )
        scores = [self._model(torch.tensor([ids], device=self._model.device)).logits[0, 0] for ids in rows]
        return torch.stack(scores).tolist()

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(prompt, str):
            text = tokenizer.apply_chat_template(prompt + completion, tokenize=False)
            return tokenizer.encode(text, add_special_tokens=False)
        ids = tokenizer.encode(prompt + completion)
        is_ended = tokenizer.eos_token_id is None or tokenizer.encode("a")[-1] in tokenizer.all_special_ids
        return ids if is_ended else [*ids, tokenizer.eos_token_id]
