"""Holds a run's export, as the standard loader reads it in a fresh process, against the trained model."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils._pytree import tree_leaves

from shardtrain.checkpoint.export.adapters import ADAPTER_FILE
from shardtrain.checkpoint.export.weights import Export
from shardtrain.checkpoint.format import BUFFER
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.formats.chat.image_files import read_image
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.extras import require
from shardtrain.hf import reloading
from shardtrain.hf.factory import is_from_transformers
from shardtrain.hf.quantization import stored_format
from shardtrain.hf.saving import loader_of
from shardtrain.hf.sentence import pooled, sentence_modules
from shardtrain.hf.token_limits import vocabulary_of
from shardtrain.hf.traits import is_encoder_decoder
from shardtrain.models.buffers import load_buffers
from shardtrain.training.inputs import open_task

ALLOWED = 1e-4  # of the largest output
SAMPLES, TOKENS = 4, 64
_QUESTION = "What is this?"
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Reloaded:
    in_words: str
    is_sound: bool = True


def reload_export(recipe: Recipe, path: Path, batch: Any, scratch: Path) -> Reloaded:
    """Both sides compute in fp32 on the host, since rounding would hide a few steps' worth of training."""
    checkpoint = Checkpoint(path)
    if not (path / "assets" / "config.json").exists():
        return Reloaded("not checked; only a transformers model has a standard loader.")
    data, blueprint = open_task(recipe)
    blueprint = replace(blueprint, weights=checkpoint.read_range)
    model: Any = blueprint.module
    kind = loader_of(model, recipe.model.trust_remote_code) if is_from_transformers(model) else None
    if kind is None or not (inputs := _inputs(model, batch)):
        return Reloaded(
            f"not checked; {'its batches are not' if kind else 'its class is not'} transformers'."
        )
    Export(checkpoint).write(folder := scratch / "export")
    if (folder / ADAPTER_FILE).exists():  # peft puts it on the base as that is stored
        if recipe.model.source and stored_format(recipe.model.source):
            return Reloaded("not checked; transformers would compute with its quantized base in 16 bits.")
        blueprint = replace(blueprint, quantized={})
    blueprint.fill(model.parameters(), _HOST)
    load_buffers(model, checkpoint.read_tensors(BUFFER))
    if vision := getattr(data.files_format, "vision", None):
        own, inputs = _question_on_an_image(vision, data.tokenizer, scratch / "image.png")
    expected = reloading.first_output(model, own if vision else inputs)
    if (folder / "modules.json").exists() and find_spec("sentence_transformers"):
        kind, modules = "SentenceTransformer", sentence_modules(recipe.model, model)
        expected = pooled(expected, inputs["attention_mask"], modules.modes)
        expected = normalize(expected) if modules.normalises else expected
    order = {"folder": str(folder), "inputs": inputs, "kind": kind, "tokens": vocabulary_of(model)}
    torch.save(order | {"trust_remote_code": recipe.model.trust_remote_code}, scratch / "order.pt")
    del blueprint, model
    # -P: the script's own folder has files whose names would hide other packages.
    command = [
        sys.executable,
        "-P",
        reloading.__file__,
        str(scratch / "order.pt"),
        str(scratch / "result.pt"),
    ]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        reason = (process.stderr.strip().splitlines() or [f"status {process.returncode}"])[-1]
        return Reloaded(f"MISMATCH; a fresh process cannot load it: {reason}", is_sound=False)
    result = torch.load(scratch / "result.pt", weights_only=True)
    # The source had these to spare too. transformers may report them under another prefix.
    spare = tuple(f"{'.'.join(key.split('.')[-2:])} is unexpected" for key in checkpoint.carried())
    problems = [problem for problem in result["problems"] if not problem.endswith(spare)]
    return _judged(expected, result["loader"], result["output"], problems)


def _question_on_an_image(
    vision: Vision, tokenizer: Any, file: Path
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """As training would give it to the model, and as a user gives it to the export's own processor."""
    noise = np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8)
    require("PIL.Image", "vision").fromarray(noise).save(file)
    read_image(file, vision.longest_side)[0].save(file)  # a processor knows nothing of that limit
    parts = [{"type": "image", "path": str(file)}, {"type": "text", "text": _QUESTION}]
    ids, images = vision.question(tokenizer, [{"role": "user", "content": _QUESTION}], [file], "verify")
    own = {"input_ids": torch.tensor([ids])} | vision.inputs(torch.tensor([ids]), [images])
    return own, {"messages": [{"role": "user", "content": parts}]}


def _judged(expected: Tensor, loader: str, output: Tensor, problems: list[str]) -> Reloaded:
    if output.shape != expected.shape:
        problems = [*problems, f"the outputs are {list(output.shape)}, not {list(expected.shape)}"]
    if problems:
        return Reloaded(f"MISMATCH; in {loader}, {'; '.join(problems[:5]):.500}.", is_sound=False)
    gap = ((output - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()
    found = f"in {loader}, its outputs are {gap:.1e} from the trained model's, and {ALLOWED:.0e} is allowed."
    return Reloaded(f"ok; {found}") if gap <= ALLOWED else Reloaded(f"MISMATCH; {found}", is_sound=False)


def _inputs(model: Any, batch: Any) -> dict[str, Tensor]:
    """A few samples of the first part of a batch that the model can take."""
    main = model.main_input_name

    def has_it(part: Any) -> bool:
        return isinstance(part, Mapping) and main in part

    named = next(filter(has_it, tree_leaves(batch, is_leaf=has_it)), None)
    if named is None and isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
        named = {main: batch[0]}
    if named is None:
        return {}
    inputs = {
        key: named[key][:SAMPLES].cpu() for key in (main, "attention_mask", "token_type_ids") if key in named
    }
    if main == "input_ids" and not is_encoder_decoder(model):
        inputs = {key: ids[:, :TOKENS] for key, ids in inputs.items()}  # or the logits take gigabytes
    if "labels" in named and is_encoder_decoder(model) and model.can_generate():
        inputs["labels"] = named["labels"][:SAMPLES, :TOKENS].cpu().contiguous()
    return inputs
