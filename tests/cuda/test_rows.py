"""Rows on the pretend device: a loss over the whole batch, and a user's `predict`."""

import pytest

from shardtrain.cli.sample_data import sample_retrieval
from tests.pretend_cuda import pretend_environment
from tests.support import scored, towers
from tests.support.oracle import assert_matches
from tests.support.ranks import TASKS, recipe, train_all
from tests.tasks.test_whole_batch import RANDOM, SEEDED

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BRIEF = {"optimizer": {"name": "sgd", "lr": 0.1}, "train": {"steps": 1}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    (pairs := folder / "pairs.jsonl").write_bytes(sample_retrieval())
    contrastive = BRIEF | {
        "model": {"architecture": "bert", "args": SIZES},
        "task": {"name": "contrastive"},
        "data": {"format": "pairs", "train": str(pairs), "eval_fraction": 0.05, "workers": 0},
        "backend": {"name": "fsdp", "precision": "bf16"},
    }
    masking = {"predict": f"{scored.__file__}:effect_of_a_mask", "score": f"{scored.__file__}:least"}
    cases = {  # the peak is the process's, so these go from the least memory to the most
        "towers": recipe(RANDOM, backend={"precision": "fp32"}, data={"workers": 0}),
        **{
            f"{size}-by-{micro}": recipe(
                contrastive, batch={"train_batch_size": size, "micro_batch_size": micro}
            )
            for size, micro in [(16, 8), (64, 8), (64, 32)]
        },
        "predict": BRIEF
        | {
            "model": {"architecture": "llama", "args": SIZES} | masking,
            "data": {"format": "text", "train": TASKS, "seq_len": 16, "eval_fraction": 0.02, "workers": 0},
            "batch": {"train_batch_size": 4},
        },
    }
    return train_all(folder, 2, cases, env=pretend_environment())


def test_a_whole_batch_loss_matches_the_plain_loop(runs):
    assert_matches(runs["towers"], towers.plain_loop(RANDOM, SEEDED))


def test_memory_follows_the_micro_batch_and_not_the_batch(runs):
    names = ("16-by-8", "64-by-8", "64-by-32")
    assert [runs[name].error for name in names] == [None] * 3
    small, cached, whole = (runs[name].column("peak_memory_mb")[0] for name in names)
    assert cached < 1.3 * small and whole > 2.5 * small, (small, cached, whole)


def test_a_mask_counts_in_predict_though_the_loss_attends_without_one(runs):
    assert runs["predict"].error is None
    assert runs["predict"].column("eval_least")[0] > 1e-3
