"""Calling `task.rewards` as TRL does, a group of completions at a time."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import PurePath
from typing import Any, NamedTuple

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.formats.prompts import Prompt
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.factories import blame, load_factory
from shardtrain.hf.reward_model import RewardScorer
from shardtrain.metric_names import is_ours
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.rollouts import Rollout
from shardtrain.sampling.tools import event_loop
from shardtrain.seeds import seed_host

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Reward(NamedTuple):
    key: str  # in the recipe
    source: str
    weight: float
    function: Callable[..., Any]
    takes: frozenset[str] | None  # its keywords. None: any


class PromptGroup(NamedTuple):
    prompt: Prompt
    rollouts: list[Rollout]
    seed: int


class Rewards:
    def __init__(self, recipe: Recipe, columns: Sequence[str]) -> None:
        self._columns, self._rewards = columns, dict[str, Reward]()
        for index, config in enumerate(recipe.task.rewards):
            key, source = f"task.rewards.{index}", config.function or config.model or ""
            function: Callable[..., Any]
            if config.function:
                name, function = source.rpartition(":")[2], load_factory(source, key)
            else:
                name = PurePath(source.removesuffix("/final")).name
                function = RewardScorer(source, key, recipe.backend.precision, recipe.model.trust_remote_code)
            takes = _keywords_of(function, f"{key}: {source}", columns)
            self._rewards[f"{name}_{index}" if name in self._rewards else name] = Reward(
                key, source, config.weight, function, takes
            )

    def score(self, groups: Sequence[PromptGroup], trainer_state: Any, peers: Peers) -> None:
        """Gives each rollout's `scores` its `rewards`, and their weighted sum. Async ones all run at once."""
        loop, waiting = event_loop(), list[tuple[str, PromptGroup, asyncio.Future[Any]]]()
        try:
            for group in groups:
                for rollout in group.rollouts:
                    rollout.scores = {"reward": None, "rewards": dict.fromkeys(self._rewards)}
                for name, reward in self._rewards.items():
                    seed_host(group.seed)
                    with _calling(reward, group, peers):
                        result = reward.function(**self._arguments(reward, group, trainer_state))
                    if inspect.isawaitable(result):
                        waiting.append((name, group, asyncio.ensure_future(result, loop=loop)))
                    else:
                        self._note(name, group, result)
            for name, group, future in waiting:
                with _calling(self._rewards[name], group, peers):
                    result = loop.run_until_complete(future)
                self._note(name, group, result)
        except ShardtrainError:
            for *_, future in waiting:  # or asyncio would report on each, after our one message
                future.cancel()
                with suppress(Exception, SystemExit, asyncio.CancelledError):
                    loop.run_until_complete(future)
            raise
        for scores in (rollout.scores for group in groups for rollout in group.rollouts):
            given = {name: value for name, value in scores["rewards"].items() if value is not None}
            if given:
                scores["reward"] = sum(self._rewards[name].weight * value for name, value in given.items())

    def _arguments(self, reward: Reward, group: PromptGroup, trainer_state: Any) -> dict[str, Any]:
        prompt, rollouts = group.prompt, group.rollouts

        def log_metric(name: str, value: float) -> None:
            if is_ours(name):
                raise ValueError(f"{name} is one of the run's own metrics")
            rollouts[0].scores.setdefault("metrics", {}).setdefault(name, []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for rollout, value in zip(rollouts, values, strict=True):
                is_plain = isinstance(value, str | int | None) or (
                    type(value) is float and math.isfinite(value)
                )
                rollout.scores.setdefault("extra", {})[column] = value if is_plain else str(value)

        lists = {name: [prompt.columns.get(name)] * len(rollouts) for name in self._columns} | {
            "prompts": [prompt.content] * len(rollouts),
            "completions": [rollout.completion for rollout in rollouts],
            "completion_ids": [rollout.completion_ids for rollout in rollouts],
        }
        others = {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        # Copied one by one, since a function may write to what it is given.
        copies = {
            name: list(map(copy.deepcopy, values))
            for name, values in lists.items()
            if name != "completion_ids"
        }
        given = copies | {"completion_ids": list(map(list, lists["completion_ids"]))} | others
        return {name: value for name, value in given.items() if reward.takes is None or name in reward.takes}

    def _note(self, name: str, group: PromptGroup, result: Any) -> None:
        reward, count = self._rewards[name], len(group.rollouts)
        values = result.tolist() if hasattr(result, "tolist") else result
        who = f"{reward.key}: for {group.prompt.where}, {reward.source} returned"
        if not isinstance(values, list | tuple) or len(values) != count:
            raise UserError(
                f"{who} {result!r:.100}. It must return a list of {count}, one for each completion."
            )
        for rollout, given in zip(group.rollouts, values, strict=True):
            value = given.tolist() if hasattr(given, "tolist") else given
            if value is not None and not (isinstance(value, Real) and abs(value) < 1e38):  # type: ignore[operator]
                raise UserError(
                    f"{who} {given!r:.100}, which is no finite number. For no reward, return None. "
                    f"The completion was {rollout.completion!r:.200}."
                )
            rollout.scores["rewards"][name] = None if value is None else float(value)


@contextmanager
def _calling(reward: Reward, group: PromptGroup, peers: Peers) -> Iterator[None]:
    """It runs on the main thread, where it may set an alarm. If it hangs, the watchdog says what ran."""
    where = group.prompt.where
    try:
        with peers.busy_with(f"the reward {reward.source}, for {where}"), blame(reward.key, reward.source):
            yield
    except SystemExit as error:
        raise UserError(f"{reward.key}: {reward.source} called exit({error.code}), for {where}.") from None
    except ShardtrainError as error:
        raise type(error)(f"{error}\nIt was scoring the completions of {where}.") from error.__cause__


def _keywords_of(function: Callable[..., Any], who: str, columns: Sequence[str]) -> frozenset[str] | None:
    parameters: Mapping[str, inspect.Parameter] = inspect.signature(function).parameters
    for name, each in parameters.items():
        is_needed = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_needed and name not in (*_GIVEN, *columns):
            known = ", ".join([*_GIVEN[:4], *columns])
            raise UserError(
                f"{who} takes `{name}`, and the data has no such column. It can be given: {known}."
            )
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else frozenset(parameters)
