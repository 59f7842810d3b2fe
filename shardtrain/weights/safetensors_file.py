"""A safetensors file as ranges of bytes.

The library writes a file from one process that holds all of its tensors, and finds a tensor by parsing the
whole header. Here many ranks write one file, and a reader goes straight to the bytes that it needs.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtrain.weights.lazy import LazyTensor

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

_CHUNK_BYTES = 2**26


def size_of(tensor: LazyTensor) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


class TensorFile:
    def __init__(self, entries: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> None:
        keys = sorted(entries, key=lambda key: -entries[key].dtype.itemsize)  # keeps every tensor aligned
        self._entries = [entries[key] for key in keys]
        bounds = list(accumulate((size_of(entry) for entry in self._entries), initial=0))
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        for key, entry, offset in zip(keys, self._entries, bounds, strict=False):
            offsets = [offset, offset + size_of(entry)]
            header[key] = {"dtype": CODES[entry.dtype], "shape": list(entry.shape), "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        *self._starts, self.size = (len(self.header) + bound for bound in bounds)
        self.offsets = dict(zip(keys, self._starts, strict=True))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """The file's bytes in this range, which may cut a tensor at any multiple of 8."""
        stop = self.size if stop is None else min(stop, self.size)
        while start < stop:
            if start < len(self.header):
                chunk = memoryview(self.header)[start:stop]
            else:
                index = bisect_right(self._starts, start) - 1
                entry, inside = self._entries[index], start - self._starts[index]
                end = min(inside + stop - start, inside + _CHUNK_BYTES, size_of(entry))
                values = entry.read(inside // entry.dtype.itemsize, end // entry.dtype.itemsize)
                chunk = bytes_of(values.to("cpu", entry.dtype))
            start += len(chunk)
            yield chunk


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory itself, if the tensor is contiguous."""
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Also returns the offset from which its `data_offsets` count."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length
