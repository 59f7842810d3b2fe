"""`verify` tells a draw that rounding has flipped from one that is wrong."""

import pytest

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.sampling import draws, sampler
from shardtrain.verify.comparison import Comparison, Verdict
from tests.support.ranks import recipe, write_recipe
from tests.support.rollouts import grpo_recipe


def test_a_flip_passes_on_its_own_completions_and_a_fault_does_not(world, tmp_path, monkeypatch):
    content = recipe(
        grpo_recipe(tmp_path), task={"num_iterations": 2}, data={"eval_fraction": 0.2}, train={"steps": 4}
    )
    comparison = Comparison(plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(1)), world, 4)
    finding = comparison.check("ddp")
    assert (finding.verdict, finding.reason) == (Verdict.OK, "")

    def flipping_near_ties(logits, keys, positions, sampling):
        """Takes the runner-up, where it is within rounding's reach."""
        drawn = draws.draw(logits, keys, positions, sampling)
        others = logits.scatter(1, drawn.tokens_B[:, None], -99.0)
        second = draws.draw(others, keys, positions, sampling).tokens_B
        tokens = second.where(
            draws.shortfalls(logits, keys, positions, sampling, second) < 0.009, drawn.tokens_B
        )
        return drawn._replace(
            tokens_B=tokens, logprobs_B=logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        )

    monkeypatch.setattr(sampler, "draw", flipping_near_ties)
    finding = comparison.check("fsdp")
    assert finding.verdict == Verdict.OK and "rounding flipped" in finding.reason
    assert finding.gap.movement == pytest.approx(0, abs=1e-4)

    monkeypatch.setattr(sampler, "draw", lambda logits, keys, *rest: draws.draw(logits, keys.roll(1), *rest))
    finding = comparison.check("ddp")
    assert finding.verdict == Verdict.MISMATCH and "would not have made" in finding.reason
