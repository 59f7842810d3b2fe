"""A GPU's way of refreshing preconditioners gives what a CPU's does."""

import pytest
import torch

from shardtrain.optim import SOAP, Shampoo, blockwise, roots
from shardtrain.optim.roots import root_by_products
from tests.optim.support import ODD_SHAPES, assert_identical, random_grads, random_tensors, train

FLOOR, EPS, SIDE = 16 * 2**-23, 1e-12, 24
# The eigenvalues that are not zero, and the relative error allowed in the root. `eigh` in fp32 is off by
# 1e-2 where eigenvalues are near the floor.
SPECTRA = {
    "zero": ([], 1e-6),
    "rank three": ([1, 0.3, 0.01], 1e-6),
    "full rank": (torch.linspace(0.1, 7, SIDE).tolist(), 1e-6),
    "nine decades": (torch.logspace(0, -9, SIDE).tolist(), 1e-3),
    "around the floor": ([1, *torch.linspace(0, 2 * FLOOR, SIDE - 1).tolist()], 1e-3),
    "noise below zero": ([1, -FLOOR, -60 * FLOOR], 1e-6),
    "the largest nearly tied": ([1, 0.999], 1e-3),
    "eps above the floor": ([1e-9, 1e-11, -1e-17], 1e-5),
    "far below eps": ([1e-36], 1e-6),
    "huge": ([1e30, 1e27], 1e-6),
}


def factor_with(values):
    vectors = torch.linalg.qr(*random_tensors([(SIDE, SIDE)], dtype=torch.float64)).Q[:, : len(values)]
    return (vectors * torch.tensor(values, dtype=torch.float64) @ vectors.T).float()


@pytest.mark.parametrize("degree", [2, 4, 6])
@pytest.mark.parametrize("name", SPECTRA)
def test_a_root_by_products_has_the_floored_eigenvalues(name, degree, monkeypatch):
    monkeypatch.setattr(roots, "PANEL", 7)
    spectrum, tolerance = SPECTRA[name]
    factor = factor_with(spectrum)
    values, vectors = torch.linalg.eigh(factor.double())
    values = (values.clamp(min=0) + EPS).clamp(min=FLOOR * values.max())
    expected = vectors * values ** (-1 / degree) @ vectors.T
    [root] = root_by_products(factor[None], degree, EPS, FLOOR)
    assert (root - expected).norm() < tolerance * expected.norm()


def test_a_root_does_not_depend_on_its_batch():
    factors = torch.stack([factor_with(spectrum) for spectrum, _ in SPECTRA.values()])
    for factor, root in zip(factors, root_by_products(factors, 4, EPS, FLOOR), strict=True):
        assert (root - root_by_products(factor[None], 4, EPS, FLOOR)).norm() < 1e-6 * root.norm()


@pytest.mark.parametrize("depth", [70, 1000, 1e5])
def test_a_factor_that_is_no_covariance_gives_nan_rather_than_a_wrong_root(depth):
    assert root_by_products(factor_with([1, -depth * FLOOR])[None], 4, EPS, FLOOR).isnan().all()


@pytest.mark.parametrize("cls", [Shampoo, SOAP])
def test_a_run_may_change_method_at_any_step(cls, monkeypatch):
    """At the default eps, with the rank-deficient factors of vectors and thin matrices."""
    shapes = [*ODD_SHAPES, (40,), (32, 3)]
    grads = random_grads(shapes, 35)
    expected = train(cls([torch.zeros(shape) for shape in shapes]), grads)
    optimizer = cls([torch.zeros(shape) for shape in shapes])
    train(optimizer, grads[:15])
    monkeypatch.setattr(blockwise, "prefers_products", lambda factors: True)
    monkeypatch.setattr(roots, "PANEL", 7)
    monkeypatch.delattr(torch.linalg, "eigh")
    monkeypatch.delattr(torch.linalg, "qr")
    for moved, other in zip(expected, train(optimizer, grads[15:]), strict=True):
        assert (moved - other).norm() <= 1e-3 * moved.norm()


@pytest.mark.parametrize(("cls", "key"), [(Shampoo, "root0_4x4"), (SOAP, "basis0_4x4")])
@pytest.mark.usefixtures("either_refresh")
def test_a_factor_that_overflows_leaves_the_last_preconditioner(cls, key):
    optimizer, grads = cls([torch.zeros(4, 4)], max_preconditioner_dim=4), random_grads([(4, 4)], 20)
    [param] = train(optimizer, grads[:19])
    last_good = optimizer.state[param][key].clone()
    with pytest.warns(RuntimeWarning, match="last good preconditioner"):
        train(optimizer, [[grads[19][0] * 1e25]])
    assert_identical(optimizer.state[param][key], last_good)
