"""Handwritten digits from an .npz file of 8×8 `images` and their `labels`, as scikit-learn ships them."""

import numpy as np
import torch
from torch.utils.data import TensorDataset


def dataset(split: str, path: str) -> TensorDataset:
    arrays = np.load(path)
    images = torch.tensor(arrays["images"], dtype=torch.float32) / 16
    labels = torch.tensor(arrays["labels"], dtype=torch.int64)
    held_out = torch.arange(len(labels)) % 5 == 0
    chosen = held_out if split == "eval" else ~held_out
    return TensorDataset(images[chosen, None].expand(-1, 3, -1, -1), labels[chosen])
