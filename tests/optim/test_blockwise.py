"""What Shampoo and SOAP share: blocks, stacks, and decompositions that may fail."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.optim import SOAP, Shampoo, stacks
from shardtrain.optim.stacks import merge_dimensions
from tests.optim.support import ODD_SHAPES, assert_identical, assert_near, random_grads, random_tensors, train

OPTIONS = {"max_preconditioner_dim": 4, "precondition_frequency": 2}
BUILDERS = {
    "eigh": partial(Shampoo, start_preconditioning_step=2, eps=1e-2, **OPTIONS),
    "qr": partial(SOAP, **OPTIONS),
}


@pytest.fixture(params=BUILDERS)
def decomposition(request):
    return request.param


@pytest.fixture
def build(decomposition):
    return BUILDERS[decomposition]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def third_step_operations(build, shapes):
    optimizer, grads = build(random_tensors(shapes)), random_grads(shapes, 3)
    train(optimizer, grads[:2])
    with Operations() as operations:
        train(optimizer, grads[2:])
    return operations.names


def preconditioners(optimizer, param):
    return {k: v.clone() for k, v in optimizer.state[param].items() if k.startswith(("root", "basis"))}


@pytest.mark.parametrize(
    ("shape", "merged"),
    [((), (1,)), ((1, 1), (1,)), ((6, 1, 4, 1), (6, 4)), ((5, 4, 3, 3), (5, 4, 9)), ((2, 2, 3), (2, 6))],
)
def test_dimensions_merge_from_the_last(shape, merged):
    assert merge_dimensions(shape, 9) == merged


def test_more_blocks_take_no_more_calls_and_more_parameters_no_more_products(build):
    few = third_step_operations(build, [(8, 8)])
    assert len(third_step_operations(build, [(64, 32)])) == len(few)
    assert third_step_operations(build, [(8, 8), (4, 12), (16, 4)]).count("bmm") == few.count("bmm") > 0


def test_a_step_without_a_decomposition_reads_nothing_back_from_the_device(build):
    assert "_local_scalar_dense" not in third_step_operations(build, ODD_SHAPES)


@pytest.mark.usefixtures("either_refresh")
def test_the_size_of_a_batch_does_not_change_the_result(build, monkeypatch):
    shapes = [*ODD_SHAPES, (30, 9)]
    expected = train(build(random_tensors(shapes)), random_grads(shapes, 5))
    products = third_step_operations(build, shapes).count("bmm")
    monkeypatch.setattr(stacks, "batch_elements", lambda device: 64)
    assert third_step_operations(build, shapes).count("bmm") > products
    assert_near(train(build(random_tensors(shapes)), random_grads(shapes, 5)), expected, 1e-5)


def test_state_keys_name_the_slot_and_the_block(build, decomposition):
    optimizer = build(random_tensors([(8, 3)]))
    [param] = train(optimizer, random_grads([(8, 3)], 1))
    kept = {"eigh": "root", "qr": "basis"}[decomposition]
    assert {key: getattr(value, "shape", value) for key, value in optimizer.state[param].items()} == {
        "step": 1,
        "momentum_4x3": (2, 4, 3),
        "second_moment_4x3": (2, 4, 3),
        "factor0_4x3": (2, 4, 4),
        "factor1_4x3": (2, 3, 3),
        f"{kept}0_4x3": (2, 4, 4),
        f"{kept}1_4x3": (2, 3, 3),
    }


def break_decomposition(monkeypatch, name, dtypes):
    working = getattr(torch.linalg, name)

    def broken(matrices):
        if matrices.dtype in dtypes:
            raise torch.linalg.LinAlgError("did not converge")
        return working(matrices)

    monkeypatch.setattr(torch.linalg, name, broken)


@pytest.mark.filterwarnings("error")
def test_a_failed_decomposition_is_retried_in_float64(build, decomposition, monkeypatch):
    grads = random_grads([(12, 4)], 5)
    expected = train(build(random_tensors([(12, 4)])), grads)
    break_decomposition(monkeypatch, decomposition, [torch.float32])
    assert_near(train(build(random_tensors([(12, 4)])), grads), expected, 1e-5)


def test_when_float64_fails_too_the_last_preconditioner_stays(build, decomposition, monkeypatch):
    optimizer, grads = build(random_tensors([(12, 4)])), random_grads([(12, 4)], 5)
    [param] = train(optimizer, grads[:2])
    last_good = preconditioners(optimizer, param)
    break_decomposition(monkeypatch, decomposition, [torch.float32, torch.float64])
    with pytest.warns(RuntimeWarning, match="last good preconditioner"):
        train(optimizer, grads[2:])
    assert_identical(preconditioners(optimizer, param), last_good)
    assert param.isfinite().all()


@pytest.mark.usefixtures("either_refresh")
def test_a_nan_gradient_does_not_reach_its_neighbours_in_the_stack(build):
    grads = random_grads([(4, 4)] * 3, 5)
    expected = train(build(random_tensors([(4, 4)] * 3)), grads)
    grads[0][1].fill_(torch.nan)
    with pytest.warns(RuntimeWarning, match="NaN gradients"):
        params = train(build(random_tensors([(4, 4)] * 3)), grads)
    assert_near(params[::2], expected[::2])


@pytest.mark.parametrize("cls", [Shampoo, SOAP])
@pytest.mark.usefixtures("either_refresh")
def test_rounding_noise_does_not_steer_rank_deficient_blocks(cls):
    """At the defaults: a vector, and an embedding of which most rows are unseen."""
    shapes = [(96,), (64, 32)]
    grads = random_grads(shapes, 25)
    for step, (_, embedding) in enumerate(grads):
        embedding[torch.arange(64) != step] = 0
    noisy = [
        [grad * (1 + 1e-7 * noise) for grad, noise in zip(*pair, strict=True)]
        for pair in zip(grads, random_grads(shapes, 25, seed=2), strict=True)
    ]
    runs = [train(cls([torch.zeros(shape) for shape in shapes]), feed) for feed in (grads, noisy)]
    for moved, other in zip(*runs, strict=True):
        assert 0 < (moved - other).norm() < 1e-2 * moved.norm()
