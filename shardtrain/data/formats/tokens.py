"""The `tokens` format: files of ids, mapped where they lie."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from shardtrain.data.formats.windows import WindowFormat, Windows
from shardtrain.data.preparing.cache import ArrayFile, Writer, cached
from shardtrain.data.preparing.files import Selection, Source, signature, total_bytes, unreadable
from shardtrain.data.preparing.progress import progress
from shardtrain.data.samples import Corpus
from shardtrain.errors import UserError

_SUFFIXES = (".bin", ".npy")
_TOKENS_AT_ONCE = 1 << 20


class TokenFormat(WindowFormat):
    suffixes = _SUFFIXES

    def open(self, selection: Selection) -> Corpus:
        config, key, sources = self.config, selection.key, selection.sources
        arrays = [array for source in sources if len(array := _array_file(source, key, config.token_dtype))]
        windows = Windows(arrays, self.seq_len, key)

        def scan(_: Writer) -> dict[str, Any]:
            largest, digest = 0, hashlib.sha256()
            with progress(f"Checking {key}", total_bytes(sources)) as advance:
                for array in arrays:
                    for start in range(0, len(array), _TOKENS_AT_ONCE):
                        ids = array[start : start + _TOKENS_AT_ONCE]
                        if ids.min() < 0:
                            raise UserError(
                                f"{array.path}: id {ids.min()} at index {start + ids.argmin()} is negative."
                            )
                        largest = max(largest, int(ids.max()))
                        digest.update(ids.astype("<u4").tobytes())
                        advance(ids.nbytes)
            return {"largest_token": largest, "digest": digest.hexdigest()}

        facts = cached(config, "tokens", [signature(sources), config.token_dtype], scan).facts
        return Corpus(windows, vocab_size=facts["largest_token"] + 1, counts=windows.counts, **facts)


def _array_file(source: Source, key: str, dtype: str) -> ArrayFile:
    if not isinstance(source, Path) or source.suffix.lower() not in _SUFFIXES:
        raise UserError(
            f"{key}: the `tokens` format reads .bin and .npy files, and {source.name} is neither."
        )
    try:
        return _npy_file(source) if source.suffix.lower() == ".npy" else _bin_file(source, dtype)
    except OSError as error:
        raise unreadable(error, source) from error


def _bin_file(path: Path, dtype: str) -> ArrayFile:
    with path.open("rb") as file:
        size = file.seek(0, 2)
    length, spare = divmod(size, np.dtype(dtype).itemsize)
    if spare:
        raise UserError(
            f"{path}: its {size} bytes are not a whole number of {dtype} ids. "
            "Check data.token_dtype, and that the file is complete."
        )
    return ArrayFile(path, dtype, length)


def _npy_file(path: Path) -> ArrayFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise UserError(f"{path}: cannot be read as a .npy file of ids: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{path}: holds {array.dtype} in shape {array.shape}. Save a flat array of integers.")
    return ArrayFile(path, array.dtype.str, len(array), array.offset)
