import pytest

from shardtrain.config.loading import draft_recipe
from shardtrain.config.problems import InvalidConfig

RECIPE = """\
model: {name: gpt}
data: {format: text, train: "builtin:python-stdlib"}
batch: {micro_batch_size: 2}
train: {steps: 10}
"""


def errors_of(function, *arguments):
    """The errors that the call raises, by key."""
    with pytest.raises(InvalidConfig) as raised:
        function(*arguments)
    return {problem.key: problem for problem in raised.value.errors}


def load_recipe(path, overrides=()):
    """Raises `InvalidConfig` with every problem that does not depend on the number of ranks."""
    return draft_recipe(path, overrides).finish()
