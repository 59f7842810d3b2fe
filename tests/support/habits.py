"""Habits of real models and optimizers that one engine or another stumbles over."""

import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    """Its output is a view. It also hands out a parameter, and keeps a loss that it works out last."""

    def __init__(self):
        super().__init__()
        self.inner, self.router = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        output = self.inner(x.tanh())
        self.balance = self.router(x.tanh()).square().mean()
        return output, self.inner.bias


class Model(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.first = nn.Linear(4, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.register_buffer("centre", None)
        if habit == "hooks":
            for weight in (self.first.weight, self.layers[0][0].weight):
                weight.register_hook(lambda grad: grad * 0.1)
        if habit == "remembers":
            self.remembered = [self.first.weight]
        if habit == "aliases":
            self.layers[0][0].weight.data = self.first.weight.data
        if habit == "empty":
            self.nothing = nn.Parameter(torch.zeros(0, 4))
        if habit in ("overwrites", "borrows", "balances"):
            self.layers = nn.ModuleList(Block() for _ in range(2))
        if habit == "scripted":
            self.layers[0][0] = torch.jit.script(self.layers[0][0])
        if habit == "compiled":
            self.first = torch.compile(self.first, backend="eager")
        if habit == "encoder":
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), 1
            )

    def forward(self, x, index):
        if self.habit == "assigns":
            self.first.weight.data = self.first.weight.data.clamp(-0.3, 0.3)
        x = x @ self.remembered[0] if self.habit == "remembers" else self.first(x)
        if self.habit in ("overwrites", "borrows", "balances"):
            for layer in self.layers:
                output, bias = layer(x)
                if self.habit == "overwrites":
                    x = output.add_(x)
                else:
                    x = output * (bias if self.habit == "borrows" else layer.balance)
            return x
        if self.habit == "experts":
            return self.layers[index // 2 % 2](x)
        for layer in self.layers[:: -1 if self.habit == "reorders" and index // 2 % 2 else 1]:
            x = layer(x)
        if self.habit == "encoder":
            return self.encoder(x, src_key_padding_mask=torch.zeros(x.shape[:2], dtype=torch.bool))
        if self.habit == "late-buffer":
            self.centre = x.detach().mean() if self.centre is None else self.centre
            return x - self.centre
        return x + self.nothing.sum() if self.habit == "empty" else x


def samples(split):
    inputs = torch.randn(16 if split == "train" else 3, 3, 4, generator=torch.Generator().manual_seed(0))
    return [(x, index) for index, x in enumerate(inputs)]


def loss(model, batch):
    error = (model(batch[0], int(batch[1][0])) - batch[0]).square().mean()
    return (
        error + 0.1 * sum(p.square().sum() for p in model.parameters()) if model.habit == "penalty" else error
    )


class CountsOnItself(torch.optim.Optimizer):
    """Keeps a counter in an attribute and an array in its state, and adds noise."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            total = self.state[p].setdefault("total", np.ones(1))
            total += p.grad.norm().item()
            p.sub_(p.grad + 0.1 * torch.randn_like(p), alpha=self.defaults["lr"] / self.calls / total[0])


class PoolsInItsGroup(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["largest"] = max(p.grad.abs().max().item() for p in group["params"])
        super().step()
