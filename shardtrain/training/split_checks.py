"""What must hold before ranks may share samples."""

from contextlib import nullcontext

import torch

from shardtrain.data.feed import MicroBatch
from shardtrain.data.samples import content_hash
from shardtrain.distributed.mesh import Mesh
from shardtrain.errors import UserError
from shardtrain.tasks.sequence_checks import probe_batch, refusal, why_slices_differ
from shardtrain.training.cut.buffers import buffers_restored
from shardtrain.training.job import Job


def require_same_samples(micro_batches: list[MicroBatch], mesh: Mesh) -> None:
    """Users' code is seeded, but may have a generator of its own, or ask for its rank."""
    if (sharing := mesh.dims.ranks_per_sample) == 1:
        return
    ranks = mesh.in_step
    hashes = dict(zip(ranks.ranks, ranks.gather(content_hash([m.data for m in micro_batches])), strict=True))
    for rank, hashed in hashes.items():
        if hashed != hashes[first := rank - rank % sharing]:
            raise UserError(
                f"data: ranks {first} and {rank} split the same samples, but loaded different ones. Draw "
                "random numbers from the global generators, which are seeded for each sample."
            )


def require_splittable_sequences(job: Job) -> None:
    backend, objective = job.backend, job.backend.objective
    task, batch = objective.task, probe_batch(job.plan.dims.cp)

    def run_pass() -> None:
        backend.eval_pass(task.to_device(batch, job.world.device), 1)

    is_compiled = job.plan.recipe.backend.compile
    with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext():
        for model in (task.model, *([task.frozen.model] if task.frozen else [])):
            with buffers_restored(model):
                reason = why_slices_differ(model, run_pass)
            for found in filter(None, job.world.everyone.gather(reason)):
                raise refusal(found)
