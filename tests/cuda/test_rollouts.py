"""GRPO on the pretend device, beside the CPU."""

import pytest

pytest.importorskip("transformers")

from tests.pretend_cuda import pretend_environment
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all
from tests.support.rollouts import grpo_recipe, lines_of


@pytest.mark.slow
def test_it_samples_and_trains_as_on_the_cpu(train_here, tmp_path):
    task = {"num_iterations": 2, "beta": 0.1, "max_completion_length": 20}
    base = recipe(
        grpo_recipe(tmp_path), task=task, data={"workers": 0, "eval_fraction": 0.2}, train={"steps": 3}
    )
    layouts = {"fsdp": ("fsdp", "fp32"), "ddp-bf16": ("ddp", "bf16")}
    cases = {
        name: recipe(base, backend=BACKENDS[engine] | {"precision": kind})
        for name, (engine, kind) in layouts.items()
    }
    runs, expected = train_all(tmp_path, 2, cases, env=pretend_environment()), train_here(base)
    assert largest_gap(runs["fsdp"].weights, expected.weights) < 1e-5
    for name, run in runs.items():
        assert run.error is None and "cuda" in run.log
        pairs = zip(lines_of(run)[:12], lines_of(expected), strict=False)
        assert sum(own["completion_ids"] == other["completion_ids"] for own, other in pairs) >= 9, name
