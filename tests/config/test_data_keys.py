"""What is said of a wrong `data` section."""

from tests.config.support import RECIPE, errors_of, load_recipe


def test_a_mapping_in_place_of_training_files_is_one_problem_of_that_key(write):
    content = RECIPE.replace('train: "builtin:python-stdlib"', "train: {web: a.txt}")
    problems = errors_of(load_recipe, write(content))
    assert list(problems) == ["data.train"]
    assert problems["data.train"].message.startswith("expected text or a list, not ")
