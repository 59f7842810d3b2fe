"""Random state as a function of where in the run we are, so that none of it has to be saved."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_host(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_pass(device: torch.device, seed: int, step: int, offset: int) -> None:
    """Dropout depends on a micro-batch's place in the run, not on the rank that gets it."""
    seed_host(derived := derive_seed(seed, "pass", step, offset))
    if device.type == "cuda":
        torch.cuda.manual_seed(derived)


def generator_states(device: torch.device, of_python: bool = True) -> bytes:
    """To tell whether anything has drawn from the global generators."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps((of_python and random.getstate(), np.random.get_state(), [x.numpy() for x in states]))


@contextmanager
def drawing_apart(device: torch.device, seed: int, step: int) -> Iterator[None]:
    """Inside, every rank draws the same. Afterwards the generators are where they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_pass(device, seed, step, offset=-2)
        yield
    random.setstate(python)
    np.random.set_state(numpy)
