import pytest

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from tests.config.support import errors_of

RAMP = "batch.ramp=[{steps: 2, train_batch_size: 8}, {steps: 3, train_batch_size: 12}]"
ONLY_THE_TOTAL = ["batch.micro_batch_size=auto", "batch.train_batch_size=24", RAMP]


@pytest.mark.parametrize(
    ("overrides", "key", "message"),
    [
        ([RAMP], "batch.ramp.1.train_batch_size", "12 cannot be split over 4 ranks in micro-batches of 2"),
        ([*ONLY_THE_TOTAL, "batch.ramp.0.train_batch_size=6"], "batch.ramp.0.train_batch_size", "Use 4 or 8"),
        (["batch.ramp=[{step: 2, train_batch_size: 8}]"], "batch.ramp.0.step", "Did you mean steps?"),
        (["train.best.patience=2"], "train.best", "no held-out data"),
        (["train.best.metric=loss"], "train.best.metric", "Did you mean eval_loss?"),
        (["train.best.metric=eval_accuracy"], "train.best.mode", "Say min or max"),
        (["train.best.metric=eval_ema_loss"], "train.best.metric", "Set train.ema"),
        (["train.ema=1"], "train.ema", "below 1"),
        (["schedule={name: cosine, factory: 'a:b'}"], "schedule.factory", "cannot be given with name"),
        (["schedule.args.a=1"], "schedule.args", "only with schedule.factory"),
        (["callbacks=[{factory: 'none.py:A'}]"], "callbacks.0.factory", "there is no file"),
        (["callbacks=[{factory: 'a:b', arg: {}}]"], "callbacks.0.arg", "Did you mean args?"),
    ],
)
def test_refusals(recipe, overrides, key, message):
    assert message in errors_of(plan_recipe, recipe, overrides, Ranks(4, "a test"))[key].message


@pytest.mark.parametrize(("ranks", "micro"), [(1, 24), (2, 2), (4, 1)])
def test_a_derived_micro_batch_leaves_no_rank_idle_in_the_ramp(recipe, ranks, micro):
    plan = plan_recipe(recipe, ONLY_THE_TOTAL, Ranks(ranks, "a test"))
    assert (plan.micro_batch_size, plan.grad_accum_steps) == (micro, 24 // ranks // micro)
    assert any(line.endswith("8 up to step 2, 12 up to step 5, then 24") for line in plan.describe())
