"""Trial passes, which show whether a model can take its data packed or split."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardtrain.backends.base import Backend
from shardtrain.errors import UserError
from shardtrain.models.buffers import buffers_restored
from shardtrain.preflight.context_parallel import probe_batch, refusal, why_slices_differ
from shardtrain.preflight.packing import leaks_between_samples
from shardtrain.terminal import log
from shardtrain.training.evaluation import evaluating
from shardtrain.training.job import Job


def probe_model(job: Job) -> None:
    if job.plan.dims.cp > 1:  # which keeps packed samples apart itself
        _probe_slices(job)
    elif job.plan.recipe.data.pack:
        _probe_packing(job, job.backend, "this model")
        if frozen := job.backend.objective.task.frozen:
            _probe_packing(job, frozen.engine, "the teacher")


def _probe_slices(job: Job) -> None:
    backend, objective = job.backend, job.backend.objective
    task, batch = objective.task, probe_batch(job.plan.dims.cp)

    def run_pass() -> None:
        backend.eval_pass(task.to_device(batch, job.world.device), 1)

    with _uncompiled(job):
        for model in (task.model, *([task.frozen.model] if task.frozen else [])):
            with buffers_restored(model):
                reason = why_slices_differ(model, run_pass)
            for found in filter(None, job.world.everyone.gather(reason)):
                raise refusal(found)


def _probe_packing(job: Job, backend: Backend, model: str) -> None:
    objective = backend.objective

    def run_pass(batch: Any) -> None:
        backend.train_pass(objective.task.to_device(batch, job.world.device), 1, 1.0, last=True)
        backend.gradients()
        backend.commit()  # as after a step that is skipped

    with _uncompiled(job), evaluating(objective.model), buffers_restored(objective.model):
        leaks = leaks_between_samples(objective.model, run_pass)
    if leaks:
        raise UserError(f"data.pack: {model} lets packed chats attend to each other. Set data.pack: false.")
    if leaks is None:
        problem = f"data.pack: whether {model} keeps packed chats apart could not be checked."
        if job.resumed is None:
            raise UserError(f"{problem} Set data.pack: false.")
        log.warning(problem)  # an earlier release let this run begin


def _uncompiled(job: Job) -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if job.plan.recipe.backend.compile else nullcontext()
