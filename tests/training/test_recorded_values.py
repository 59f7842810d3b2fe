"""A default may change between a stop and its resume."""

import pytest

from shardtrain.config.schema.data import DataConfig
from shardtrain.errors import UserError
from tests.support.oracle import largest_gap
from tests.support.ranks import recipe

SHUFFLED = recipe(data={"shuffle": None})


@pytest.fixture
def change_the_default(monkeypatch):
    def change():
        monkeypatch.setattr(DataConfig.model_fields["shuffle"], "default", False)
        DataConfig.model_rebuild(force=True)
        assert not DataConfig().shuffle

    yield change
    monkeypatch.undo()
    DataConfig.model_rebuild(force=True)


def test_a_key_that_is_left_out_keeps_its_recorded_value_through_two_resumes(train_here, change_the_default):
    unbroken = train_here(SHUFFLED, "unbroken")
    train_here(SHUFFLED, stop_after=1)
    change_the_default()
    assert "Keeping the checkpoint's data.shuffle: true" in train_here(SHUFFLED, stop_after=2).log
    assert largest_gap(train_here(SHUFFLED).weights, unbroken.weights) == 0
    assert largest_gap(train_here(SHUFFLED, "new").weights, unbroken.weights) > 1e-3


def test_removing_a_key_that_was_stated_is_a_change(train_here):
    train_here(recipe(), stop_after=1)
    with pytest.raises(UserError, match=r"data.shuffle: False -> True"):
        train_here(SHUFFLED)
