"""The tensors of safetensors files, and of those that torch saved."""

import json
import pickle
import weakref
import zipfile
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from shardtrain.errors import UserError, first_line
from shardtrain.storage import is_remote
from shardtrain.terminal import log
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.prequantized import dequantized, format_of, settings_of
from shardtrain.weights.safetensors_file import DTYPES, bytes_of, read_header


def tensors_in(files: Iterable[Path]) -> dict[str, LazyTensor]:
    """Dequantized, if the config beside them says how."""
    tensors = raw_tensors_in(paths := list(files))
    if not paths or not (config := paths[0].with_name("config.json")).is_file():
        return tensors
    try:
        settings = settings_of(json.loads(config.read_bytes()))
        return dequantized(tensors, settings) if format_of(settings) else tensors
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read the weights that {config} describes: {first_line(error)}") from error


def raw_tensors_in(files: Iterable[Path]) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for path in files:
        try:
            tensors |= _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
        except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    return tensors


def _open_pickle(path: Path) -> dict[str, LazyTensor]:
    if is_remote(path):
        raise UserError(f"{path}: only safetensors files are read from a URL. Download its folder.")
    if not (mappable := zipfile.is_zipfile(path)):
        log.warning(f"{path} is in the format of torch 1.5, which each rank has to read whole.")
    mapped = torch.load(path, map_location="cpu", mmap=mappable, weights_only=True)
    return {key: LazyTensor.of(tensor) for key, tensor in mapped.items()}


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    """The library maps a file, and the kernel then reads megabytes around the few rows that a rank wants."""
    if is_remote(path) and int.from_bytes(path.read_range(0, 8), "little") > path.stat().st_size:
        raise ValueError("it is no safetensors file.")
    with nullcontext() if is_remote(path) else safe_open(path, "pt"):  # checks the header and the length
        header, data = read_header(path)
        file: Any = path.open("rb", buffering=0 if is_remote(path) else -1)

    def read(offset: int, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
        values = torch.empty(stop - start, dtype=dtype)
        file.seek(data + offset + start * dtype.itemsize)
        if values.nbytes and file.readinto(bytes_of(values)) != values.nbytes:
            raise OSError(f"{path} was cut short while it was read.")
        return values

    weakref.finalize(read, file.close)
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"it holds {entry['dtype']}. Name the unquantized model.")
        tensors[key] = LazyTensor(
            torch.Size(entry["shape"]), dtype, partial(read, entry["data_offsets"][0], dtype)
        )
    return tensors
