"""Inputs and a loop that the optimizer tests share."""

import json
from pathlib import Path

import torch

ODD_SHAPES = [(), (1,), (0, 3), (3, 0), (11,), (1, 5), (9, 7), (9, 7), (13, 1, 6), (5, 3, 3, 2), (4, 4)]


def load_cases(name):
    return json.loads((Path(__file__).parents[1] / "cases" / f"{name}.json").read_text())


def random_tensors(shapes, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def random_grads(shapes, steps, seed=1, dtype=torch.float32):
    """Indexed by step, then by parameter."""
    return [random_tensors(shapes, 1000 * seed + step, dtype) for step in range(steps)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, grads):
    """Takes a step for each list of gradients, and returns the parameters."""
    for step in grads:
        for param, grad in zip(params_of(optimizer), step, strict=True):
            param.grad = grad
        optimizer.step()
    return params_of(optimizer)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
