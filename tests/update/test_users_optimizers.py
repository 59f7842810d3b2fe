"""A user's optimizer gives what it gives in one process, on any layout and across a resume on another."""

import re

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.errors import UserError
from shardtrain.update.users.capture import CLASS, Restore
from tests.support import foreign, published
from tests.support.by_hand import FOREIGN, STEPS, by_hand, in_legs, on_network, save_published
from tests.support.forked import Forked
from tests.support.oracle import Expected, largest_gap, share_of_movement
from tests.support.ranks import train_all

GRAFTING = {
    "factory": f"{FOREIGN}:Grafting",
    "args": {"decay": 0.9, "norm": {"import": f"{FOREIGN}:Norm.COLUMNS"}},
}
# A name's factory, options and model, and what the trial is to find.
OURS = {
    "Gossiping": ({}, "network", "tensors"),
    "Blocked": ({"lr": 0.05, "grafting": GRAFTING}, "network", "tensors"),
    "Hoarding": ({}, "network", "model"),
    "Clipping": ({}, "network", "model"),
    "Adapting": ({}, "network", "tensors"),
    "Averaging": ({}, "network", "tensors"),
    "Marked": ({}, "marked_network", "tensors"),
}
PUBLISHED = {
    "torchao.optim.AdamW8bit": ({"lr": 0.003}, "network", "tensors"),
    "bitsandbytes.optim.AdamW8bit": ({"lr": 0.003}, "network", "tensors"),
    "schedulefree.AdamWScheduleFree": ({"lr": 0.003, "eps": 1e-6}, "network", "tensors"),
    "prodigyopt.Prodigy": ({"lr": 1.0, "d0": 1e-3, "eps": 1e-6}, "network", "model"),
    "mup.MuAdamW": ({"lr": 0.003, "eps": 1e-6}, "mup_network", "tensors"),
}
CASES = OURS | (PUBLISHED if published.FOLDER.exists() else {})
EAGER = {"TORCH_COMPILE_DISABLE": "1"}  # torchao would compile its step for each shape, in each process


def reference(name):
    return f"{published.__name__}:{name}" if name in PUBLISHED else f"{FOREIGN}:{name}"


def in_one_process(name, **keywords):
    options, model, _ = OURS[name]
    if "grafting" in options:
        options = options | {"grafting": foreign.Grafting(0.9, foreign.Norm.COLUMNS)}
    return by_hand(lambda model: getattr(foreign, name)(model.parameters(), **options), model, **keywords)


@pytest.fixture(scope="module")
def of_published(tmp_path_factory):
    path = tmp_path_factory.mktemp("published") / "expected.pt"
    status, output = Forked(
        save_published, {n: CASES[n] for n in CASES.keys() - OURS}, path, env=EAGER
    ).finish()
    assert status == 0, output
    return {name: Expected(**fields) for name, fields in torch.load(path).items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run takes two steps on two fsdp ranks, and then two each on three ranks of ZeRO-3 and of ddp."""
    folder, first, second = tmp_path_factory.mktemp("users"), {}, {}
    for name, (options, model, _) in CASES.items():
        content = on_network({"factory": reference(name), "args": options}, model=model)
        first |= in_legs(name, content, folder, [("fsdp", 2)])
        second |= in_legs(name, content, folder, [("zero3", 4), ("ddp", STEPS)])
    flat = on_network({"factory": f"{FOREIGN}:Averaging", "needs": "elements"})
    flat["train"]["best"] = {"metric": "eval_loss"}
    first |= in_legs("flat", flat, folder, [("zero2", 2)])
    second |= in_legs("flat", flat, folder, [("ddp", 3), ("fsdp", STEPS)])
    first["Secretive"] = on_network({"factory": f"{FOREIGN}:Secretive"}, "fsdp")
    first["too-little"] = on_network({"factory": f"{FOREIGN}:Clipping", "needs": "tensors"}, "fsdp")
    first["diloco"] = on_network({"factory": f"{FOREIGN}:Averaging"}, sync={"name": "diloco", "every": 2})
    first["diloco"]["backend"]["replicas"] = 2
    return train_all(folder, 2, first, EAGER) | train_all(folder, 3, second, EAGER)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OURS, *PUBLISHED])
def test_matches_one_process_across_resumes_on_other_layouts(runs, of_published, world, name):
    if name not in CASES:
        pytest.skip("scripts/setup dev installs it")
    run, expected = runs[f"{name}-{STEPS}"], of_published.get(name) or in_one_process(name)
    assert "Resuming after step 4" in run.log
    assert re.search(rf"needs +{CASES[name][2]} \(found by trial", run.log)
    assert largest_gap(run.weights, expected.weights) < 1e-5
    assert share_of_movement(run.weights, expected) < 1e-3
    assert run.column("eval_loss")[-1] == pytest.approx(expected.eval_loss, abs=1e-5)


@pytest.mark.slow
def test_best_and_each_evaluation_have_the_weights_of_eval_mode(runs):
    run = runs[f"flat-{STEPS}"]
    after = [in_one_process("Averaging", steps=steps) for steps in (2, 4, 6)]
    assert run.column("eval_loss") == pytest.approx([each.eval_loss for each in after], abs=1e-5)
    best = min(after, key=lambda each: each.eval_loss)
    assert largest_gap(load_file(run.folder / "best" / "model.safetensors"), best.weights) < 1e-5
    assert largest_gap(run.weights, after[-1].weights) < 1e-5


@pytest.mark.slow
def test_state_that_cannot_be_reached_is_reported_after_the_first_step_and_the_weights_are_written(runs):
    run = runs["Secretive"]
    assert run.log.index("cannot be resumed") < run.log.index("step 2")
    assert (
        largest_gap(run.weights, by_hand(lambda model: foreign.Secretive(model.parameters())).weights) < 1e-5
    )


@pytest.mark.slow
def test_what_would_be_wrong_is_refused(runs):
    assert "Remove the key, or set it to model" in runs["too-little"].error
    assert "evaluated at other weights" in runs["diloco"].error


def test_flat_pieces_are_refused_for_an_optimizer_that_needs_tensors(train_here):
    with pytest.raises(UserError, match="set it to tensors"):
        train_here(on_network({"factory": "torch.optim:Adafactor", "needs": "elements"}))


def test_random_numbers_that_the_trial_did_not_see_end_the_run_and_it_resumes_with_the_whole_model(
    train_here,
):
    train = {"steps": 15, "checkpoint_every": 13}
    with pytest.raises(UserError, match="begun to draw random numbers"):
        train_here(on_network({"factory": f"{FOREIGN}:LateNoise"}, train=train))
    whole = on_network({"factory": f"{FOREIGN}:LateNoise", "needs": "model"}, train=train)
    resumed = train_here(whole)
    assert "Resuming after step 13" in resumed.log
    assert largest_gap(resumed.weights, train_here(whole, "unbroken").weights) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Gossiping", 4 * 8515),
        ("Blocked", 8 * 323),
        (
            "torchao.optim.AdamW8bit",
            2 * (8192 + 4 * 32 + 2 * 1024 + 4 * 323),
        ),  # codes, scales, tables, the rest
    ],
)
def test_the_reported_size_is_that_of_the_memory_which_the_state_holds(runs, name, size):
    if name not in CASES:
        pytest.skip("scripts/setup dev installs it")
    sizes = re.findall(r"rank \d: ([\d.]+) (k?)B", runs[f"{name}-2"].log)
    assert sum(float(number) * (1000 if kilo else 1) for number, kilo in sizes) == pytest.approx(
        size, rel=0.01
    )


def test_a_checkpoint_names_no_class_that_could_be_made_outside_the_optimizers_package():
    restore = Restore({"weight": torch.zeros(1)}, [foreign.__name__])
    assert restore.into(None, {CLASS: "any:Counter", "calls": 2}).calls == 2
    with pytest.raises(LookupError):
        restore.into(None, {CLASS: "subprocess:Popen"})
