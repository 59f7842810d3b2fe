"""Recipes as people type them."""

import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardtrain.config.loading import dump_recipe
from shardtrain.config.problems import InvalidConfig
from shardtrain.config.schema.optimizer import OPTIMIZERS
from shardtrain.config.schema.recipe import SECTIONS
from tests.config.support import RECIPE, errors_of, load_recipe


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", "\r\n"),
        f"---\n{RECIPE}...\n",
        RECIPE.replace("gpt", "GPT"),
        RECIPE + "_comment: hello\nbackend:\n  # name: fsdp\nseed: ~\n",
        "x-short: &short {steps: 10}\n" + RECIPE.replace("{steps: 10}", "*short"),
        "_a: &a {steps: 10}\n_b: &b {steps: 3}\n" + RECIPE.replace("steps: 10", "<<: [*a, *b]"),
        "_long: &long {steps: 99}\n" + RECIPE.replace("steps: 10", "steps: 10, <<: *long"),
    ],
)
def test_other_ways_to_write_the_same_recipe(write, content):
    plain = load_recipe(write(RECIPE))
    assert load_recipe(write(content)) == plain


@pytest.mark.parametrize(("typed", "value"), [("1e-4", 1e-4), ("3E+2", 300), (".5", 0.5), ('"1e-4"', 1e-4)])
def test_fractions(write, typed, value):
    assert load_recipe(write(f"{RECIPE}optimizer: {{lr: {typed}}}")).optimizer.lr == value


@pytest.mark.parametrize(("typed", "value"), [("1_000", 1000), ("1e3", 1000), ("010", 10), ("'7'", 7)])
def test_whole_numbers(recipe, typed, value):
    loaded = load_recipe(recipe, [f"train.steps={typed}", f"model.args.layers={typed}"])
    assert repr(loaded.train.steps) == repr(loaded.model.args["layers"]) == str(value)


@pytest.mark.parametrize("text", ["2025-01-31", "1:30", "'1e-4'", "'007'", "naïve 模型"])
def test_text_that_looks_like_something_else_survives_a_dump(recipe, write, text):
    loaded = load_recipe(recipe, [f"output_dir={text}"])
    assert loaded.output_dir == text.strip("'")
    assert load_recipe(write(dump_recipe(loaded))) == loaded


def test_an_override_changes_one_use_of_an_anchor(write):
    path = write("model: {factory: a:b, args: {x: &same {n: 1}, y: *same}}\n" + RECIPE.partition("\n")[2])
    assert load_recipe(path, ["model.args.x.n=2"]).model.args == {"x": {"n": 2}, "y": {"n": 1}}


BOMB = "_0: &a0 [1]\n" + "".join(f"_{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words", "line"),
    [
        pytest.param("model:\n\tname: gpt\n", "tab", 2, id="tab"),
        pytest.param("seed:\xa01\nmodel: {}\n", "no-break space", 1, id="no-break space"),
        pytest.param(RECIPE + "train: {steps: 5}\n", "also given on line 4", 5, id="duplicate"),
        pytest.param(RECIPE + "seed: [1\n", "Not valid YAML", 6, id="unclosed"),
        pytest.param(RECIPE + "---\nseed: 1\n", "Not valid YAML", 5, id="two documents"),
        pytest.param("seed: !!python/name:os.getcwd x\n", "not supported", 1, id="tag"),
        pytest.param("seed: " + "9" * 5000, "out of range", 1, id="long number"),
        pytest.param("seed: " + "[" * 5000, "32 levels", 1, id="deep"),
        pytest.param("_a: &a [*a]\n", "32 levels", 1, id="alias of itself"),
        pytest.param(BOMB, "10,000 values", 1, id="alias bomb"),
        pytest.param("# padding\n" * 30_000, "256 KiB", None, id="large"),
        pytest.param('output_dir: "runs\\U20250131"', "single quotes", None, id="escape"),
        pytest.param("", "empty", None, id="empty"),
        pytest.param("- model\n", "key: value", None, id="list"),
        pytest.param("seed: caf\xe9\n".encode("latin-1"), "UTF-8", None, id="latin-1"),
        pytest.param("train_batch_size: 8\n", "import-config", None, id="DeepSpeed's"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(write, content, words, line):
    (problem,) = errors_of(load_recipe, write(content)).values()
    assert words in problem.message and problem.origin.line == line


KEYS = [f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields]
KEYS += [f"optimizer.{key}" for optimizer in OPTIMIZERS.values() for key in optimizer.model_fields]
KEYS += [
    *SECTIONS,
    "extends",
    "seed",
    "optimizer.groups.0",
    "data.train.0",
    "backend.deepspeed.zero_optimization",
]
VALUES = [
    "null",
    "-1",
    "0",
    "3",
    ".nan",
    "1e400",
    "true",
    "x",
    "''",
    "a:b",
    "a.py:b",
    "~nobody/x",
    "[]",
    "[x]",
    "{}",
]
VALUES += [
    "[{}]",
    "[[1]]",
    "{a: 1}",
    "{'': 1}",
    "[{match: a, lr: x}]",
    "[{train: 1}]",
    "deepspeed",
    "demo",
    "factory",
]


@settings(
    max_examples=500,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES)), max_size=3))
def test_any_overrides_are_refused_or_give_a_recipe_that_loads_back(recipe, write, overrides):
    loaded = None
    with contextlib.suppress(InvalidConfig):
        loaded = load_recipe(recipe, [f"{key}={value}" for key, value in overrides])
    assert loaded is None or load_recipe(write(dump_recipe(loaded), "saved.yaml")) == loaded
