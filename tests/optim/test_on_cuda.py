"""The optimizers and the owner exchange on the pretend CUDA device."""

import sys
from collections import Counter

import pytest
import torch

from shardtrain.optim import SOAP, Shampoo
from tests.pretend_cuda import pretend_environment, read_events
from tests.support.oracle import assert_matches, largest_gap, plain_loop
from tests.support.ranks import finish, recipe, start, train_all

pytestmark = pytest.mark.slow

BLOCKS = {"lr": 0.01, "max_preconditioner_dim": 5, "precondition_frequency": 2, "eps": 1e-4}
OPTIMIZERS = {
    "adamw": {"name": "adamw"},
    "sgd": {"name": "sgd", "momentum": 0.9},
    "muon": {"name": "muon"},
    "shampoo": {"name": "shampoo", "start_preconditioning_step": 2} | BLOCKS,
    "soap": {"name": "soap"} | BLOCKS,
    "demo": {"name": "demo", "weight_decay": 0.1},
}
STEPS = 4
CASES = {
    name: recipe(
        optimizer=optimizer,
        backend={"precision": "fp32", "replicas": 2},
        batch={"micro_batch_size": 6},
        train={"steps": STEPS},
    )
    for name, optimizer in OPTIMIZERS.items()
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    runs = train_all(folder, 2, CASES, env=pretend_environment(log=folder / "events"))
    in_a_step = {"update/exchange.py:step", "update/local_optimizer.py:step"}
    events = [event for rank in range(2) for event in read_events(folder / "events", rank)]
    return runs, [event for event in events if in_a_step & set(event.callers)]


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon", "shampoo"])
def test_it_matches_one_process_on_the_cpu(launch, name):
    assert_matches(launch[0][name], plain_loop(CASES[name]))


def test_soap_is_as_near_to_the_cpu_as_a_reordered_sum(launch):
    expected = plain_loop(CASES["soap"]).weights
    reordered = max(largest_gap(plain_loop(CASES["soap"], size).weights, expected) for size in (1, 4, 5))
    assert largest_gap(launch[0]["soap"].weights, expected) < max(1e-5, 5 * reordered)


def test_no_step_makes_the_host_wait_and_owners_share_in_two_collectives(launch):
    """The model has an unused layer, and two of the steps refresh. Three optimizers have owners to share."""
    assert [(event.what, event.where) for event in launch[1] if event.kind != "nccl"] == []
    sources = Counter(event.where.partition(":")[0] for event in launch[1])
    assert sources == {"update/transfers.py": 2 * STEPS * 3 * 2, "optim/demo.py": 2 * STEPS}


def test_a_failed_refresh_is_reported_once_the_device_has_finished():
    status, output = finish(start(sys.executable, "-m", __name__, env=pretend_environment()))
    assert status == 0, output


def fail_a_refresh(cls, **options):
    weight = torch.zeros(4, 4, device="cuda")
    weight.grad = torch.full_like(weight, torch.nan)
    optimizer = cls([weight], **options)
    with pytest.warns(RuntimeWarning, match="last good preconditioner"):
        for _ in range(3):
            optimizer.step()
            torch.cuda.synchronize()


if __name__ == "__main__":
    fail_a_refresh(Shampoo, start_preconditioning_step=2)
    fail_a_refresh(SOAP, precondition_frequency=2)
