"""What a run gives its exports: small files and facts in each checkpoint, and a check before step 1."""

import re
from collections import Counter
from pathlib import Path

import torch

from shardtrain.backends.precision import DTYPES
from shardtrain.checkpoint.export.all_ranks import SharedExport
from shardtrain.checkpoint.export.contents import adapter_of, needs_whole_model, stored_tensors, whole_model
from shardtrain.checkpoint.export.weights import REMOTE_FILE_BYTES, Export
from shardtrain.checkpoint.format import ORIGIN, StoredOrigin
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.framing import FramingTokenizer
from shardtrain.errors import RunError
from shardtrain.hf import companions, users_peft
from shardtrain.hf.files import weight_files
from shardtrain.hf.internals import plain_name
from shardtrain.hf.saving import typical_keys
from shardtrain.models.buffers import saved_buffers
from shardtrain.preflight.harness import Finding
from shardtrain.storage import as_path, is_remote
from shardtrain.training.job import Job
from shardtrain.training.resuming.identity import deciding_keys
from shardtrain.weights.files import raw_tensors_in, tensors_in

_TOKENIZER_KEYS = ("chat_template", "special_tokens", "src_lang", "tgt_lang")  # of `data`, which alter it


def open_export(job: Job, checkpoint: Checkpoint, folder: Path) -> SharedExport:
    """All ranks ask. LoRA's base may have moved since the checkpoint, or changed since the start."""
    if job.record.base is not None and needs_whole_model(checkpoint):
        checkpoint.find_base(job.record.base.folder, job.world.everyone)
    dtype: str = job.plan.recipe.export.dtype
    if dtype == "source":
        dtype = (checkpoint.manifest.values.get(ORIGIN) or describe_origin(job))["dtype"]
    file_bytes = REMOTE_FILE_BYTES if is_remote(folder) else None
    return SharedExport(Export(checkpoint, DTYPES[dtype], file_bytes=file_bytes), folder, job.world.everyone)


def check_export(job: Job, assets: Path) -> Finding:
    """Its names and shapes are known before any weight is trained."""
    record, blueprint = job.record, job.blueprint
    if blueprint.save_config is None:
        return Finding()
    tensors = stored_tensors(record, lambda *_: torch.empty(0), saved_buffers(blueprint.module))
    identity, keys = deciding_keys(job.plan.recipe), describe_origin(job)["keys"]
    try:
        whole_model(record, tensors, blueprint.carried(), assets, identity, keys, torch.float32)
        if record.adapters:
            trained = {shard.name for shard in job.backend.shards if shard.trainable}
            adapter_of(record, tensors, trained, assets, identity, torch.float32)
    except RunError as error:
        return Finding(f"model: {error} To train it all the same, build it in model.factory.")
    return Finding()


def describe_origin(job: Job) -> StoredOrigin:
    """The files that a run started from need not outlast its first checkpoint."""
    model, module = job.plan.recipe.model, job.blueprint.module
    origin: StoredOrigin = {"dtype": "fp32", "keys": None, "data": [], "peft_keys": {}}
    if job.resumed is not None and ORIGIN in job.resumed.manifest.values:
        origin |= job.resumed.manifest.values[ORIGIN]
    else:
        start = model.init_from
        places = (
            [start, f"{start}/final"]
            if start
            else [model.source]
            if model.source and model.pretrained
            else []
        )
        files = (
            path for place in places if as_path(place).is_dir() or not start for path in weight_files(place)
        )
        tensors, elements = raw_tensors_in(paths := list(files)), Counter[str]()
        for name, dtype in DTYPES.items():
            elements[name] = sum(x.shape.numel() for x in tensors.values() if x.dtype == dtype)
        origin["dtype"] = elements.most_common(1)[0][0] if elements.total() else "fp32"
        origin["keys"] = typical_keys(tensors_in(paths)) or None
    origin["quantized"] = {plain_name(name): list(how) for name, how in job.blueprint.quantized.items()}
    origin["data"] = _data_names(job.plan.recipe.data)
    if users_peft.is_from_peft(module):
        shapes = {name: job.record.shapes[stored] for name, stored in job.record.stored_as.items()}
        shapes |= {name: list(buffer.shape) for name, buffer in saved_buffers(module).items()}
        origin["peft_keys"] = users_peft.adapter_keys(module, shapes)
    return origin


def save_assets(job: Job, assets: Path) -> None:
    """What an export has besides its weights, so that it needs no hub."""
    assets.mkdir(exist_ok=True)
    recipe, module, files = job.plan.recipe, job.blueprint.module, job.data.files_format
    if job.blueprint.save_config is not None:
        job.blueprint.save_config(assets)
    elif users_peft.is_from_peft(module):
        users_peft.save_adapter_config(module, assets)
    job.data.save_tokenizer(assets)
    if files:
        files.save_preprocessing(assets)
    if (tokenizer := recipe.data.tokenizer or recipe.model.source) not in (None, "bytes"):
        is_altered = any(getattr(recipe.data, key) for key in _TOKENIZER_KEYS)
        companions.complete_tokenizer(str(tokenizer), assets, is_altered)
    if recipe.model.source:
        companions.spell_config_as_source(recipe.model.source, assets)
        companions.copy_processor(recipe.model.source, assets)
    has_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    if has_decoder and (assets / "config.json").exists() and isinstance(job.data.tokenizer, FramingTokenizer):
        companions.start_as_trained(
            module, assets, job.data.tokenizer.framed([""], 16, as_targets=True)[0].ids.tolist()
        )
    if job.data.classes:
        (assets / "classes.txt").write_text("\n".join(job.data.classes) + "\n", encoding="utf-8")
    if not any(assets.iterdir()):
        assets.rmdir()


def _data_names(data: DataConfig) -> list[str]:
    """A dataset of the hub by its id, and anything else without its folder, host or query."""
    groups = [data.train, *(source.train for source in data.mixture or []), data.factory]
    sources = [
        source for group in groups if group for source in ([group] if isinstance(group, str) else group)
    ]
    names = (
        source if re.match(r"hf:\w", source) else Path(source.partition("?")[0]).name.rpartition("@")[2]
        for source in sources
    )
    return list(dict.fromkeys(names))
