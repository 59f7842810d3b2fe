"""A ramp, an average, a user's schedule, callbacks and the best weights, against a plain loop."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from shardtrain.errors import UserError
from shardtrain.training.hooks import best
from tests.support.oracle import largest_gap, plain_loop
from tests.support.ranks import BACKENDS, TASKS, Run, recipe, shardtrain, train_all, write_recipe
from tests.support.steering import STEERING, callback, steered_loop

STEERED = recipe(
    batch={"micro_batch_size": 2, "uneven": True}
    | {"ramp": [{"steps": 2, "train_batch_size": 5}, {"steps": 3, "train_batch_size": 8}]},
    schedule={"factory": f"{STEERING}:rate", "args": {"swell": 60.0}},
    train={"steps": 14, "eval_every": 1, "ema": 0.8, "best": {"patience": 2}, "keep_checkpoints": 1},
    callbacks=[callback("Smoothed")],
)


@pytest.fixture(scope="module")
def expected():
    result = steered_loop(STEERED)
    assert 5 < result.best_step < len(result.columns["loss"]) < 14  # or these tests would show little
    return result


def assert_steered(run, expected):
    assert largest_gap(run.weights, expected.weights) <= 1e-5
    for folder, weights in ("ema", expected.ema), ("best", expected.best):
        assert largest_gap(load_file(run.folder / folder / "model.safetensors"), weights) <= 1e-5, folder
    for key, values in expected.columns.items():
        assert run.column(key) == pytest.approx(values, rel=1e-5), key
    assert json.loads((run.folder / "best.json").read_text())["step"] == expected.best_step


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run.folder / "checkpoints").iterdir())


def one_callback(event, step, does, **sections):
    return recipe(callbacks=[callback("once", event=event, step=step, does=does)], **sections)


ONE_REPLICA_IS_BAD = one_callback(
    "on_step",
    1,
    "stop",
    model={"loss": f"{STEERING}:never_finite_on_rank_1"},
    sync={"name": "diloco", "every": 2},
)
# Where the first launch stops (in the ramp, at its end, and after it), and the backends of both.
MOVES = [(1, "ddp", "zero3"), (2, "zero3", "fsdp"), (5, "fsdp", "zero1"), (7, "zero2", "ddp")]


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steered")
    stream = {"factory": f"{TASKS}:stream"}
    begun = {
        source: recipe(STEERED, backend=BACKENDS[source], options={"stop_after": step})
        for step, source, _ in MOVES
    }
    begun["stream"] = recipe(STEERED, data=stream, train={"best": None}, options={"stop_after": 3})
    assert [run.error for run in train_all(folder, 3, begun).values()] == [None] * len(begun)
    return train_all(
        folder,
        2,
        {source: recipe(STEERED, backend=BACKENDS[target]) for _, source, target in MOVES}
        | {"stream": recipe(STEERED, data=stream, train={"best": None}, backend=BACKENDS["zero2"])}
        | {
            does: one_callback("on_step", 2, does, backend=BACKENDS["fsdp"])
            for does in ("stop", "raise", "exit")
        }
        | {"bad-replica": recipe(ONE_REPLICA_IS_BAD, backend={"replicas": 2})}
        | {"by-rank": recipe(schedule={"factory": f"{STEERING}:rate_by_rank"}, backend=BACKENDS["fsdp"])},
    )


@pytest.mark.slow
@pytest.mark.parametrize(("step", "source", "target"), MOVES)
def test_stopped_on_three_ranks_and_resumed_on_another_backend(moved, expected, step, source, target):
    assert f"Resuming after step {step}" in moved[source].log
    assert_steered(moved[source], expected)
    assert saved_steps(moved[source]) == [expected.best_step, len(expected.columns["loss"])]


@pytest.mark.slow
def test_a_stream_ramps_as_a_dataset_does(moved, expected):
    steps = len(expected.columns["loss"])
    for key in ("samples", "loss"):
        assert moved["stream"].column(key)[:steps] == pytest.approx(expected.columns[key], rel=1e-5)


@pytest.mark.slow
def test_what_a_callback_does_on_one_rank_reaches_all(moved):
    assert largest_gap(moved["stop"].weights, plain_loop(recipe(train={"steps": 2})).weights) <= 1e-5
    assert "callbacks.0" in moved["raise"].error and "ZeroDivisionError" in moved["raise"].error
    assert "call run.stop()" in moved["exit"].error


@pytest.mark.slow
def test_one_replicas_skipped_steps_do_not_fail_a_run_that_ends_early(moved):
    assert moved["bad-replica"].weights and moved["bad-replica"].column("skipped_replicas") == [1, 1]


@pytest.mark.slow
def test_all_ranks_take_the_first_ones_rate(moved):
    halved = plain_loop(recipe(optimizer={"name": "adamw", "lr": 0.005, "weight_decay": 0.1}))
    assert largest_gap(moved["by-rank"].weights, halved.weights) <= 1e-5


@pytest.mark.slow
def test_a_killed_run_comes_to_the_same_end(tmp_path, expected, warm):
    kills = [("on_checkpoint", expected.best_step), ("on_evaluation", expected.best_step + 2)]
    killers = [callback("once", event=e, step=s, does="kill", marker=str(tmp_path / e)) for e, s in kills]
    path = write_recipe(tmp_path, STEERED | {"callbacks": [*STEERED["callbacks"], *killers]})
    layouts = ["backend.name=fsdp", "--nproc=2"], [], []
    statuses = [shardtrain("run", path, *layout, env=warm)[0] for layout in layouts]
    assert [status == 0 for status in statuses] == [False, False, True]
    assert_steered(Run(tmp_path / "run"), expected)


@pytest.mark.parametrize("every", [None, 1])
def test_a_run_that_stopped_early_stays_finished_until_the_rule_changes(train_here, expected, every):
    content = recipe(STEERED, train={"checkpoint_every": every})
    assert_steered(first := train_here(content), expected)
    before = sorted(first.folder.rglob("*")), (first.folder / "metrics.jsonl").read_text()
    assert "This run stopped early" in train_here(content).log
    assert (sorted(first.folder.rglob("*")), (first.folder / "metrics.jsonl").read_text()) == before

    patient = recipe(content, train={"best": {"patience": 3}})
    assert_steered(train_here(patient), steered_loop(patient))


@pytest.mark.parametrize("event", ["on_step", "on_checkpoint", "on_evaluation"])
def test_a_callbacks_stop_holds_even_if_it_would_not_ask_again(train_here, tmp_path, event):
    once = callback("once", event=event, step=2, does="stop", marker=str(tmp_path / "asked"))
    content = recipe(callbacks=[once], train={"eval_every": 1, "checkpoint_every": 1})
    for _ in range(2):
        run = train_here(content)
        assert run.column("step") == [1, 2] and len(run.column("eval_loss")) == 2 and run.weights
    assert not list(run.folder.glob("earlier-*"))


@pytest.mark.parametrize(("name", "offload"), [("ddp", "optimizer"), ("fsdp", "optimizer"), ("fsdp", "all")])
def test_offloaded_weights_are_averaged_alike(train_here, name, offload):
    content = recipe(STEERED, backend={"name": name, "offload": offload}, train={"steps": 2})
    assert_steered(train_here(content), steered_loop(content))


def test_the_best_of_the_averaged_weights_are_averaged_ones(train_here):
    content = recipe(STEERED, train={"steps": 7, "eval_every": 2, "best": {"metric": "eval_ema_loss"}})
    assert_steered(train_here(content), steered_loop(content))


def test_the_best_by_a_callbacks_metric_leaves_no_checkpoints_of_earlier_bests(train_here, expected):
    highest = {"metric": "eval_gain", "mode": "max", "patience": 2}
    assert_steered(
        run := train_here(recipe(STEERED, train={"best": highest, "keep_checkpoints": None})), expected
    )
    assert saved_steps(run) == [expected.best_step, len(expected.columns["loss"])]


def test_best_is_written_again_after_a_failure_in_writing_it(train_here, expected, monkeypatch):
    def fail(path, note):
        if note["step"] == expected.best_step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(best, "write_note", fail)
        train_here(STEERED)
    assert_steered(train_here(STEERED), expected)


def test_the_best_so_far_follows_a_resume_into_another_folder(train_here, expected):
    first = train_here(STEERED, stop_after=expected.best_step + 1)
    second = train_here(STEERED, "second", resume=str(first.folder))
    assert largest_gap(load_file(second.folder / "best" / "model.safetensors"), expected.best) <= 1e-5


def test_a_search_that_is_taken_up_again_keeps_the_earlier_best(train_here, expected):
    content = recipe(STEERED, train={"best": {}})
    train_here(content, stop_after=expected.best_step)
    train_here(recipe(content, train={"best": None}), stop_after=expected.best_step + 1)
    run = train_here(content, stop_after=expected.best_step + 2)
    assert largest_gap(load_file(run.folder / "earlier-1/best/model.safetensors"), expected.best) <= 1e-5


def test_scores_on_other_held_out_data_are_not_compared(train_here, tmp_path):
    def scored_on(text, steps):
        (held_out := tmp_path / "held-out.txt").write_text(text * 20)
        data = {"format": "text", "train": STEERING, "eval": str(held_out), "seq_len": 8}
        content = {"model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}}, "data": data}
        content |= {"batch": {"train_batch_size": 8}, "optimizer": {"lr": 0.05}}
        run = train_here(content | {"train": {"steps": steps, "best": {}}})
        return run, json.loads((run.folder / "best.json").read_text())

    easy = scored_on("    ", steps=2)[1]
    run, hard = scored_on("~^|@", steps=3)
    assert hard["step"] == 3 and hard["value"] > easy["value"]
    assert json.loads((run.folder / "earlier-2/best.json").read_text()) == easy
    assert scored_on("~^|@", steps=3)[1] == hard


def test_the_end_of_a_stream_is_no_early_stop(train_here):
    train = {"steps": None, "epochs": 1, "eval_every": 2, "best": {"patience": 1}}
    content = recipe(data={"factory": f"{STEERING}:stream_with_held_out"}, optimizer={"lr": 0.0}, train=train)
    assert "Stopping early" not in train_here(content).log
    assert train_here(recipe(content, train={"epochs": 2})).column("step") == [1, 2, 3, 4]


def test_starting_again_sets_the_earlier_results_aside(train_here):
    train_here(STEERED)
    run = train_here(recipe(), resume="never")
    names = {"best", "best.json", "ema", "early_stop.json"}
    assert names <= {path.name for path in (run.folder / "earlier-1").iterdir()}
    assert not names & {path.name for path in run.folder.iterdir()}


def test_the_resolved_recipe_runs_again_as_it_is(train_here, expected):
    first = train_here(STEERED, stop_after=1)
    resolved = yaml.safe_load((first.folder / "recipe.yaml").read_text())
    shutil.rmtree(first.folder)
    assert_steered(train_here(resolved), expected)


def test_a_callback_hears_of_each_event_and_a_resume_repeats_what_followed_the_save(train_here):
    content = recipe(
        callbacks=[callback("Diary")], train={"steps": 3, "eval_every": 2, "checkpoint_every": 2}
    )
    train_here(content, stop_after=1)
    train_here(content, stop_after=2)
    diary = [json.loads(line) for line in (train_here(content).folder / "diary-0").read_text().splitlines()]
    assert diary == [
        *(["start", 0], ["step", 1], ["checkpoint", True, 1], ["end", False, False, [1], 1]),
        *(
            ["start", 1],
            ["step", 2],
            ["checkpoint", True, 2],
            ["evaluation", 2],
            ["end", False, False, [2], 2],
        ),
        *(["start", 2], ["checkpoint", True, 2], ["evaluation", 2]),
        *(["step", 3], ["checkpoint", True, 3], ["evaluation", 3], ["end", True, True, [2, 3], 3]),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (one_callback("on_step_end", 1, "stop"), "on_step_end would never be called"),
        (one_callback("after_step", 1, "stop"), "has no method on_start"),
        (one_callback("on_start", 0, "stop"), "on_start cannot stop"),
        (one_callback("on_step", 1, "log"), "logs lr, a name that is taken"),
        (one_callback("on_start", 0, "log"), "no line to add metrics to"),
        (recipe(schedule={"factory": f"{STEERING}:no_rate"}), "returned None for step 1"),
        (recipe(train={"best": {"metric": "eval_f1", "mode": "max"}}), "no eval_f1. Choose from eval_loss"),
        (recipe(train={"best": {}}, data={"factory": f"{TASKS}:stream"}), "no held-out data"),
    ],
)
def test_what_cannot_be_honoured_is_named(train_here, content, message):
    with pytest.raises(UserError, match=message):
        train_here(content)


@pytest.mark.parametrize(
    "change", [{"train": {"ema": 0.5}}, {"batch": {"ramp": []}}, {"schedule": {"args": {"swell": 2.0}}}]
)
def test_a_change_that_alters_the_result_needs_allowing(train_here, change):
    train_here(STEERED, stop_after=1)
    with pytest.raises(UserError, match=f"{next(iter(change))}.* -> "):
        train_here(recipe(STEERED, **change))
    run = train_here(recipe(STEERED, **change), allow_changes=True, stop_after=2)
    assert run.column("samples") == [5, 17 if "batch" in change else 10]


def test_an_average_that_is_added_later_starts_at_the_checkpoint(train_here):
    before = train_here(recipe(train={"steps": 2})).weights
    run = train_here(recipe(train={"steps": 3, "ema": 0.75}), allow_changes=True)
    average = {name: torch.lerp(before[name], weight, 0.25) for name, weight in run.weights.items()}
    assert largest_gap(load_file(run.folder / "ema" / "model.safetensors"), average) <= 1e-6


@pytest.mark.slow
def test_export_writes_the_average_of_a_stopped_run(train_here, tmp_path, warm):
    content = recipe(STEERED, train={"steps": 3})
    run = train_here(recipe(content, train={"steps": 4}), stop_after=3)
    assert shardtrain("export", run.folder, tmp_path / "out", "--ema", env=warm)[0] == 0
    assert largest_gap(load_file(tmp_path / "out" / "model.safetensors"), steered_loop(content).ema) <= 1e-5
