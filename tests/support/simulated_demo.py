"""Four steps of DeMo on the ragged task, with its replicas simulated in one process."""

import torch
from torch.utils.data import default_collate

from shardtrain.verify.simulated_replicas import SimulatedDeMo
from tests.support import tasks


def simulated_demo(replicas, options):
    """The weights, and each step's mean gradient norm."""
    torch.manual_seed(0)
    model, data, norms = tasks.Awkward(), tasks.ragged("train"), []
    optimizer = SimulatedDeMo([{"params": list(model.parameters())}], **options)
    for first in (0, 12, 24, 0):
        norms.append(0)
        for replica, rows in enumerate(torch.arange(first, min(first + 12, 29)).tensor_split(replicas)):
            model.zero_grad()
            total, count = tasks.token_loss(model, default_collate([data[row] for row in rows.tolist()]))
            (total / count).backward()
            norms[-1] += torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item() / replicas
            optimizer.take_gradients(replica)
        optimizer.step()
    return model.state_dict(), norms
