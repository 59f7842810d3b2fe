"""A shuffle that can be read at any position without being held in memory."""

import numpy as np

_LARGEST_SORTED = 4096
_ROUNDS = 6


def permute(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """What the shuffle of `range(size)` that `seed` picks has at `positions`.

    Only integer arithmetic is used, so the order does not change with the version of NumPy.
    """
    if size <= _LARGEST_SORTED:  # a Feistel network mixes a few bits poorly
        return np.argsort(_random_words(size, seed))[positions]

    keys = _random_words(_ROUNDS, seed)
    half_bits = ((size - 1).bit_length() + 1) // 2
    values = _feistel(positions.astype(np.uint64), keys, half_bits)
    # The network permutes a power of four. Applying it again to what lands outside keeps it one to one.
    while (outside := np.flatnonzero(values >= size)).size:
        values[outside] = _feistel(values[outside], keys, half_bits)
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for key in keys:
        left, right = right, left ^ (_scramble(right + key) & mask)
    return (left << half_bits) | right


def _random_words(count: int, seed: int) -> np.ndarray:
    """The first outputs of SplitMix64, which are all different."""
    return _scramble(np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + np.uint64(seed))


def _scramble(words: np.ndarray) -> np.ndarray:
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return words ^ (words >> 31)
