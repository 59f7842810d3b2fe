"""DeMo in one process."""

import math

import pytest
import torch

from shardtrain.optim import DeMo
from shardtrain.optim.dct import Tiling, decode, take_largest
from tests.optim import naive
from tests.optim.support import assert_identical, assert_near, load_cases, random_grads, random_tensors, train


def test_one_replica_matches_the_authors_demo():
    [case] = [case for case in load_cases("demo") if case["replicas"] == 1]
    optimizer = DeMo([torch.tensor(case["weight"]).view(case["shape"])], **case["options"])
    [weight] = train(optimizer, torch.tensor(case["grads"]).unflatten(2, case["shape"]))
    assert_near(weight.flatten(), torch.tensor(case["final_weight"]), 1e-5)
    assert optimizer.bytes_sent == 0


@pytest.mark.parametrize(
    ("shape", "chunk", "topk", "tile"),
    [
        ((), 8, 3, (1, 1)),
        ((5,), 8, 3, (1, 5)),
        ((19,), 8, 3, (1, 8)),
        ((11, 12), 8, 3, (8, 6)),
        ((11, 13), 8, 20, (8, 8)),
        ((4, 2, 3, 3), 8, 3, (4, 6)),
        ((64, 128), 64, 32, (64, 64)),
        ((256, 256), 256, 32, (256, 256)),
    ],
)
def test_any_shape_matches_a_loop_over_tiles(shape, chunk, topk, tile):
    options = {"lr": 0.01, "weight_decay": 0.1, "compression_decay": 0.9, "compression_topk": topk}
    [weight] = random_tensors([shape], dtype=torch.float64)
    grads = random_grads([shape], 4, dtype=torch.float64)
    expected = naive.demo(weight, grads, tile, **options)
    assert_near(*train(DeMo([weight], compression_chunk=chunk, **options), grads), expected, 1e-12)


@pytest.mark.parametrize(("size", "side"), [(768, 64), (100, 50), (96, 48), (37, 37), (74, 37), (50_257, 64)])
def test_a_tile_divides_its_dimension_unless_that_makes_it_thin(size, side):
    assert Tiling.of((size, 64), 64).height == side


@pytest.mark.parametrize(("size", "k"), [(4096, 32), (4096, 1), (4095, 32), (64, 32), (5, 5)])
def test_take_largest_takes_what_topk_finds(size, k):
    [before] = random_tensors([(50, size)])
    before[0, :: max(size // 4, 1)] -= 10  # Several of the largest in one heat.
    values, indices = take_largest(after := before.clone(), k)
    assert_identical(indices.sort().values, before.abs().topk(k).indices.sort().values)
    assert_identical(after.scatter_add(1, indices, values), before)


@pytest.mark.parametrize("replicas", [2, 3, 40])
def test_a_coefficient_is_the_mean_of_its_senders(replicas):
    values, indices = torch.zeros(replicas, 3), torch.tensor([0, 1, 2]).repeat(replicas, 1)
    values[0], values[1], indices[1] = (
        torch.tensor([1, 2, 3]),
        torch.tensor([5, -2, 7]),
        torch.tensor([0, 1, 9]),
    )
    [tile] = decode(values, indices.to(torch.uint16), Tiling.of((4, 4), 4)).double()
    expected = torch.tensor([[3, 0, 3, 0], [0, 0, 0, 0], [0, 7, 0, 0], [0, 0, 0, 0]]).double()
    assert_near(naive.dct_matrix(4) @ tile @ naive.dct_matrix(4).T, expected, 1e-5)


def test_gpt2_sends_80_times_less_than_its_fp32_gradient():
    matrices = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    vectors = [(2304,), (3072,), *[(768,)] * 6]
    shapes = [(50_257, 768), (1024, 768), *(matrices + vectors) * 12, (768,), (768,)]
    weights = sum(map(math.prod, shapes))
    assert weights == 124_439_808
    defaults = DeMo([torch.zeros(1)]).defaults
    assert 80 * sum(DeMo.payload_bytes(shape, defaults) for shape in shapes) <= 4 * weights
