"""Tensors that stay in their files until a range of them is asked for."""

import json
import weakref
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardtrain.terminal import log

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    shape: torch.Size
    read: Callable[[int, int], Tensor]  # (start, stop) -> a copy of those flattened elements, as stored

    def whole(self) -> Tensor:
        return self.read(0, self.shape.numel()).view(self.shape)

    def part(self, first: int, shape: torch.Size) -> "Stored":
        return Stored(shape, lambda start, stop: self.read(first + start, first + stop))


def joined(shape: Sequence[int], parts: Sequence[Stored]) -> Stored:
    """The tensor that `parts` make when they are flattened and laid end to end."""
    if sum(part.shape.numel() for part in parts) != torch.Size(shape).numel():
        raise ValueError(f"tensors of unequal sizes cannot make one of {list(shape)}.")

    def read(start: int, stop: int) -> Tensor:
        pieces, first = [], 0
        for part in parts:
            if (low := max(start, first)) < (high := min(stop, first + part.shape.numel())):
                pieces.append(part.read(low - first, high - first))
            first += part.shape.numel()
        return torch.cat(pieces) if pieces else torch.empty(0)

    return Stored(torch.Size(shape), read)


def computed(shape: torch.Size, compute: Callable[[], Tensor]) -> Stored:
    return Stored(shape, lambda start, stop: compute().reshape(-1)[start:stop].clone())


def open_tensors(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors file, or of one that torch saved."""
    if path.suffix == ".safetensors":
        return _SafetensorsFile(path).tensors()
    if not (mappable := zipfile.is_zipfile(path)):
        log.warning(f"{path} is in the format of torch 1.5, which each rank has to read whole.")
    mapped = torch.load(path, map_location="cpu", mmap=mappable, weights_only=True)
    return {key: computed(tensor.shape, tensor.detach) for key, tensor in mapped.items()}


class _SafetensorsFile:
    """The library maps a file, and the kernel then reads megabytes around the few rows that a rank wants."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt"):  # checks the header against the file's length
            self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def tensors(self) -> dict[str, Stored]:
        header = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        header.pop("__metadata__", None)
        data = self._file.tell()
        if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
            raise ValueError(f"{self._file.name} holds {unknown.pop()}. Name the unquantized model.")
        return {
            key: Stored(
                torch.Size(entry["shape"]),
                partial(self._read, data + entry["data_offsets"][0], _DTYPES[entry["dtype"]]),
            )
            for key, entry in header.items()
        }

    def _read(self, offset: int, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=dtype)
        self._file.seek(offset + start * dtype.itemsize)
        if values.nbytes and self._file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise OSError(f"{self._file.name} was cut short while it was read.")
        return values
