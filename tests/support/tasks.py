"""User code for the tests' recipes. Like a real user's, it imports nothing from shardtrain."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

VOCABULARY = 11


def rank():
    return int(os.environ.get("RANK", 0))


class Mixer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(7)
        self.up = nn.Linear(7, 13)
        self.down = nn.Linear(13, 7, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class Awkward(nn.Module):
    """Odd shapes, and a tied, a frozen, an unused, a scalar and a one-row parameter."""

    def __init__(self, dropout=0.0, batch_norm=False):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 7)
        self.conv = nn.Conv1d(7, 7, 3, padding=1, bias=False)
        self.batch_norm = nn.BatchNorm1d(7) if batch_norm else nn.Identity()
        self.blocks = nn.ModuleList(Mixer(dropout) for _ in range(2))
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.unused = nn.Linear(5, 3)
        self.gate = nn.Linear(7, 1, bias=False)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(7, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids)
        x = x + self.batch_norm(self.conv(x.transpose(1, 2))).transpose(1, 2)
        for block in self.blocks:
            x = block(x)
        x = self.frozen(x) * torch.sigmoid(self.gate(x))
        return self.head(x) * self.temperature


class Ragged(Dataset):
    """Sequences with from 1 to 9 targets each."""

    def __init__(self, size, seed, augment=False):
        generator = torch.Generator().manual_seed(seed)
        self.ids = torch.randint(VOCABULARY, (size, 10), generator=generator)
        self.lengths = torch.randint(1, 10, (size,), generator=generator)
        self.augment = augment

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        ids, targets = self.ids[index, :-1].clone(), self.ids[index, 1:].clone()
        targets[self.lengths[index] :] = -100
        if self.augment:
            ids[random.randrange(9)] = int(np.random.randint(VOCABULARY))
            ids[torch.randint(9, ())] = 0
        return {"ids": ids, "targets": targets, "index": index}


def ragged(split, size=29, augment=False):
    return Ragged(size, seed=1, augment=augment) if split == "train" else Ragged(5, seed=2)


def ragged_loader(split, **args):
    return DataLoader(ragged(split, **args), batch_size=99, shuffle=True, num_workers=1)


class RaggedStream(IterableDataset):
    def __init__(self, lengths=None):
        self.lengths = lengths

    def __iter__(self):
        samples = Ragged(29, seed=1)
        if self.lengths is None:
            return (samples[index] for index in range(len(samples)))
        first = sum(self.lengths[: rank()])
        return (samples[first + index] for index in range(self.lengths[rank()]))


def stream(split, lengths=None):
    return RaggedStream(lengths) if split == "train" else None


def token_loss(model, batch):
    logits = model(batch["ids"]).flatten(0, 1).float()
    return F.cross_entropy(logits, batch["targets"].flatten(), reduction="sum"), (batch["targets"] >= 0).sum()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(3, 5)
        self.heads = nn.ModuleList([nn.Linear(5, 2), nn.Linear(5, 3)])

    def forward(self, x, head):
        return self.heads[head](torch.tanh(self.trunk(x)))


def heads_in_runs(split, run):
    """Samples that want head 0 and head 1 in turn, `run` at a time."""
    inputs = torch.randn(16, 3, generator=torch.Generator().manual_seed(3))
    return [(x, index // run % 2) for index, x in enumerate(inputs)] if split == "train" else None


def head_loss(model, batch):
    x, heads = batch
    return (model(x, int(heads[0])) - 1).square().mean()


class Vector(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return F.linear(x, self.weight[None])


def given(split, rows):
    """With `Vector` and `mean_output`, each row is its own gradient."""
    return [torch.tensor([float(x) for x in row]) for row in rows] if split == "train" else None


def mean_output(model, batch):
    return model(batch).mean()


def square(size=8):
    return nn.Sequential(nn.Linear(size, size, bias=False))


def gaussian(split, size=8):
    return (
        list(torch.randn(48, size, generator=torch.Generator().manual_seed(4))) if split == "train" else None
    )


def squared_error(model, batch):
    return (model(batch).float() - batch.flip(1)).square().mean()


def _demo_case(name):
    cases = json.loads((Path(__file__).parents[1] / "cases" / "demo.json").read_text())
    return next(case for case in cases if case["name"] == name)


def demo_case_model(name):
    case, model = _demo_case(name), nn.Module()
    model.weight = nn.Parameter(torch.tensor(case["weight"]).view(case["shape"]))
    return model


def demo_case_gradients(split, name):
    steps = _demo_case(name)["grads"]
    return [torch.tensor(grad) for step in steps for grad in step] if split == "train" else None


def weighted_sum(model, batch):
    return (model.weight.flatten() * batch).sum(1).mean()


def raising(**_):
    raise ValueError("no such thing")


_passes = 0


def sabotaged_loss(model, batch):
    """`token_loss`, until rank 1 does what SABOTAGE says at its fourth pass, in the first attempt only."""
    global _passes
    _passes += 1
    if rank() == 1 and _passes == 4 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        match os.environ["SABOTAGE"]:
            case "stall":
                time.sleep(600)
            case "raise":
                raise ValueError("only on rank 1")
            case name:
                os.kill(os.getpid(), signal.Signals[name])
    return token_loss(model, batch)


def witnessing_loss(model, batch):
    """`token_loss`, which first checks that every rank computes the very same function."""
    with torch.no_grad():
        logits = model(torch.arange(9)[None])
    everyones = [torch.empty_like(logits) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, logits)
    assert all(torch.equal(logits, theirs) for theirs in everyones)
    return token_loss(model, batch)


def slow_loss(model, batch):
    time.sleep(0.02)
    return token_loss(model, batch)


def exhausting_loss(model, batch):
    return torch.empty(2**60, dtype=torch.uint8).sum()


class CountingMomentum(torch.optim.Optimizer):
    """Has the habits of third-party optimizers: a counter in the group, and assignment to `.data`."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                recent = self.state[p].setdefault("recent", [])
                recent[:] = [*recent[-1:], p.grad / (p.grad.norm() + 0.1)]
                p.data = p.data - group["lr"] / group["calls"] * sum(recent)


class GloballyNormalised(torch.optim.Optimizer):
    """Divides by a statistic of all tensors, so it needs the whole model."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        used = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        largest = max(p.grad.abs().max() for _, p in used)
        for group, p in used:
            p.sub_(group["lr"] * p.grad / largest)


class HoldsAnObject(torch.optim.SGD):
    def step(self, closure=None):
        super().step()
        self.state[self.param_groups[0]["params"][0]]["opaque"] = object()
