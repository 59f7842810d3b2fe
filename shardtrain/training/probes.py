"""The checks that run on a job's engines, before its first pass."""

from shardtrain.preflight.context_parallel import check_slices
from shardtrain.preflight.harness import agreed, enforce, probing
from shardtrain.preflight.packing import check_packing
from shardtrain.training.job import Job


def probe_model(job: Job) -> None:
    recipe, splits_sequences = job.plan.recipe, job.plan.dims.cp > 1
    if not (splits_sequences or recipe.data.pack or recipe.data.mask_documents):
        return
    for backend in filter(None, (job.backend, job.frozen_backend)):
        with probing(backend.objective.model, bool(recipe.backend.compile)):
            if splits_sequences:  # which keeps packed samples apart itself
                finding = check_slices(backend.objective.model, job.backend)
            else:
                key = "data.pack" if recipe.data.pack else "data.mask_documents"
                finding = check_packing(backend, job.resumed is not None, key)
        enforce(agreed(finding, job.world.everyone))
