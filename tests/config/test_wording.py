"""What the messages and the starter recipes say."""

from importlib import resources

import pytest

from shardtrain.config.plan import plan_recipe
from shardtrain.config.problems import counted
from shardtrain.config.ranks import Ranks
from tests.config.support import RECIPE


@pytest.mark.parametrize("plural", ["epochs", "micro-batches", "forward passes", "processes", "ranks"])
def test_plurals(plural):
    singular = plural.removesuffix("s").removesuffix("e")
    assert (counted(1, singular), counted(1000, singular)) == (f"1 {singular}", f"1,000 {plural}")


def test_a_plan_counts_its_epochs(write):
    plan = plan_recipe(write(RECIPE), ["train.epochs=10"], Ranks(1, "a test"))
    assert plan.describe()[-1].endswith(" 10 epochs")


def test_no_starter_advises_installing_shardtrain_from_an_index():
    starters = [file for file in (resources.files("shardtrain.cli") / "starters").iterdir() if file.is_file()]
    assert len(starters) > 3
    assert [file.name for file in starters if "shardtrain[" in file.read_text()] == []
