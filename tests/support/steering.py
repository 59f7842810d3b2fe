"""A user's schedule and callbacks, and a plain loop that does the same by hand."""

import json
import os
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils.data import default_collate

from tests.support import tasks
from tests.support.oracle import train, weights_of

STEERING = __file__


def rate(step, steps, swell=1.0):
    """It ends so high that the best weights are not the last."""
    return 1 / step if step <= 4 else (swell if step > 8 else 8) * step / steps


def rate_by_rank(step, steps):
    return 0.5 + tasks.rank()


def no_rate(step, steps):
    return None


def stream_with_held_out(split):
    return tasks.stream(split) if split == "train" else tasks.ragged(split)


def never_finite_on_rank_1(model, batch):
    total, count = tasks.token_loss(model, batch)
    return total * (torch.nan if model.training and tasks.rank() == 1 else 1), count


class Smoothed:
    """Keeps state through every kind of event, and logs it from the last rank alone."""

    def __init__(self):
        self.loss, self.evaluations = torch.zeros((), dtype=torch.float64), []

    def on_step(self, run):
        self.loss = 0.5 * self.loss + 0.5 * run.metrics["loss"]
        if run.rank == run.world_size - 1:
            run.log(smoothed=self.loss)

    def on_evaluation(self, run):
        self.evaluations.append(run.metrics["eval_loss"])
        run.log(count=len(self.evaluations), gain=-run.metrics["eval_loss"])

    def state_dict(self):
        return {"loss": self.loss, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.loss, self.evaluations = state["loss"], state["evaluations"]


class Diary:
    def __init__(self):
        self.checkpoints = []

    def note(self, run, *event):
        with (run.output_dir / f"diary-{run.rank}").open("a") as file:
            print(json.dumps([*event, run.step]), file=file)

    def on_start(self, run):
        self.note(run, "start")

    def on_step(self, run):
        self.note(run, "step")

    def on_evaluation(self, run):
        self.note(run, "evaluation")

    def on_checkpoint(self, run):
        self.checkpoints.append(run.step)
        self.note(run, "checkpoint", (run.checkpoint / "manifest.json").exists())

    def on_end(self, run):
        self.note(run, "end", run.finished, (run.output_dir / "final").exists(), self.checkpoints)

    def state_dict(self):
        return self.checkpoints

    def load_state_dict(self, state):
        self.checkpoints = state


def once(event, step, does, marker=None):
    """Acts on the last rank alone. With a `marker` file, only in the first attempt that gets there."""

    def act(self, run):
        if run.step != step or run.rank != run.world_size - 1 or (marker and Path(marker).exists()):
            return
        if marker:
            Path(marker).touch()
        {
            "stop": lambda: run.stop("enough"),
            "raise": lambda: 1 / 0,
            "exit": sys.exit,
            "log": lambda: run.log(lr=1),
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        }[does]()

    return type("Once", (), {event: act})()


def callback(name, **args):
    return {"factory": f"{STEERING}:{name}", "args": args}


@dataclass
class Steered:
    weights: dict = field(default_factory=dict)
    ema: dict = field(default_factory=dict)
    best: dict = field(default_factory=dict)
    best_step: int = 0
    columns: dict = field(default_factory=dict)

    def log(self, **values):
        for key, value in values.items():
            self.columns.setdefault(key, []).append(value)


def steered_loop(recipe):
    """For `AWKWARD` with a ramp, `rate`, `Smoothed`, an average and the best weights."""
    torch.manual_seed(0)
    model, averaged = tasks.Awkward(), tasks.Awkward()
    averaged.load_state_dict(model.state_dict())
    data, held_out = tasks.ragged("train"), default_collate(list(tasks.ragged("eval")))
    matrices = [p for name, p in model.named_parameters() if p.ndim > 1 and name != "tokens.weight"]
    rest = [p for name, p in model.named_parameters() if p.ndim < 2 or name == "tokens.weight"]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": rest, "weight_decay": 0}], weight_decay=0.1
    )
    sizes = [stage["train_batch_size"] for stage in recipe["batch"]["ramp"] for _ in range(stage["steps"])]
    settings, steps = recipe["train"], recipe["train"]["steps"]
    result, batches, place, lowest, waited = Steered(), [], 0, float("inf"), 0
    for size in [*sizes, *[recipe["batch"]["train_batch_size"]] * steps][:steps]:
        batches.append(range(place, min(place + size, len(data))))
        place = batches[-1].stop % len(data)

    def mean_loss(model, batch):
        return torch.div(*tasks.token_loss(model, batch))

    def set_rate(step):
        for group in optimizer.param_groups:
            group["lr"] = recipe["optimizer"]["lr"] * rate(step, steps, **recipe["schedule"]["args"])
        result.log(lr=group["lr"], samples=sum(map(len, batches[:step])))

    def average_and_evaluate(step):
        nonlocal lowest, waited
        for average, weight in zip(averaged.parameters(), model.parameters(), strict=True):
            average.data = settings["ema"] * average.data + (1 - settings["ema"]) * weight.data
        if step % settings["eval_every"] and step != steps:
            return False
        scored = {"eval_loss": model, "eval_ema_loss": averaged}
        scores = {key: mean_loss(each, held_out).item() for key, each in scored.items()}
        result.log(**scores, eval_count=len(result.columns.get("eval_loss", [])) + 1)
        metric, waited = settings["best"].get("metric", "eval_loss"), waited + 1
        if scores[metric] < lowest:
            lowest, waited, result.best_step, result.best = (
                scores[metric],
                0,
                step,
                weights_of(scored[metric]),
            )
        return waited == settings["best"].get("patience")

    def loss_of(indices):
        return mean_loss(model, default_collate([data[index] for index in indices]))

    smoothed, clip = 0.0, settings["max_grad_norm"]
    for loss in train(model, optimizer, batches, steps, loss_of, clip, set_rate, average_and_evaluate).losses:
        result.log(loss=loss, smoothed=(smoothed := 0.5 * smoothed + 0.5 * loss))
    result.weights, result.ema = model.state_dict(), averaged.state_dict()
    return result
