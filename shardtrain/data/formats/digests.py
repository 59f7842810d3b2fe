"""Knowing a run of tokens again, at a cost that does not grow with it."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.windows import Tokens
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.progress import progress

# Checkpoints hold what these give, so none of them may change.
SMALL = 1 << 16  # tokens. Up to this, a corpus's digest is of all of them
_PROBES, _PROBE_TOKENS = 32, 256
_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64

_TOKENS_AT_ONCE = 1 << 20


def probes(tokens: Tokens) -> list[slice]:
    """Evenly spread over a corpus that is not `SMALL`, from its first token to its last."""
    starts = (probe * (len(tokens) - _PROBE_TOKENS) // (_PROBES - 1) for probe in range(_PROBES))
    return [slice(start, start + _PROBE_TOKENS) for start in starts]


def digest_of(runs: Iterable[np.ndarray], dtype: Any = "<u4") -> str:
    digest = hashlib.sha256()
    for ids in runs:
        digest.update(ids.astype(dtype, copy=False).tobytes())
    return digest.hexdigest()


def in_runs(tokens: Tokens) -> Iterator[np.ndarray]:
    return (tokens[start : start + _TOKENS_AT_ONCE] for start in range(0, len(tokens), _TOKENS_AT_ONCE))


def read_digest(config: DataConfig, key: str, inputs: Any, tokens: Tokens, dtype: Any) -> str:
    """`digest_of` all of a large corpus, which one process must read from end to end."""

    def build(_: Writer) -> dict[str, Any]:
        with progress(f"Checking {key}", len(tokens) * tokens[:1].itemsize) as advance:

            def runs() -> Iterator[np.ndarray]:
                for ids in in_runs(tokens):
                    yield ids
                    advance(ids.nbytes)

            return {"digest": digest_of(runs(), dtype)}

    return cached(config, "digest", inputs, build).facts["digest"]


class Checksum:
    """A polynomial in the ids. Unlike a hash, the whole's follows from its parts', wherever they were cut."""

    def __init__(self) -> None:
        self.value, self.length = 0, 0

    def add(self, ids: np.ndarray) -> None:
        for start in range(0, len(ids), len(powers := _powers())):
            some = ids[start : start + len(powers)].astype(np.uint64)
            self.add_part(int(some @ powers[: len(some)]), len(some))

    def add_part(self, value: int, length: int) -> None:
        self.value = (self.value + value * pow(_BASE, self.length, _MODULUS)) % _MODULUS
        self.length += length

    @property
    def facts(self) -> dict[str, Any]:
        return {"checksum": [self.value, self.length]}

    @classmethod
    def of_parts(cls, facts: Iterable[dict[str, Any]]) -> str:
        whole = cls()
        for part in facts:
            whole.add_part(*part["checksum"])
        return f"{whole.value:016x}"


@cache
def _powers() -> np.ndarray:
    return np.cumprod(np.r_[np.uint64(1), np.full((1 << 16) - 1, _BASE, np.uint64)])
