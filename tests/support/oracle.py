"""A plain PyTorch loop for the tests' recipes. It shares only the optimizer classes with the trainer."""

import importlib
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.data import default_collate

from shardtrain import optim
from tests.support import tasks

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "shampoo": optim.Shampoo,
    "soap": optim.SOAP,
    "muon": optim.Muon,
}


@dataclass
class Expected:
    initial: dict
    weights: dict = field(default_factory=dict)
    losses: list = field(default_factory=list)
    grad_norms: list = field(default_factory=list)
    eval_loss: float | None = None


def train(model, optimizer, batches, steps, mean_loss, clip=None, before_step=None, after_step=None):
    """The suite's one loop. `batches` repeat, and `mean_loss(batch)` is what a step minimises.

    Both hooks get the step, from 1. True from the first skips the update, and from the second ends the loop.
    """
    expected = Expected(weights_of(model))
    for step in range(1, steps + 1):
        model.zero_grad()
        (loss := mean_loss(batches[(step - 1) % len(batches)])).backward()
        expected.losses.append(loss.item())
        expected.grad_norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item())
        if before_step and before_step(step):
            continue
        optimizer.step()
        if after_step and after_step(step):
            break
    expected.weights = model.state_dict()
    return expected


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def in_batches(samples, size):
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def _named(reference):
    location, name = reference.rsplit(":", 1)
    return getattr(tasks if location.endswith(".py") else importlib.import_module(location), name)


def _optimizer(model, section):
    options = {
        key: value for key, value in section.items() if key not in ("name", "factory", "needs", "args")
    }
    if "factory" in section:
        return _named(section["factory"])(model.parameters(), **options, **section.get("args", {}))
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    matrices = [p for p in model.parameters() if p.ndim > 1 and id(p) not in embeddings]
    rest = {"params": [p for p in model.parameters() if p.ndim < 2 or id(p) in embeddings], "weight_decay": 0}
    if section["name"] == "muon":
        rest["use_muon"] = False
        options.setdefault("ns_precision", "fp32")
    return OPTIMIZERS[section["name"]]([{"params": matrices}, rest], **{"weight_decay": 0.0} | options)


def _mean_loss(loss, model, samples, together):
    """Of samples that go through the model `together` at a time."""
    total = count = 0
    for first in range(0, len(samples), together):
        result = loss(model, default_collate(chunk := samples[first : first + together]))
        part, units = result if isinstance(result, tuple) else (result * len(chunk), len(chunk))
        total, count = total + part, count + units
    return total / count


def plain_loop(recipe, together=None):
    """The whole batch in one pass, unless `together` says how many samples go in one."""
    torch.manual_seed(0)
    model = _named(recipe["model"]["factory"])(**recipe["model"].get("args", {}))
    loss, size = _named(recipe["model"]["loss"]), recipe["batch"]["train_batch_size"]
    data, held_out = (
        _named(recipe["data"]["factory"])(s, **recipe["data"].get("args", {})) for s in ("train", "eval")
    )
    batches = in_batches(
        [data[i] for i in range(len(data))] if hasattr(data, "__len__") else list(data), size
    )
    expected = train(
        model,
        _optimizer(model, recipe["optimizer"]),
        batches,
        recipe["train"].get("steps") or recipe["train"]["epochs"] * len(batches),
        lambda batch: _mean_loss(loss, model, batch, together or size),
        recipe["train"].get("max_grad_norm"),
    )
    if held_out is not None:
        expected.eval_loss = _mean_loss(
            loss, model.eval(), [held_out[i] for i in range(len(held_out))], 99
        ).item()
    return expected


def largest_gap(weights, others):
    assert {name: w.shape for name, w in weights.items()} == {name: w.shape for name, w in others.items()}
    return torch.stack([(weights[name].double() - others[name]).abs().max() for name in weights]).max().item()


def share_of_movement(weights, expected):
    """The distance from the expected weights, over the distance that those travelled."""

    def distance(others):
        return sum((others[name] - w).double().square().sum() for name, w in expected.weights.items()) ** 0.5

    return (distance(weights) / distance(expected.initial)).item()


def assert_matches(run, expected, tolerance=1e-5):
    assert largest_gap(run.weights, expected.weights) <= tolerance
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(run.column("loss"), expected.losses, **close)
    torch.testing.assert_close(run.column("grad_norm"), expected.grad_norms, **close)
    if expected.eval_loss is not None:
        torch.testing.assert_close(run.column("eval_loss")[-1], expected.eval_loss, **close)
