"""The reference for a loss over the whole batch: one graph over all of it, and nothing is run twice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardtrain.config.plan import Plan
from shardtrain.data.feed import MicroBatch
from shardtrain.models.buffers import buffers_restored
from shardtrain.seeds import drawing_apart, seed_pass
from shardtrain.tasks.base import Rows, copied
from shardtrain.tasks.draws import pass_draws
from shardtrain.tasks.rows import joined, widened
from shardtrain.tasks.whole_batch import WholeBatchTask


def whole_batch_gradient(
    plan: Plan,
    task: WholeBatchTask,
    own: Sequence[MicroBatch],
    beside: Sequence[MicroBatch],
    step: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Leaves the gradient of a replica's `own` samples in the model, and returns their total and count.

    The samples `beside` them are other replicas'. They are in the loss, and have no gradient here.
    """
    seed, is_training = plan.recipe.seed, torch.is_grad_enabled()

    def encode(micro: MicroBatch) -> Rows:
        with (
            pass_draws(plan.recipe, task, micro, step, device),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            return tuple(map(widened, task.encode(copied(micro.data, device), micro.samples)))

    if not own:
        return torch.zeros(2, dtype=torch.float64)
    with torch.no_grad(), buffers_restored(task.model):
        encoded = {micro.offset: encode(micro) for micro in beside}
    encoded |= {micro.offset: encode(micro) for micro in own}
    rows = joined([encoded[offset] for offset in sorted(encoded)], task.rows_from, task.has_ragged_rows)
    if not is_training:
        seed_pass(device, seed, step, offset=-1)
        groups = zip(*(tensor.split(plan.train_batch_size) for tensor in rows), strict=True)
        sums = [list(map(float, task.batch_loss(*group)[:2])) for group in groups]
        return torch.tensor(sums, dtype=torch.float64).sum(0)
    with drawing_apart(device, seed, step):
        loss = task.batch_loss(*rows)
    share = sum(micro.samples for micro in own) / len(rows[0])
    (loss.total / (float(loss.units) * share or 1)).backward()
    return torch.tensor([loss.total.item(), float(loss.units)], dtype=torch.float64) * share
