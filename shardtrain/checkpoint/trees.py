"""An optimizer's nested state as JSON beside named tensors. Unlike pickle, reading it runs no code."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtrain.weights.safetensors_file import CODES


class Unsaveable(Exception):
    """The state holds a kind of value that only pickle could store."""


def encode(value: Any, store: Callable[[Tensor], str]) -> Any:
    """`store` keeps a tensor and returns its key. Every JSON object in the result is tagged with its kind."""
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case Tensor() if _is_plain(value):
            return {"tensor": store(value)}
        case np.ndarray() if value.dtype.kind in "biuf":
            return {"array": store(torch.tensor(value))}
        case list():
            return [encode(item, store) for item in value]
        case tuple():
            return {"tuple": encode(list(value), store)}
        case deque():
            return {"deque": encode(list(value), store), "maxlen": value.maxlen}
        case dict():
            return {"dict": [[encode(key, store), encode(item, store)] for key, item in value.items()]}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
    raise Unsaveable(f"its state holds a {type(value).__name__}, and only tensors and plain values are saved")


def _is_plain(tensor: Tensor) -> bool:
    has_own_memory = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    has_plain_type = tensor.dtype in CODES and not tensor.is_complex()
    return has_own_memory and has_plain_type and tensor.layout == torch.strided


def decode(tree: Any, fetch: Callable[[str], Tensor]) -> Any:
    match tree:
        case list():
            return [decode(item, fetch) for item in tree]
        case {"tensor": key}:
            return fetch(key)
        case {"array": key}:
            return fetch(key).numpy()
        case {"tuple": items}:
            return tuple(decode(items, fetch))
        case {"deque": items, "maxlen": maxlen}:
            return deque(decode(items, fetch), maxlen)
        case {"dict": pairs}:
            return dict(decode(pairs, fetch))
        case {"dtype": name} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
    return tree


def tensor_keys(tree: Any) -> list[str]:
    """In the order in which `decode` fetches them."""
    match tree:
        case list():
            return [key for item in tree for key in tensor_keys(item)]
        case {"tensor": key} | {"array": key}:
            return [key]
        case {"tuple": items} | {"deque": items} | {"dict": items}:
            return tensor_keys(items)
    return []
