"""One mixture of experts, with its experts fused into a tensor or kept apart."""

import torch
from torch import nn


class Experts(nn.Module):
    def __init__(self, weights, fused):
        super().__init__()
        self.weights = nn.Parameter(weights) if fused else nn.ParameterList(w.clone() for w in weights)

    def forward(self, x):
        return sum(torch.tanh(x @ weight.T) for weight in self.weights)


def mixture(fused=True):
    weights = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1)) / 3
    return nn.Sequential(
        nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten(), Experts(weights, fused)
    )


def loss(model, batch):
    return (model(batch) - batch[:, :6].flip(1)).square().mean()
