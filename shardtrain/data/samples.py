"""What the data layer asks of a dataset, and how it recognises a sample again."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

Collate = Callable[[list[Any]], Any]

NO_LOSS = -100  # a target that torch's losses ignore
_DEEPEST_NESTING = 8  # a sample may refer back to its dataset, or to itself


class Samples(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Longest(NamedTuple):
    """A corpus's longest sequence."""

    tokens: int
    sample: Any


@dataclass(frozen=True)
class Corpus:
    """The samples of one source in a built-in format."""

    samples: Samples
    digest: str
    """Depends on the content alone, not on where the files lie."""
    vocab_size: int | None = None
    largest_token: int | None = None
    counts: dict[str, int] = field(default_factory=dict)
    """For people: how many tokens it holds, how many samples were cut, and so on."""
    stop_tokens: tuple[int, ...] = ()
    longest: Longest | None = None
    """Where samples differ in length."""
    read_digest: Callable[[], str] | None = None
    """Where `digest` spares reading all of a large corpus: reads it, for the one that a small corpus has."""
    checksum: str | None = None
    """Of all its tokens, where `digest` is of some parts only and all have been read anyway."""
    is_probed: bool = False
    """Whether `largest_token` is of those parts only."""
    has_images: bool = False
    """Whether some of its chats have images."""


@dataclass(frozen=True)
class TrainingSource:
    """`data.train`, or one source of a mixture, as it is trained on."""

    name: str
    id: str
    """Of its samples, whatever the other sources are."""
    fingerprint: str
    """What the data's would be without the other sources."""
    samples: int
    tokens: float | None
    """In all its samples."""


def content_hash(value: Any) -> int:
    """A 63-bit hash of what `value` holds that is the same in every process."""
    digest = hashlib.sha256()
    for chunk in _content(value, _DEEPEST_NESTING):
        digest.update(chunk)
    return int.from_bytes(digest.digest()[:8]) >> 1


def _content(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        value = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()

    if value is None or isinstance(value, str | bytes | Number):
        yield f"{value!s},".encode(errors="backslashreplace")
    elif hasattr(value, "tobytes"):  # arrays and Pillow's images
        yield value.tobytes()
    elif depth == 0:
        return
    elif isinstance(value, Mapping):
        yield from _content(sorted(value.items(), key=lambda item: str(item[0])), depth)
    elif isinstance(value, Set):
        yield from _content(sorted(map(content_hash, value)), depth)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _content(item, depth - 1)
    else:  # not its repr, which may hold an address
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        yield from _content(getattr(value, "__dict__", slots), depth - 1)
