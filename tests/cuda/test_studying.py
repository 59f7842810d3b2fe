"""Layers' norms and users' optimizers on the pretend device."""

import pytest

from tests.pretend_cuda import pretend_environment, read_events
from tests.support.by_hand import FOREIGN, STEPS, in_legs, on_network
from tests.support.oracle import largest_gap
from tests.support.ranks import train_all

pytestmark = pytest.mark.slow
USERS = ("Gossiping", "Averaging")


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studied")
    adamw = {"name": "adamw", "schedules": {"beta1": {"points": [[1, 0.5], [3, 0.9]]}}}
    train = {"steps": 3, "skip_spikes": {"window": 2}}
    cases = {"norms": on_network(adamw, "fsdp", logging={"norms_every": 1}, train=train)}
    for name in USERS:
        cases[name] = on_network({"factory": f"{FOREIGN}:{name}"}, "fsdp")
        cases |= in_legs(f"{name}-resumed", cases[name], folder, [("fsdp", 2), ("ddp", STEPS)])
    for content in cases.values():
        content["data"]["workers"], content["backend"]["precision"] = 0, "fp32"
    env = pretend_environment(log=folder / "events")
    return train_all(folder, 2, cases, env=env, main="tests.cuda.step_ranks"), read_events(folder / "events")


def test_norms_schedules_and_the_check_for_spikes_add_no_wait(studied):
    runs, events = studied
    waits = [event.where for event in events if event.mark == "norms 2" and event.kind == "sync"]
    assert [where.partition(":")[0] for where in waits] == ["update/statistics.py"]
    assert len(runs["norms"].column("update_norm/0")) == 3


@pytest.mark.parametrize("name", USERS)
def test_a_users_optimizer_resumes_on_the_device(studied, name):
    runs, _ = studied
    assert largest_gap(runs[f"{name}-resumed-{STEPS}"].weights, runs[name].weights) < 1e-6
