"""Layers' norms, options' schedules and skipped steps, each against a loop written by hand."""

import json
from statistics import median

import pytest
import torch

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import UserError
from shardtrain.reporting.report import read_run, render_report
from tests.support.by_hand import FOREIGN, STEPS, by_hand, in_legs, on_network
from tests.support.oracle import largest_gap
from tests.support.ranks import train_all, write_recipe

SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}
SCHEDULED = {
    "name": "adamw",
    "lr": 0.003,
    "eps": 1e-6,
    "schedules": {
        "beta1": {"points": [[2, 0.5], [4, 0.9]]},
        "weight_decay": {"points": [[1, 0], [6, 5]]},
        "eps": {"factory": f"{FOREIGN}:halving"},
    },
    "groups": [{"match": "4.weight", "weight_decay": 1.0, "schedules": {"lr": {"warmup_steps": 4}}}],
}
STUDIED = {
    "norms": on_network(SGD, logging={"norms_every": 2}, train={"steps": STEPS, "max_grad_norm": 0.5}),
    "scheduled": on_network(SCHEDULED, schedule={"name": "linear"}),
    "users": on_network(
        {"factory": "torch.optim:AdamW"} | {k: v for k, v in SCHEDULED.items() if k != "name"},
        schedule={"name": "linear"},
    ),
    "spikes": on_network(SGD, train={"steps": STEPS, "skip_spikes": {"factor": 1.05, "window": 2}}),
    "passed": on_network(SGD, train={"steps": STEPS, "skip_steps": [[1, 1], [3, 4]]}),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("studying"), {}
    for name, content in STUDIED.items():
        cases |= in_legs(name, content, folder, [("fsdp", 2), ("ddp", 4), ("zero2", STEPS)])
    diloco = on_network(SGD, sync={"name": "diloco", "every": 3}, logging={"norms_every": 2})
    diloco["train"] = STUDIED["spikes"]["train"] | {"skip_steps": [[3, 3]]}
    diloco["backend"]["replicas"] = 2
    cases |= in_legs("diloco", diloco, folder, [("ddp", 4), ("ddp", STEPS)]) | {"unbroken": diloco}
    return train_all(folder, 2, cases)


@pytest.mark.slow
def test_layers_norms_are_those_of_the_whole_tensors_on_every_layout(runs):
    expected, before = {}, {}

    def before_step(step, model, _):
        for index in (0, 2, 4):
            before[index] = [p.detach().clone() for p in model[index].parameters()]
            expected.setdefault(f"grad_norm/{index}", []).append(
                norm(p.grad for p in model[index].parameters())
            )
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    def after_step(step, model):
        for index, olds in before.items():
            news = list(model[index].parameters())
            expected.setdefault(f"weight_norm/{index}", []).append(norm(news))
            expected.setdefault(f"update_norm/{index}", []).append(norm(map(torch.sub, news, olds)))

    by_hand(sgd, before_step=before_step, after_step=after_step)
    run = runs[f"norms-{STEPS}"]
    for key, values in expected.items():
        assert run.column(key) == pytest.approx(values[1::2], rel=1e-5), key
    steps = [json.loads(line)["step"] for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert steps == sorted(steps)
    page = render_report([read_run(run.folder)])
    assert all(f"{kind} norm of each layer" in page for kind in ("Weight", "Gradient", "Update"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scheduled", "users"])
def test_options_follow_their_schedules_and_a_group_its_own(runs, name):
    def make(model):
        groups = [[model[0].weight, model[2].weight], [model[4].weight], [model[i].bias for i in (0, 2, 4)]]
        return torch.optim.AdamW([{"params": group} for group in groups])

    def before_step(step, model, optimizer):
        rates = [1 - (step - 1) / 6, min(1, step / 4), 1 - (step - 1) / 6]
        for group, rate, decay in zip(optimizer.param_groups, rates, (step - 1, 1, 0), strict=True):
            betas = [0.5, 0.5, 0.7, 0.9, 0.9, 0.9][step - 1], 0.999
            group.update(lr=0.003 * rate, weight_decay=decay, betas=betas, eps=1e-6 / 2 ** (step // 3))

    run = runs[f"{name}-{STEPS}"]
    assert largest_gap(run.weights, by_hand(make, before_step=before_step).weights) < 1e-5
    assert run.column("optimizer/weight_decay") == pytest.approx([0, 1, 2, 3, 4, 5])


@pytest.mark.slow
def test_the_same_spikes_are_skipped_on_every_layout_and_across_resumes(runs):
    norms, skipped = [], []

    def is_spike(step, model, _):
        norms.append(norm(p.grad for p in model.parameters()))
        if step > 2 and norms[-1] > 1.05 * median(norms[-3:-1]):
            skipped.append(step)
        return step in skipped

    run = runs[f"spikes-{STEPS}"]
    assert largest_gap(run.weights, by_hand(sgd, before_step=is_spike).weights) < 1e-5
    assert {3, 5} & set(skipped)  # right after a resume
    assert len(run.column("spike")) == len(skipped) < 4


@pytest.mark.slow
def test_chosen_steps_pass_over_their_data(runs):
    expected = by_hand(sgd, before_step=lambda step, *_: step in (1, 3, 4))
    assert largest_gap(runs[f"passed-{STEPS}"].weights, expected.weights) < 1e-5
    assert [loss is None for loss in runs[f"passed-{STEPS}"].column("loss")] == [1, 0, 1, 1, 0, 0]


@pytest.mark.slow
def test_replicas_keep_their_own_recent_norms_and_sync_on_a_step_that_is_passed_over(runs):
    run, unbroken = runs[f"diloco-{STEPS}"], runs["unbroken"]
    assert largest_gap(run.weights, unbroken.weights) == 0
    assert run.column("skipped_replicas") + run.column("skipped")[1:]
    assert run.column("update_norm/0") == unbroken.column("update_norm/0") != []


def test_a_run_goes_back_to_a_checkpoint_to_pass_over_data_that_it_has_trained_on(train_here):
    train = {"steps": STEPS, "checkpoint_every": 2}
    folder = train_here(on_network(SGD, train=train)).folder
    again = on_network(SGD, train=train | {"skip_steps": [[3, 4]]})
    with pytest.raises(UserError, match="has trained on step 3 already"):
        train_here(again)
    run = train_here(again, resume=str(folder / "checkpoints" / "step-00000002"))
    assert largest_gap(run.weights, by_hand(sgd, before_step=lambda step, *_: step in (3, 4)).weights) < 1e-5


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"schedules": {"momentum": {"name": "linear"}}}, "no such option"),
        ({"schedules": {"betas": {"name": "linear"}}}, "such as beta1"),
        ({"schedules": {"beta2": {"points": [[1, 1.5]]}}}, "1.5 is no value for beta2"),
        ({"schedules": {"weight_decay": {"name": "cosine"}}}, "which is 0"),
        ({"schedules": {"eps": {"points": [[3, 1], [2, 1]]}}}, "must rise"),
        ({"schedules": {"lr": {"name": "linear"}}}, "the section `schedule`"),
        ({"groups": [{"match": "*", "schedules": {"amsgrad": {}}}]}, "only a number"),
        ({"name": "soap", "schedules": {"max_preconditioner_dim": {}}}, "cannot change"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_as_the_recipe_is_read(tmp_path, optimizer, message):
    with pytest.raises(UserError, match=message):
        plan_recipe(write_recipe(tmp_path, on_network(optimizer)), [], detect_ranks(1))


def test_a_schedule_that_a_users_optimizer_would_not_see_is_refused(train_here):
    with pytest.raises(UserError, match="keeps no number decay"):
        train_here(on_network({"factory": f"{FOREIGN}:Marked", "schedules": {"decay": {"name": "linear"}}}))
