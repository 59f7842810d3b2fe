import pytest

from tests.support.by_hand import FOREIGN
from tests.support.ranks import BACKENDS, TASKS, recipe, shardtrain, write_recipe
from tests.support.warm_python import warm_python

pytestmark = pytest.mark.slow
NOISY = recipe(
    model={"args": {"dropout": 0.1, "batch_norm": True}},
    data={"shuffle": True},
    batch={"micro_batch_size": 3},
)


def verify(folder, content, *arguments):
    with warm_python() as warm:
        status, output = shardtrain(
            "verify", write_recipe(folder, content), "--nproc=2", *arguments, env=warm
        )
    verdicts = {
        line.split()[0]: line.split()[-1] for line in output.splitlines() if line.startswith(tuple(BACKENDS))
    }
    assert not (folder / "run").exists()
    return status, verdicts, output


def test_every_backend_passes_and_dropout_and_batch_norm_are_explained(tmp_path):
    status, verdicts, output = verify(
        tmp_path, recipe(NOISY, optimizer={"name": "shampoo"}, train={"steps": 50})
    )
    assert (status, verdicts) == (0, dict.fromkeys(BACKENDS, "ok")), output
    assert "12 steps" in output and "has dropout" in output and "has BatchNorm" in output


def test_an_optimizer_that_needs_more_than_it_is_given_fails(tmp_path):
    wrong = recipe(
        NOISY, optimizer={"factory": f"{FOREIGN}:LateNorm", "needs": "elements"}, train={"steps": 16}
    )
    status, verdicts, output = verify(tmp_path, wrong, "--backend=fsdp", "--steps=16")
    assert (status, verdicts) == (1, {"fsdp": "MISMATCH"}), output
    assert "optimizer.needs" in output


def test_demo_on_a_stream_is_compared_with_simulated_replicas(tmp_path):
    demo = recipe(
        NOISY,
        optimizer={"name": "demo", "compression_topk": 4},
        backend={"replicas": 2},
        data={"factory": f"{TASKS}:stream"},
    )
    status, verdicts, output = verify(tmp_path, demo, "--backend=ddp", "--backend=fsdp")
    assert (status, verdicts) == (0, {"ddp": "ok", "fsdp": "ok"}), output


def test_a_gap_from_precision_is_explained(tmp_path):
    status, verdicts, output = verify(tmp_path, NOISY, "backend.precision=bf16", "--backend=fsdp")
    assert (status, verdicts) == (0, {"fsdp": "ok"}), output
    assert "computing in bfloat16" in output
