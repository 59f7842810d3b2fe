"""One recipe samples the same completions, and trains the same weights, on any layout and across a resume."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import rollouts as support
from tests.support.ranks import BACKENDS, recipe, train_all
from tests.support.rollouts import grpo_recipe, lines_of, save_policy

pytestmark = pytest.mark.slow

TIGHT = {"callbacks": [{"factory": f"{support.__file__}:ShortOfMemory"}]}
# A variant, and its layouts: on 3 ranks until it is stopped between two updates on one round, then on 2.
CASES = {
    "fsdp, then zero3": ("full", {"backend": BACKENDS["fsdp"]}, {"backend": BACKENDS["zero3"]}),
    "never gathered": ("full", {"backend": BACKENDS["zero3"]} | TIGHT, {"backend": BACKENDS["fsdp"]} | TIGHT),
    "zero2, then split": (
        "full",
        {"backend": BACKENDS["zero2"]},
        {"backend": {"name": "fsdp", "tensor_parallel": 2}},
    ),
    "4 bits": (
        "qlora",
        {"backend": BACKENDS["fsdp"]},
        {"backend": BACKENDS["ddp"] | {"offload": "optimizer"}},
    ),
    "distill": ("distill", {"backend": BACKENDS["fsdp"]}, {"backend": BACKENDS["zero1"]}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    full = recipe(
        grpo_recipe(folder),
        task={"num_iterations": 2, "beta": 0.1},
        data={"eval_fraction": 0.2, "shuffle": True},
        batch={"train_batch_size": 16},
        optimizer={"name": "adamw", "lr": 0.003, "eps": 1e-4},
        train={"steps": 6, "eval_every": 3},
        logging={"prompts": ["abc", "d"], "max_new_tokens": 4},
    )
    teacher = {"name": "distill", "teacher": save_policy(folder / "teacher", 1), "max_completion_length": 10}
    adapted = {"hf": save_policy(folder / "wide", hidden_size=64), "lora": {"r": 2}, "quantize": "nf4"}
    variants = {
        "full": full,
        "qlora": recipe(
            full, model=adapted, task={"loss_type": "grpo"}, optimizer={"name": "muon", "lr": 0.01}
        ),
        "distill": recipe(full, train={"steps": 4}) | {"task": teacher},
    }
    alone = train_all(folder, 1, variants)
    for leg, (ranks, micro, options) in enumerate([(3, 3, {"stop_after": 3}), (2, 5, {})]):
        sections = {"batch": {"micro_batch_size": micro}, "options": options}
        cases = {
            name: recipe(variants[kind], **legs[leg], **sections) for name, (kind, *legs) in CASES.items()
        }
        spread = train_all(folder, ranks, cases)
        assert not any(run.error for run in spread.values()), spread
    return alone, spread


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_on_other_ranks_is_the_run_on_one(runs, case):
    alone, spread = runs[0][CASES[case][0]], runs[1][case]
    assert "Resum" in spread.log
    for split in ("train", "eval", "fixed"):
        own, expected = (
            [
                (line["step"], line["index"], line["completion"], line.get("reward"))
                for line in lines_of(run, split)
            ]
            for run in (spread, alone)
        )
        assert own == expected and len(own) > 2
    own, expected = (load_file(next((run.folder / "final").glob("*.safetensors"))) for run in (spread, alone))
    torch.testing.assert_close(own, expected, atol=1e-5, rtol=0)
    for name in ("loss", "grad_norm", "kl", "reward", "entropy", "eval_loss", "samples", "epoch"):
        assert spread.column(name) == pytest.approx(alone.column(name), rel=1e-3, abs=1e-5), name
