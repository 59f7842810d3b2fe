"""The recipes of `foreign.py`, and the loop that a user would write for them."""

from operator import attrgetter
from pathlib import Path

import torch
from torch.utils.data import default_collate

from tests.support import foreign, published
from tests.support.oracle import in_batches, train
from tests.support.ranks import BACKENDS

FOREIGN = Path(foreign.__file__)
STEPS, BATCH = 6, 12


def on_network(optimizer, backend="ddp", model="network", **sections):
    return {
        "model": {"factory": f"{FOREIGN}:{model}", "loss": f"{FOREIGN}:error"},
        "data": {"factory": f"{FOREIGN}:points", "shuffle": False},
        "batch": {"train_batch_size": BATCH, "micro_batch_size": 2},
        "backend": BACKENDS[backend] | {"exchange_bucket_mb": 0.01},
        "optimizer": optimizer,
        "train": {"steps": STEPS, "eval_every": 2},
    } | sections


def by_hand(make, model="network", steps=STEPS, before_step=None, after_step=None):
    """`before_step(step, model, optimizer)` may return True to skip it."""
    torch.manual_seed(0)
    model = getattr(foreign, model)()
    optimizer, samples = make(model), foreign.points("train")
    getattr(optimizer, "train", lambda: None)()
    expected = train(
        model,
        optimizer,
        in_batches(samples, BATCH),
        steps,
        lambda batch: foreign.error(model, default_collate(batch)),
        before_step=before_step and (lambda step: before_step(step, model, optimizer)),
        after_step=after_step and (lambda step: after_step(step, model)),
    )
    getattr(optimizer, "eval", lambda: None)()
    expected.eval_loss = foreign.error(model, default_collate(foreign.points("eval"))).item()
    expected.weights = model.state_dict()
    return expected


def save_published(cases, path):
    """For a process of its own: what each of `published`'s optimizers comes to by hand."""
    found = {}
    for name, (options, model, _) in cases.items():
        make = attrgetter(name)(published)
        found[name] = vars(by_hand(lambda model: make(model.parameters(), **options), model))  # noqa: B023
    torch.save(found, path)


def in_legs(name, content, folder, legs):
    """Cases that carry one run on, by their names. `legs` has each one's backend and last step."""
    run = content | {"output_dir": str(folder / name)}
    return {
        f"{name}-{stop}": run | {"backend": run["backend"] | backend, "options": {"stop_after": stop}}
        for label, stop in legs
        for backend in [{"stage": None} | BACKENDS[label]]
    }
