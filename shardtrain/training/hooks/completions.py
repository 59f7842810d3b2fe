"""What the model writes during a run: completions.jsonl, and rollouts that later steps still need."""

import json
from dataclasses import asdict
from itertools import chain
from operator import itemgetter
from pathlib import Path

import torch

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.data.feed import StepBatch
from shardtrain.data.formats.chat.template import Template
from shardtrain.data.formats.prompts import encode_prompt, end_tokens
from shardtrain.errors import UserError
from shardtrain.hf.token_limits import context_of
from shardtrain.reporting.metrics import COMPLETIONS, Metrics, MetricsLog
from shardtrain.sampling.decoders import Prefix
from shardtrain.sampling.draws import Sampling
from shardtrain.sampling.rollouts import Rollout
from shardtrain.sampling.sampler import Request
from shardtrain.tasks.on_policy import OnPolicy, Round
from shardtrain.training.hooks.base import Hook
from shardtrain.training.run import Run
from shardtrain.update.updater import Outcome

ROLLOUTS = "rollouts"  # a checkpoint's section: each rank's `Round`, as the bytes of JSON


class Completions(Hook):
    """Writes a task's sample rollouts, and the replies to `logging.prompts`."""

    def __init__(self, run: Run) -> None:
        self._run, task = run, run.job.backend.objective.task
        self._task = task if isinstance(task, OnPolicy) else None
        self._fixed = _FixedPrompts(run) if run.job.plan.recipe.logging.prompts else None
        self._log: MetricsLog | None = None
        self._unwritten: list[Metrics] = []  # of this replica, since the last sync point

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        self._unwritten += [{"step": self._run.progress.step} | line for line in self._take_lines()]

    def at_sync_point(self) -> None:
        lines, self._unwritten = self._of_all_replicas(self._unwritten), []
        self._write(sorted(lines, key=itemgetter("step", "index")))

    def after_evaluation(self, results: Metrics) -> None:
        """Averaged weights are evaluated after the run's own, and their lines are left out."""
        once = {line["index"]: line for line in reversed(self._of_all_replicas(self._take_lines()))}
        lines = [once[index] for index in sorted(once)] + (self._fixed.answered() if self._fixed else [])
        self._write(lines, is_evaluation=True)

    def at_end(self, finished: bool) -> None:
        self._write([])
        if self._log is not None:
            self._log.close()

    def _take_lines(self) -> list[Metrics]:
        if self._task is None:
            return []
        lines, self._task.lines = self._task.lines, []
        return lines

    def _of_all_replicas(self, lines: list[Metrics]) -> list[Metrics]:
        """The ranks that step together have the same lines. Under DiLoCo, those are one replica's."""
        mesh = self._run.job.backend.mesh
        if self._task is None or mesh.in_step.size == mesh.world.size:
            return lines
        return list(chain(*mesh.world.everyone.gather([] if mesh.in_step.index else lines)))

    def _write(self, lines: list[Metrics], is_evaluation: bool = False) -> None:
        run = self._run
        if not run.job.world.is_first:
            return
        if self._log is None:
            run.reporter.begin()  # which moves an earlier run's file out of the way
            self._log = MetricsLog(Path(run.mirror.local, COMPLETIONS), run.job.resumed_step)
        if not (is_evaluation and self._log.has_evaluated(run.progress.step)):
            for line in lines:
                self._log.write({"step": run.progress.step} | line)


class PendingRollouts(Hook):
    """Tells the task where the run stands, and carries its rollouts over a resume between their updates."""

    def __init__(self, run: Run, task: OnPolicy) -> None:
        self._run, self._task = run, task

    def load(self, checkpoint: Checkpoint) -> None:
        """The ranks may now share the batch in another way, so each reads them all."""
        kept = self._task.round
        for rank in range(checkpoint.manifest.world_size):
            for stored in checkpoint.read_tensors(ROLLOUTS, rank).values():
                own = json.loads(stored.numpy().tobytes())
                kept.first_step = own["first_step"]
                kept.rollouts |= {int(index): Rollout(**each) for index, each in own["rollouts"].items()}
                kept.prompts |= {int(index): each for index, each in own["prompts"].items()}

    def at_start(self) -> None:
        self._task.trainer_state.max_steps = self._run.job.steps
        self._task.trainer_state.global_step = self._run.progress.step

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        if self._run.progress.step % self._task.config.num_iterations == 0:
            self._task.round = Round()

    def save(self, snapshot: Snapshot) -> None:
        if self._task.round.first_step:
            text = bytearray(json.dumps(asdict(self._task.round)).encode())
            snapshot.add_tensors(ROLLOUTS, {"json": torch.frombuffer(text, dtype=torch.uint8)})


class _FixedPrompts:
    """They are posed as the data is: through the chat template, unless it is plain text."""

    def __init__(self, run: Run) -> None:
        self._job = job = run.job
        recipe, self._tokenizer = job.plan.recipe, job.data.tokenizer
        assert self._tokenizer is not None
        self._prompts, self._requests = recipe.logging.prompts, []
        is_chat = recipe.data.format in ("chat", "preferences") or (
            recipe.data.format == "prompts" and not isinstance(job.data.train[0].content, str)
        )
        template = Template(self._tokenizer, self._tokenizer.chat_template) if is_chat else None
        context = context_of(job.backend.objective.model) or 2**31
        for index, text in enumerate(self._prompts):
            if template:
                turns = [{"role": "user", "content": text}]
                text = template.attempt(turns, recipe.task.chat_template_kwargs, prompt=True)
            ids = encode_prompt(self._tokenizer, text, is_chat).tolist()
            if not 0 < len(ids) < context:
                raise UserError(
                    f"logging.prompts.{index}: it has {len(ids):,} tokens, and the model takes {context:,}."
                )
            self._requests.append(
                Request(Prefix(ids), 0, min(recipe.logging.max_new_tokens, context - len(ids)))
            )
        ends = end_tokens(self._tokenizer, recipe.model.source)
        self._sampling = Sampling(temperature=0, stop_tokens=frozenset([*job.data.stop_tokens, *ends]))

    def answered(self) -> list[Metrics]:
        """With the likeliest tokens, so that only the weights change from one evaluation to the next."""
        job, tokenizer, lines = self._job, self._tokenizer, []
        assert tokenizer is not None
        with job.with_shared_weights():
            completions = job.backend.write(lambda sampler: sampler.complete(self._requests, self._sampling))
        for index, (prompt, completion) in enumerate(zip(self._prompts, completions, strict=True)):
            said = completion.ids[:-1] if completion.has_stopped else completion.ids
            text = tokenizer.decode(
                [token for token in said if token < tokenizer.vocab_size], skip_special=True
            )
            line = {"split": "fixed", "index": index, "prompt": prompt, "completion": text}
            lines.append(line | {"truncated": not completion.has_stopped})
        return lines
