"""Each task, DiLoCo and what steers a run, on two ranks of the pretend device, beside loops on the CPU."""

import json
import re

import pytest

pytest.importorskip("transformers")

from tests.diloco.simulation import Simulation
from tests.diloco.test_runs import COMPRESSED, MUON
from tests.pretend_cuda import pretend_environment
from tests.support import frozen
from tests.support.fork_server import ENGINES
from tests.support.forked import Forked, command_line
from tests.support.oracle import assert_matches, largest_gap, share_of_movement
from tests.support.ranks import BACKENDS, recipe, train_all
from tests.support.rollouts import SIZES
from tests.support.steering import steered_loop
from tests.tasks.test_heads import multi_label, tagging
from tests.tasks.test_supervised import images, masked_lm, seq2seq, texts
from tests.training.test_steering import STEERED, assert_steered

pytestmark = pytest.mark.slow

SUPERVISED = (texts, images, masked_lm, seq2seq, tagging, multi_label)
TASKS = {
    "texts": "fsdp",
    "images": "zero2",
    "masked_lm": "zero3",
    "seq2seq": "ddp",
    "dpo": "fsdp",
    "distill": "zero3",
}
HEADS = {"tagging": "fsdp", "multi_label": "ddp"}
ENGINE_OF = TASKS | HEADS | {"diloco": "fsdp", "steered": "zero1"}
ON_PREFERENCES = {"orpo": {"loss_type": "orpo"}, "reward_model": {"name": "reward_model"}}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each one's recipe, and what it must come to."""
    made = {kind.__name__: kind(tmp_path_factory.mktemp(kind.__name__)) for kind in SUPERVISED}
    with_frozen = frozen.base_recipes(tmp_path_factory.mktemp("frozen"))
    return (
        {name: (case.recipe, case.expected()[0]) for name, case in made.items()}
        | {name: (content, frozen.plain_loop(content)[0]) for name, content in with_frozen.items()}
        | {"diloco": (MUON, Simulation(MUON).train(7).expected), "steered": (STEERED, steered_loop(STEERED))}
    )


def on_preferences(cases, name):
    model = {"architecture": "llama", "args": SIZES}
    return cases["dpo"][0] | {"model": model, "task": ON_PREFERENCES[name]}


def on_device(content, engine, precision="fp32"):
    return recipe(content, backend=BACKENDS[engine] | {"precision": precision}, data={"workers": 0})


@pytest.fixture(scope="module")
def runs(cases, tmp_path_factory):
    recipes = {name: on_device(cases[name][0], engine) for name, engine in ENGINE_OF.items()}
    recipes |= {f"{name}-bf16": on_device(cases[name][0], "fsdp", "bf16") for name in TASKS}
    recipes |= {f"compressed-{engine}": on_device(COMPRESSED, engine) for engine in ("ddp", "zero3")}
    recipes |= {name: on_device(on_preferences(cases, name), "fsdp") for name in ON_PREFERENCES}
    runs = train_all(tmp_path_factory.mktemp("runs"), 2, recipes, env=pretend_environment())
    for name, run in runs.items():
        assert re.search(r"^device.*cuda", run.log, re.MULTILINE), (name, run.error)
    return runs


@pytest.mark.parametrize("name", [*TASKS, *HEADS, "diloco"])
def test_it_matches_a_plain_loop(cases, runs, name):
    assert_matches(runs[name], cases[name][1])


@pytest.mark.parametrize("name", TASKS)
def test_bf16_stays_within_its_rounding(cases, runs, name):
    assert 1e-5 < share_of_movement(runs[f"{name}-bf16"].weights, cases[name][1]) < 0.1


@pytest.mark.parametrize("name", ON_PREFERENCES)
def test_it_matches_its_run_on_the_cpu(cases, runs, train_here, name):
    expected = train_here(on_preferences(cases, name))
    assert largest_gap(runs[name].weights, expected.weights) < 1e-5
    assert runs[name].column("eval_loss") == pytest.approx(expected.column("eval_loss"), abs=1e-5)


def test_a_steered_run_matches_a_plain_loop(cases, runs):
    assert_steered(runs["steered"], cases["steered"][1])


def test_compressed_syncs_do_not_depend_on_the_engine(runs):
    assert largest_gap(runs["compressed-ddp"].weights, runs["compressed-zero3"].weights) < 1e-5


def printed(*arguments, env):
    status, output = Forked(command_line, *arguments, env=env, preload=ENGINES).finish()
    assert status == 0, output
    return output


def test_eval_gives_the_runs_figure(runs):
    run = runs["texts"]
    output = printed(
        "eval", run.folder.with_suffix(".yaml"), "--nproc=1", "--json", env=pretend_environment()
    )
    (line,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert line["eval_loss"] == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_generate_writes_what_it_does_on_the_cpu(runs):
    command = ("generate", runs["distill"].folder, "1: no?", "--max-new-tokens=8")
    assert printed(*command, env=pretend_environment()) == printed(*command, env={})
