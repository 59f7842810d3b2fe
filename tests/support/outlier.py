"""Sequences of which one, late in the data, is far longer than the rest."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

SAMPLES, LATE, LONG = 320, 290, 400  # a choice looks at the first 256


def model(noisy=False):
    return nn.Sequential(
        nn.Linear(4, 256), nn.Tanh(), nn.RReLU() if noisy else nn.Identity(), nn.Linear(256, 1)
    )


def dataset(split):
    generator = torch.Generator().manual_seed(0)
    lengths = [LONG if index == LATE else 3 + index % 4 for index in range(SAMPLES)]
    return [torch.randn(length, 4, generator=generator) for length in lengths] if split == "train" else None


def collate(samples):
    return pad_sequence(samples, batch_first=True)


def loss(model, batch):
    is_real = batch.abs().sum(-1) > 0
    return ((model(batch).squeeze(-1) - batch.sum(-1)).square() * is_real).sum(), is_real.sum()


def loss_in_little_memory(model, batch):
    """As on a device with room for eight long samples. A CPU has no limit that a test could set."""
    if batch.shape[:2].numel() > 8 * LONG:
        raise torch.OutOfMemoryError("Tried to allocate too much.")
    return loss(model, batch)
