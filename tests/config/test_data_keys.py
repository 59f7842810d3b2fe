"""What is said of a wrong `data` section."""

import pytest

from tests.config.support import RECIPE, errors_of, load_recipe


@pytest.mark.parametrize("key", ["eval", "train"])
def test_a_mapping_in_place_of_files_is_one_problem_of_that_key(write, key):
    content = RECIPE.replace(
        'train: "builtin:python-stdlib"', "train: builtin:python-stdlib, eval: {web: a.txt}"
    )
    content = content if key == "eval" else content.replace("train: builtin:python-stdlib, eval:", "train:")
    problems = errors_of(load_recipe, write(content))
    assert list(problems) == [f"data.{key}"]
    assert problems[f"data.{key}"].message.startswith("expected text or a list, not ")
