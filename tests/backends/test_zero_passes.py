"""How ZeRO adds up the passes of a step."""

import pytest

from tests.support.oracle import assert_matches, plain_loop
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

pytestmark = pytest.mark.slow

SGD = {"name": "sgd", "lr": 0.1}
ENGINES = {label: BACKENDS[label] for label in ("zero1", "zero2", "zero3")} | {
    "zero1-overlapped": BACKENDS["zero1"] | {"deepspeed": {"zero_optimization": {"overlap_comm": True}}}
}
# Each pass has the gradient (3, 4). A bf16 sum stops growing after some 256 of them.
MANY_PASSES = recipe(
    model={"factory": f"{TASKS}:Vector", "loss": f"{TASKS}:mean_output"},
    data={"factory": f"{TASKS}:given", "args": {"rows": [[3, 4]] * 1024}},
    batch={"train_batch_size": 1024},
    backend={"precision": "bf16"},
    optimizer=SGD,
    train={"steps": 1},
)
# Both ranks use one head in a step's first pass, and the other in its last.
HEADS_IN_TURN = recipe(
    model={"factory": f"{TASKS}:TwoHeads", "loss": f"{TASKS}:head_loss"},
    data={"factory": f"{TASKS}:heads_in_runs", "args": {"run": 1}},
    batch={"train_batch_size": 4},
    optimizer=SGD,
    train={"steps": 2},
)
STAGE_1 = ["zero1", "zero1-overlapped"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    many = {f"many-{label}": recipe(MANY_PASSES, backend=ENGINES[label]) for label in STAGE_1}
    heads = {f"heads-{label}": recipe(HEADS_IN_TURN, backend=engine) for label, engine in ENGINES.items()}
    folder = tmp_path_factory.mktemp("passes")
    return train_all(folder, 1, many) | train_all(folder, 2, heads)


@pytest.mark.parametrize("label", STAGE_1)
def test_1024_passes_in_bf16_are_summed_in_fp32(runs, label):
    assert runs[f"many-{label}"].column("grad_norm") == [pytest.approx(5, rel=2**-8)]


@pytest.mark.parametrize("label", ENGINES)
def test_a_parameter_that_the_last_pass_skips_keeps_the_gradient_of_earlier_ones(runs, label):
    assert_matches(runs[f"heads-{label}"], plain_loop(HEADS_IN_TURN, together=1))
