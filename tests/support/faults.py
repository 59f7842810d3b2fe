"""User code whose result depends on how a batch is cut, or that fails at a bad moment."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

calls = []


def _follow(layer, inputs):
    layer.bias.data.lerp_(inputs[0].mean(0), 0.5)


def _shrink(layer, _inputs):
    layer.weight.data.mul_(0.9)


class Observer(nn.Module):
    """Its buffer takes its size from the first pass, as in quantization-aware training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.ones(1))

    def forward(self, x):
        if self.training:
            self.largest = torch.maximum(self.largest, x.detach().abs().amax(0))
        return x / self.largest


class Model(nn.Module):
    def __init__(self, habit=None, momentum=0.1, path=None):
        super().__init__()
        self.habit = habit
        first = nn.Linear(4, 4)
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(first) if habit == "spectral" else first,
            nn.BatchNorm1d(4, momentum=momentum) if habit == "batch-norm" else nn.Identity(),
            nn.Dropout(0.5 if habit == "dropout" else 0.0),
            nn.Sequential(nn.Embedding(3, 4, max_norm=1 if habit == "max-norm" else None), nn.Linear(4, 4)),
        )
        if habit == "shared-batch-norm":
            self.layers[1] = self.layers[2] = nn.BatchNorm1d(4)
        if habit == "sync-batch-norm":
            self.layers[1] = nn.SyncBatchNorm(4)
        if habit == "observer":
            self.layers[1] = Observer()
        if habit == "follows":
            first.register_forward_pre_hook(_follow)
        if habit == "shrinks":
            self.layers[3][1].register_forward_pre_hook(_shrink)

    def forward(self, x):
        if self.training and self.habit == "layer-drop" and torch.rand(()) < 0.5:
            x = -x
        if self.training and self.habit == "rare-drop-path":
            x = x * (torch.rand(len(x), 1) > 1e-6)
        return self.layers[:3](x) + self.layers[3](torch.tensor([1]))


class Counting(Model):
    """Its extra state takes part in the loss."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.passes = kind, 0

    def forward(self, x):
        self.passes += self.training
        return super().forward(x) / self.passes

    def get_extra_state(self):
        return {"tensor": torch.tensor(self.passes), "dict": {"passes": self.passes}, "object": object()}[
            self.kind
        ]

    def set_extra_state(self, state):
        self.passes = int(state["passes"] if self.kind == "dict" else state)


def samples(split, size=32, poisoned=(), held_out=5):
    x = torch.randn(size if split == "train" else held_out, 4, generator=torch.Generator().manual_seed(0))
    x[list(poisoned) if split == "train" else []] = torch.nan
    return list(x)


def loss(model, x):
    y = model(x)
    if not model.training and os.environ.get("EVALUATION_FAILS"):
        raise ValueError("no evaluation today")
    if model.habit == "gathers" and model.training:
        parts = [x.clone() for _ in range(dist.get_world_size() if dist.is_initialized() else 1)]
        if len(parts) > 1:
            dist.all_gather(parts, x)
        return (y @ torch.cat(parts).T).logsumexp(1).mean()
    if model.habit == "negatives":
        return F.cross_entropy(y @ x.T, torch.arange(len(x)))
    if model.habit == "remembers":
        calls.append(1)
        return (y - x).square().mean() / len(calls)
    return (y - x + (torch.randn_like(y) if model.habit == "noise" else 0)).square().mean()


def unlabelled(split):
    return (
        [{"input_ids": torch.arange(4), "labels": torch.full((4,), -100)}] * 8 if split == "train" else None
    )


class Flaky(torch.utils.data.Dataset):
    """Fails once, at a sample of the second step."""

    def __init__(self, split, marker):
        self.samples, self.marker = samples(split), Path(marker)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index == 9 and not self.marker.exists():
            self.marker.touch()
            raise OSError(5, "Input/output error")
        return self.samples[index]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, split):
        pass

    def __iter__(self):
        """Its first samples, and so its fingerprint, stay the same."""
        rows = samples("train", 200)
        return iter(rows[:40] + rows[:39:-1] if os.environ.get("STREAM_MOVED") else rows)


def masking(samples):
    return torch.stack(samples) * torch.rand(len(samples), 4).round()


class OpenFile(torch.utils.data.Dataset):
    """It reads on from where it is, and keeps a diary."""

    def __init__(self, split, path):
        self.file, self.diary = open(path, "rb", buffering=0), open(f"{path}.diary", "ab", buffering=0)  # noqa: PTH123, SIM115

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.diary.write(row := self.file.read(4))
        return torch.tensor(list(row)) / 255


class Queue(torch.utils.data.IterableDataset):
    """Reading it uses it up."""

    def __init__(self, split, path):
        self.files = sorted(Path(path).glob(f"{split}-*"))

    def __iter__(self):
        for file in filter(Path.exists, self.files):
            file.unlink()
            yield torch.full((4,), int(file.name[-2:]) / 99)


def queue(split, path):
    return Queue(split, path) if split == "train" else None
