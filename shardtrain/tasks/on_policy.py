"""What the tasks share that train on the model's own completions of some prompts."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import MicroBatch
from shardtrain.data.formats.prompts import Prompt, PromptFormat, collate_completions, collate_prompts
from shardtrain.data.samples import content_hash
from shardtrain.data.sources import Data
from shardtrain.distributed.device import pinned
from shardtrain.distributed.world import Group
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.hf.task_traits import turn_dropout_off
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.rollouts import Author, Rollout
from shardtrain.seeds import derive_seed
from shardtrain.tasks.base import Loss, PlainStep, SamplingEngine, Step, Task
from shardtrain.tasks.grouped_lm import GroupedLM
from shardtrain.tasks.reference_model import Frozen
from shardtrain.terminal import log

HELD_OUT_AT_ONCE = 64  # micro-batches, whose completions are sampled together
_TRIAL_TOKENS = 8

Sums = dict[str, tuple[float, float]]  # each metric's total and count


class Wanted(NamedTuple):
    """A completion that is yet to be sampled."""

    prompt: Prompt
    step: int  # 0 in an evaluation
    place: int  # in the step's batch, or among the held-out completions
    key: int  # of its draws


Source = Callable[[Sequence[Wanted]], list[Rollout]]


@dataclass
class Round:
    """The rollouts that the steps from `first_step` on share, by their places in the batch."""

    first_step: int = 0
    rollouts: dict[int, Rollout] = field(default_factory=dict)
    prompts: dict[int, int] = field(default_factory=dict)  # hashed, to know them again after a resume


@dataclass
class TrainerState:
    """What rewards read of transformers' class of this name."""

    global_step: int = 0  # the finished steps
    max_steps: int | None = None
    steps_per_epoch: int = 1

    @property
    def epoch(self) -> float:
        return self.global_step / self.steps_per_epoch


class OnPolicy(GroupedLM):
    """A rank samples the completions that it trains on. A group may span ranks, and one scores it."""

    readers: ClassVar = {"prompts": PromptFormat}
    takes_any_order = False
    plain_source: Source  # `verify` sets it

    def __init__(self, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> None:
        super().__init__(model)
        self.frozen, self.config, self._seed = frozen, recipe.task, recipe.seed
        self.may_share_prompts = recipe.batch.dropout_per != "sample"  # which draws for a prompt in each row
        if frozen is not None:
            frozen.may_share_prompts = True
        self.round = Round()
        self.lines: list[dict[str, Any]] = []  # for completions.jsonl, until they are taken
        self.trainer_state = TrainerState()
        self._logged_groups = recipe.logging.completions
        if turn_dropout_off(model):  # the sampler has none, and the two must be one policy
            log.info(f"{recipe.task_name} turns the model's dropout off.")

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        return cls(recipe, model, frozen)

    def prepare(self, plan: Plan, data: Data) -> None:
        assert isinstance(data.files_format, PromptFormat)
        super().prepare(plan, data)
        self.author = Author(data.files_format, data.stop_tokens)
        rounds = -(-len(data.train) * self.config.group_size // plan.train_batch_size)
        self.trainer_state.steps_per_epoch = rounds * self.config.num_iterations

    def split_sequences(self, group: Group, tensor_ranks: int) -> None:
        raise UserError("backend.context_parallel: sampled completions cannot be split. Remove it.")

    @abstractmethod
    def batch_of(self, prompts: list[Prompt], rollouts: list[Rollout], is_fresh: bool) -> dict[str, Any]:
        """A pass's batch. What is under `terms` is for the loss alone. A filler has no rollouts."""

    def held_out_batch_of(self, prompts: list[Prompt], rollouts: list[Rollout]) -> dict[str, Any]:
        return self.batch_of(prompts, rollouts, is_fresh=True)

    def score_groups(
        self, groups: Mapping[int, tuple[Prompt, list[Rollout]]], step: int, peers: Peers
    ) -> None:
        """Fill in their rollouts' `scores`."""

    def take_step(self, step: Step) -> None:
        peers = Peers(step.mesh)
        step.train(self._passes(step.number, step.micro_batches, (), self.source_of(step), peers))

    def held_out_passes(
        self, micro_batches: Iterable[MicroBatch], engine: SamplingEngine
    ) -> Iterator[MicroBatch]:
        return self._held_out(micro_batches, self.source_of(engine), Peers(engine.mesh))

    def plain_losses(self, step: PlainStep) -> Iterator[tuple[Loss, float]]:
        if step.number:
            before = self.round
            passes = self._passes(step.number, step.micro_batches, step.beside, self.plain_source, Peers())
            if before.first_step == self.round.first_step:  # DiLoCo's replicas take turns with this task
                self.round.rollouts = before.rollouts | self.round.rollouts
                self.round.prompts = before.prompts | self.round.prompts
        else:
            passes = list(self._held_out(step.micro_batches, self.plain_source, Peers()))
        return super().plain_losses(step._replace(micro_batches=passes))

    def source_of(self, engine: SamplingEngine) -> Source:
        def sample(wanted: Sequence[Wanted]) -> list[Rollout]:
            prompts, keys = [each.prompt for each in wanted], [each.key for each in wanted]
            return engine.write(partial(self.author.roll_out, prompts, keys, Peers(engine.mesh)))

        return sample

    def samples_of_rows(self, batch: Any, samples: int) -> list[list[int]]:
        return [batch.get("terms", {}).get("samples") or list(range(samples))]

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if "terms" not in batch:  # a trial before training, for which short completions will do
            batch = collate_prompts(batch["prompts"], _TRIAL_TOKENS)
        rows = {key: value for key, value in batch.items() if key != "terms"}
        moved = super().to_device(rows, device)
        if self.frozen is not None:  # each model attends in its own way
            moved = {**moved, "frozen": self.frozen.to_device(rows, device)}
        return {**moved, "terms": Task.to_device(self, pinned(batch.get("terms", {}), device), device)}

    def _passes(
        self, step: int, own: Sequence[MicroBatch], beside: Sequence[MicroBatch], source: Source, peers: Peers
    ) -> list[MicroBatch]:
        self.trainer_state.global_step = step - 1
        first_step = step - (step - 1) % self.config.num_iterations
        prompts = {
            micro.offset + row: prompt
            for micro in (*own, *beside)
            for row, prompt in enumerate(micro.data["prompts"][: micro.samples])
        }
        hashes = {
            index: content_hash([*prompt.ids, *(image.key for image in prompt.images)])
            for index, prompt in prompts.items()
            if index % self.config.group_size == 0
        }
        is_kept = self.round.first_step == first_step and prompts.keys() <= self.round.rollouts.keys()
        is_kept = is_kept and hashes.items() <= self.round.prompts.items()
        is_fresh = step == first_step or not all(peers.gather(is_kept))
        if is_fresh:
            rollouts = self._scored_rollouts(prompts, step, self.config.group_size, source, peers)
            self.round = Round(first_step, rollouts, hashes)
        self.trainer_state.global_step = step
        passes = []
        for micro in own:
            rollouts_of_pass = [self.round.rollouts[micro.offset + row] for row in range(micro.samples)]
            passes.append(
                replace(micro, data=self.batch_of(micro.data["prompts"], rollouts_of_pass, is_fresh))
            )
        return passes

    def _held_out(
        self, micro_batches: Iterable[MicroBatch], source: Source, peers: Peers
    ) -> Iterator[MicroBatch]:
        """Here a sample is a prompt, with all its completions."""
        size, remaining = self.config.num_generations_eval or self.config.group_size, iter(micro_batches)
        while some := list(islice(remaining, HELD_OUT_AT_ONCE)):
            places = [range(micro.offset * size, (micro.offset + micro.samples) * size) for micro in some]
            prompts = {
                index: micro.data["prompts"][index // size - micro.offset]
                for micro, indices in zip(some, places, strict=True)
                for index in indices
            }
            rollouts = self._scored_rollouts(prompts, 0, size, source, peers)
            for micro, indices in zip(some, places, strict=True):
                own = [prompts[index] for index in indices] or micro.data["prompts"]
                yield replace(micro, data=self.held_out_batch_of(own, [rollouts[index] for index in indices]))

    def _scored_rollouts(
        self, prompts: dict[int, Prompt], step: int, size: int, source: Source, peers: Peers
    ) -> dict[int, Rollout]:
        """`size` is that of a group. Only groups that are spread over ranks travel, and then the scores."""
        wanted = [Wanted(p, step, n, derive_seed(self._seed, "rollout", step, n)) for n, p in prompts.items()]
        rollouts = dict(zip(prompts, source(wanted), strict=True))
        groups: dict[int, dict[int, Rollout]] = defaultdict(dict)
        for index, rollout in rollouts.items() if peers.counts_samples else ():
            groups[index // size][index] = rollout
        for theirs in peers.gather({group: own for group, own in groups.items() if len(own) < size}):
            for group in theirs.keys() & groups.keys():
                groups[group] = theirs[group] | groups[group]
        # The rank that has a group's first completion scores it.
        mine = {
            group: dict(sorted(members.items()))
            for group, members in groups.items()
            if min(members) in prompts
        }

        problem = None
        try:
            self.score_groups({n: (prompts[min(m)], list(m.values())) for n, m in mine.items()}, step, peers)
        except ShardtrainError as error:  # the others are waiting
            problem = error
        scores = {index: rollout.scores for members in mine.values() for index, rollout in members.items()}
        lines = [
            _line(prompts[min(members)], index, rollout, is_held_out=not step)
            for group, members in mine.items()
            if group < self._logged_groups
            for index, rollout in members.items()
        ]
        for their_problem, their_scores, their_lines in peers.gather((problem, scores, lines)):
            if their_problem is not None:
                raise problem or their_problem
            self.lines += their_lines
            for index in their_scores.keys() & rollouts.keys():
                rollouts[index].scores = their_scores[index]
        return rollouts


def rows_of(prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Without rollouts, a row of one made-up token: the other ranks wait in this pass's collectives."""
    if not rollouts:
        return collate_prompts([replace(prompts[0], images=())], most=1)  # which leaves a tower unused
    return collate_completions(
        prompts, [each.completion_ids for each in rollouts], [each.targets for each in rollouts]
    )


def sampling_sums(rollouts: Sequence[Rollout], has_tools: bool = False) -> Sums:
    """Under TRL's names."""
    count, tokens = len(rollouts), sum(len(each.logprobs) for each in rollouts)
    sums: Sums = {
        "entropy": (sum(each.entropy for each in rollouts), tokens),
        "completions/mean_length": (tokens, count),
        "completions/clipped_ratio": (sum(each.truncated for each in rollouts), count),
    }
    if has_tools:
        calls = sum(each.tool_calls for each in rollouts)
        sums["tools/call_frequency"] = calls, count
        sums["tools/failure_frequency"] = sum(each.tool_failures for each in rollouts), calls
    return sums


def _line(prompt: Prompt, index: int, rollout: Rollout, is_held_out: bool) -> dict[str, Any]:
    fields = asdict(replace(rollout, logprobs=[]))
    scores = {name: value for name, value in fields.pop("scores").items() if name != "metrics"}
    del fields["logprobs"], fields["entropy"]
    head = {"split": "eval" if is_held_out else "train", "index": index, "prompt": prompt.content}
    return head | {"completion": fields.pop("completion")} | scores | fields
