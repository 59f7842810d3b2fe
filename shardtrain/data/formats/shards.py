"""What a file of token ids holds, by its header or its index: Megatron's, llm.c's, nanoGPT's or NumPy's."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardtrain.data.preparing.cache import ArrayFile
from shardtrain.errors import UserError
from shardtrain.storage import read_range

_HEAD_BYTES = 2048
_HEAD_TOKENS = 96  # of any type, these follow any header within the head

# A header of 256 int32: the magic number, a version, the count of ids and, in NeMo's, the bytes of one.
_HEADER_BYTES = 1024
_HEADER_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4", (278895051, 1): None}

# Megatron's index: this, then each sequence's length (int32) and place in bytes (int64), then each document's
# first sequence (int64) and the count of sequences.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_DOCUMENTS_AT_ONCE = 1 << 20

_NO_IDS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write. Save the ids with numpy.save",
    b"version https://git-lfs": "a pointer of Git LFS. Fetch the file with `git lfs pull`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it",
}
_LARGEST_VOCABULARY = 1 << 20


@dataclass(frozen=True)
class TokenShard:
    ids: ArrayFile
    head: np.ndarray
    """Its first ids."""
    is_raw: bool
    """Whether it is all ids of the recipe's type, or a .npy file, as earlier releases took any file to be."""
    has_index: bool = False


def open_shard(path: Path, size: int, dtype: str, is_stated: bool, vocabulary: int) -> TokenShard:
    """`dtype` is `data.token_dtype`, and `vocabulary` the size that the recipe gives the model, or 0."""
    head, index = read_range(path, 0, _HEAD_BYTES), None
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        ids, is_raw = _npy(path, head, size), True
    elif described := _with_header(path, head, size) or (index := _with_index(path, size)):
        ids, is_raw = (
            described,
            index is not None and np.dtype(described.dtype).itemsize == np.dtype(dtype).itemsize,
        )
        if is_stated and np.dtype(ids.dtype).itemsize != np.dtype(dtype).itemsize:
            raise UserError(
                f"{path}: its {'.idx file' if index else 'header'} says that it holds {np.dtype(ids.dtype)}, "
                f"and data.token_dtype says {dtype}. Remove that key."
            )
    else:
        ids, is_raw = _raw(path, head, size, dtype, vocabulary), True
    count = min(len(ids), _HEAD_TOKENS)
    is_in_head = ids.header_bytes + count * np.dtype(ids.dtype).itemsize <= len(head)
    first = np.frombuffer(head, ids.dtype, count, ids.header_bytes) if is_in_head else ids[:count]
    return TokenShard(ids, first, is_raw, has_index=index is not None)


def document_starts(shard: ArrayFile) -> Iterator[np.ndarray]:
    """In tokens, from the Megatron index of a shard that has one."""
    index = index_of(shard.path)
    *_, sequences, documents = _INDEX_HEADER.unpack(read_range(index, 0, _INDEX_HEADER.size))
    places = ArrayFile(index, "<i8", sequences, _INDEX_HEADER.size + 4 * sequences)
    firsts = ArrayFile(index, "<i8", documents, _INDEX_HEADER.size + 12 * sequences)
    for start in range(0, documents, _DOCUMENTS_AT_ONCE):
        some = firsts[start : start + _DOCUMENTS_AT_ONCE]
        if len(some := some[some < sequences]):
            yield places[some[0] : some[-1] + 1][some - some[0]] // np.dtype(shard.dtype).itemsize


def index_of(path: Path) -> Path:
    return path.with_suffix(".idx")


def _npy(path: Path, head: bytes, size: int) -> ArrayFile:
    formats, file = np.lib.format, io.BytesIO(head)
    try:
        is_first_version = formats.read_magic(file) == (1, 0)
        shape, _, dtype = (
            formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        )(file)
    except ValueError as error:
        raise UserError(f"{path}: cannot be read as a .npy file of ids: {error}") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise UserError(f"{path}: holds {dtype} in shape {shape}. Save a flat array of integers.")
    ids = ArrayFile(path, dtype.str, shape[0], file.tell())
    return ids if size >= ids.header_bytes + len(ids) * dtype.itemsize else _of_size(ids, size, "header")


def _with_header(path: Path, head: bytes, size: int) -> ArrayFile | None:
    magic, version, count, width = struct.unpack("<4i", head[:16].ljust(16, b"\0"))
    if magic not in {known for known, _ in _HEADER_TYPES}:
        return None
    dtype = _HEADER_TYPES.get((magic, version), "") or {2: "<u2", 4: "<u4"}.get(width)
    if (magic, version) not in _HEADER_TYPES or not dtype:
        raise UserError(f"{path}: has a header like llm.c's, but of version {version}, which is not known.")
    return _of_size(ArrayFile(path, dtype, count, _HEADER_BYTES), size, "header")


def _with_index(path: Path, size: int) -> ArrayFile | None:
    if path.suffix.lower() != ".bin" or not (index := index_of(path)).is_file():
        return None
    if not (header := read_range(index, 0, _INDEX_HEADER.size)).startswith(_INDEX_MAGIC):
        return None  # some other program's
    _, version, code, sequences, documents = _INDEX_HEADER.unpack(header.ljust(_INDEX_HEADER.size, b"\xff"))
    if index.stat().st_size < _INDEX_HEADER.size + 12 * sequences + 8 * documents:
        raise UserError(f"{index}: is shorter than its header says. Copy it again.")
    if version != 1 or code not in _INDEX_TYPES:
        raise UserError(f"{index}: is of version {version} and type {code}, which is no index of token ids.")
    dtype, count = _INDEX_TYPES[code], 0
    if sequences:
        lengths = ArrayFile(index, "<i4", sequences, _INDEX_HEADER.size)
        places = ArrayFile(index, "<i8", sequences, _INDEX_HEADER.size + 4 * sequences)
        count = int(places[-1:][0]) // np.dtype(dtype).itemsize + int(lengths[-1:][0])
    return _of_size(ArrayFile(path, dtype, count), size, ".idx file")


def _of_size(ids: ArrayFile, size: int, described_by: str) -> ArrayFile:
    if size != (expected := ids.header_bytes + len(ids) * np.dtype(ids.dtype).itemsize):
        raise UserError(
            f"{ids.path}: has {size:,} bytes, and by its {described_by} it should have {expected:,}, for "
            f"{len(ids):,} ids of {np.dtype(ids.dtype)}. Copy or write it again."
        )
    return ids


def _raw(path: Path, head: bytes, size: int, dtype: str, vocabulary: int) -> ArrayFile:
    """As nanoGPT's .bin files are, and OLMo's .npy files, which have no header."""
    for magic, what in _NO_IDS.items():
        if head.startswith(magic):
            raise UserError(f"{path}: holds no token ids. It is {what}.")
    length, spare = divmod(size, width := np.dtype(dtype).itemsize)
    if spare:
        no_header = "cannot be read as a .npy file, and " if path.suffix.lower() == ".npy" else ""
        raise UserError(
            f"{path}: {no_header}its {size} bytes are not a whole number of {dtype} ids. "
            "Check data.token_dtype, and that the file is complete."
        )
    ids = np.frombuffer(head, dtype)
    if size % (2 * width) == 0 and len(ids) >= 16 and width < 8 and _are_halves(ids):
        wider = {1: "uint16", 2: "uint32", 4: "int64"}[width]
        problem, advice = "they look like the halves of wider ids", f"such as {wider}"
    elif width > 2 and len(ids) and ids.max() >= max(_LARGEST_VOCABULARY, vocabulary):
        problem, advice = f"{ids.max():,} is beyond any vocabulary", "such as uint16"
    else:
        return ArrayFile(path, dtype, length)
    raise UserError(
        f"{path}: read as {dtype}, it begins {' '.join(map(str, ids[:6]))}, and {problem}. "
        f"Set data.token_dtype to the type that it was written with, {advice}."
    )


def _are_halves(ids: np.ndarray) -> bool:
    """The high half of an id is 0, or for a vocabulary of up to a million, under 16."""
    low, high = ids[::2], ids[1::2]
    return bool((low.any() and not high.any()) or (high.max() < 16 and low.max() > 255))
