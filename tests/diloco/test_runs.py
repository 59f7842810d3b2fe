"""DiLoCo on real ranks: the result depends on the number of replicas, and on nothing else in the layout."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.checkpoint.reader import Checkpoint
from tests.diloco.simulation import Simulation
from tests.support import tasks
from tests.support.oracle import assert_matches, largest_gap, plain_loop
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

pytestmark = pytest.mark.slow

CODE = str(Path(__file__).with_name("user_code.py"))
# Syncs after steps 3 and 6, and after the last.
ORDINARY = recipe(train={"steps": 7}, batch={"micro_batch_size": 3})
DILOCO = recipe(ORDINARY, sync={"name": "diloco", "every": 3}, backend={"replicas": 2})
MUON = recipe(DILOCO, optimizer={"name": "muon", "lr": 0.01}, sync={"momentum": 0, "offload": True})
COMPRESSED = recipe(DILOCO, sync={"compression_bits": 2})
NO_DECAY = recipe(DILOCO, optimizer={"name": "adamw", "lr": 0.01})
# All that otherwise makes the ranks talk in a step.
TALKATIVE = recipe(
    DILOCO,
    model={"args": {"batch_norm": True}, "loss": f"{CODE}:loss_with_metric"},
    data={"factory": f"{TASKS}:stream"},
    optimizer={"factory": "torch.optim:RMSprop", "lr": 0.01},
    schedule={"factory": f"{CODE}:full_rate"},
    sync={"every": 4},
    train={"steps": 4, "checkpoint_every": 4},
    callbacks=[{"factory": f"{CODE}:HoldUp", "args": {"every": 4}}],
)


def paused(content, step=4):
    return content | {"options": {"stop_after": step}}


def ruined(case, **args):
    optimizer = {"factory": f"{CODE}:Ruined", "lr": 0.01, "needs": "elements", "args": {"case": case, **args}}
    return recipe(DILOCO, optimizer=optimizer)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    four, two = tmp_path_factory.mktemp("four"), tmp_path_factory.mktemp("two")

    def resumed(content, name, folder=four, **options):
        return content | {"output_dir": str(folder / name), "options": options}

    def branched(content, name, step=4, **options):
        return content | {"options": {"resume": str(four / name / f"checkpoints/step-{step:08d}")} | options}

    on_four = {}
    for label, backend in BACKENDS.items():
        on_four[f"{label}-paused"] = paused(recipe(DILOCO, backend=backend))
        on_four[label] = resumed(recipe(DILOCO, backend=backend), f"{label}-paused")
    fsdp, zero2 = BACKENDS["fsdp"], BACKENDS["zero2"]
    on_four |= {
        "unbroken": recipe(DILOCO, backend=fsdp, train={"eval_every": 1, "checkpoint_every": 2, "ema": 0.5}),
        "muon-paused": paused(recipe(MUON, backend=zero2)),
        "muon": resumed(recipe(MUON, backend=fsdp), "muon-paused"),
        "compressed-ddp": COMPRESSED,
        "compressed-paused": paused(recipe(COMPRESSED, backend=fsdp)),
        "four-replicas": branched(recipe(DILOCO, backend={"replicas": 4}), "fsdp-paused", allow_changes=True),
        "held-up": recipe(TALKATIVE, backend=fsdp),
        "ruined-shard": recipe(ruined("shard", at=2), backend=fsdp),
    }
    stop = [{"factory": f"{CODE}:HoldUp", "args": {"every": 3, "then_signal": True}}]
    on_two = {
        "other-layout": branched(DILOCO, "zero3-paused"),
        "compressed": COMPRESSED,
        "compressed-resumed": branched(COMPRESSED, "compressed-paused"),
        "held-up-alone": TALKATIVE,
        "signalled": recipe(DILOCO, sync={"every": 7}, callbacks=[{"factory": f"{CODE}:Signal"}]),
        "after-signal": resumed(recipe(DILOCO, sync={"every": 7}), "signalled", two),
        "signalled-behind": recipe(DILOCO, callbacks=stop),
        "ended-early": recipe(DILOCO, train={"steps": 20}, callbacks=[{"factory": f"{CODE}:Enough"}]),
        "ruined-paused": paused(ruined("paused", at=2), 2),
        "ruined-resumed": resumed(ruined("paused", at=2), "ruined-paused", two),
        "always-ruined": recipe(ruined("always"), sync={"every": 1}),
        "all-ruined": ruined("all", at=2, everywhere=True),
        "leaving-unasked": branched(ORDINARY, "fsdp-paused"),
        "leaving": branched(ORDINARY, "fsdp-paused", allow_changes=True),
        "ordinary": paused(ORDINARY),
        "entering": resumed(DILOCO, "ordinary", two, allow_changes=True),
        "no-step-left": branched(recipe(DILOCO, train={"steps": 4}), "fsdp-paused"),
        "sharded-stream": recipe(DILOCO, data={"factory": f"{TASKS}:stream", "args": {"lengths": [9, 9]}}),
    }
    return train_all(four, 4, on_four) | train_all(two, 2, on_two)


@pytest.mark.parametrize("case", [*BACKENDS, "unbroken", "other-layout"])
def test_matches_the_simulation_across_a_resume_between_syncs(runs, case):
    expected = Simulation(DILOCO).train(7).expected
    if case == "other-layout":  # its folder has only the steps that it took
        expected.losses, expected.grad_norms = expected.losses[4:], expected.grad_norms[4:]
    assert_matches(runs[case], expected)


def test_the_comparison_tells_diloco_from_its_neighbours(runs):
    for wrong in (plain_loop(ORDINARY), Simulation(DILOCO, 3).train(7).expected):
        assert largest_gap(runs["ddp"].weights, wrong.weights) > 1e-3


def test_a_resume_evaluations_and_checkpoints_change_no_bit(runs):
    assert largest_gap(runs["fsdp"].weights, runs["unbroken"].weights) == 0
    assert runs["fsdp"].column("step") == runs["unbroken"].column("step") == [1, 2, 3, 4, 5, 6, 7]


def test_muon_inside_with_shared_weights_on_the_host_and_no_momentum(runs):
    assert_matches(runs["muon"], Simulation(MUON).train(7).expected)


def test_evaluations_checkpoints_and_the_average_have_the_shared_weights(runs):
    run, simulation, losses = runs["unbroken"], Simulation(DILOCO), []
    average = dict(simulation.expected.initial)
    for step in range(1, 8):
        losses.append(simulation.train(step).held_out_loss())
        average = {name: (average[name] + w) / 2 for name, w in simulation.expected.weights.items()}
        if step == 4:
            saved = Checkpoint(run.folder / "checkpoints/step-00000004").read_weight("conv.weight")
            torch.testing.assert_close(saved, simulation.expected.weights["conv.weight"])
    assert run.column("eval_loss") == pytest.approx(losses, rel=1e-5)
    assert largest_gap(load_file(run.folder / "ema/model.safetensors"), average) < 1e-5


def test_sync_bytes_is_what_a_replica_sends(runs):
    dense = 4 * sum(p.numel() for p in tasks.Awkward().parameters() if p.requires_grad)
    assert runs["fsdp"].column("sync_bytes") == [0, 0, dense, 0, 0, dense, dense]
    assert dense / 16 < runs["compressed"].column("sync_bytes")[2] < dense / 10


@pytest.mark.parametrize("case", ["compressed-ddp", "compressed-resumed"])
def test_compression_does_not_depend_on_the_layout_or_a_resume(runs, case):
    assert largest_gap(runs[case].weights, runs["compressed"].weights) < 1e-5
    assert largest_gap(runs[case].weights, runs["ddp"].weights) > 1e-3


@pytest.mark.parametrize("case", ["held-up", "held-up-alone"])
def test_a_replica_reaches_the_sync_while_another_is_held_in_its_first_step(runs, case):
    run = runs[case]
    assert run.error is None
    assert Path(f"{run.folder}-arrived").exists()
    assert run.column("doubled") == pytest.approx([2 * loss for loss in run.column("loss")])
    assert run.column("samples") == [12, 24, 29, 41]


def test_a_signal_to_one_replica_stops_all_at_one_step_before_the_sync(runs):
    assert re.search("Stopped after step [234] ", runs["signalled"].log)
    assert_matches(runs["after-signal"], Simulation(recipe(DILOCO, sync={"every": 7})).train(7).expected)


def test_a_stopped_replica_catches_up_with_one_that_waits_at_a_sync(runs):
    assert "Stopped after step 3" in runs["signalled-behind"].log


def test_one_replicas_callback_ends_the_run_at_the_next_sync(runs):
    assert_matches(runs["ended-early"], Simulation(DILOCO).train(6).expected)


@pytest.mark.parametrize("case", ["ruined-shard", "ruined-resumed"])
def test_a_replica_that_is_not_finite_is_left_out_and_starts_again(runs, case):
    simulation = Simulation(NO_DECAY).train(3, syncs=False)
    simulation.sync(counted=slice(1))
    simulation.replicas[1] = simulation.new_replica()
    assert largest_gap(runs[case].weights, simulation.train(7).expected.weights) < 1e-5
    assert "Replica 1 has weights that are not finite" in runs[case].log
    assert runs[case].column("skipped_replicas") == [1]
    assert None not in runs[case].column("loss")


def test_a_run_does_not_end_well_without_its_replicas(runs):
    assert "Replica 1 was left out of 5 syncs" in runs["always-ruined"].error
    assert "no replica is fit" in runs["all-ruined"].error
    assert runs["all-ruined"].column("step") == [1, 2, 3]


def test_other_replicas_start_from_the_mean_and_say_so(runs):
    expected = Simulation(DILOCO).train(4).regroup(4).train(7).expected
    assert largest_gap(runs["four-replicas"].weights, expected.weights) < 1e-5
    assert "had 2 replicas and now has 4. Each starts from the mean" in runs["four-replicas"].log


def test_leaving_diloco_keeps_the_steps_since_the_last_sync(runs):
    assert "sync.name: diloco -> None" in runs["leaving-unasked"].error
    [(model, _)] = Simulation(DILOCO).train(4).regroup(1).train(7, syncs=False).replicas
    assert largest_gap(runs["leaving"].weights, model.state_dict()) < 1e-5
    assert "Leaving DiLoCo" in runs["leaving"].log


def test_entering_diloco_keeps_the_weights_and_the_optimizer(runs):
    simulation = Simulation(DILOCO, 1).train(4, syncs=False)
    simulation.shared.load_state_dict(simulation.replicas[0][0].state_dict())
    assert_matches(runs["entering"], simulation.regroup(2).train(7).expected)


def test_what_cannot_end_with_a_sync_or_go_without_waiting_is_refused(runs):
    assert "lies between two syncs" in runs["no-step-left"].error
    assert "data.already_sharded" in runs["sharded-stream"].error


def test_a_checkpoint_at_a_sync_has_the_weights_once(runs):
    def sections(step):
        return json.loads((runs["unbroken"].folder / f"checkpoints/step-{step:08d}/index.json").read_text())

    assert sections(4).keys() - sections(6).keys() == {"own-weight"}
