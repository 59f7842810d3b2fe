"""Whole replies to prompts, over as many turns as their tool calls take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from shardtrain.data.formats.chat.template import Turn, function_of
from shardtrain.data.formats.prompts import Content, Prompt, PromptFormat
from shardtrain.data.samples import NO_LOSS
from shardtrain.sampling.decoders import Prefix
from shardtrain.sampling.draws import Sampling
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.sampler import Completion, Request, Sampler
from shardtrain.sampling.tools import Call, Tools
from shardtrain.seeds import derive_seed


@dataclass
class Rollout:
    """One completion of a prompt, and what it scored. Its fields are stored, as JSON."""

    completion: Any = ""  # text, or for a chat its messages
    completion_ids: list[int] = field(default_factory=list)
    tool_spans: list[list[int]] = field(
        default_factory=list
    )  # of the ids: the results, which are not sampled
    truncated: bool = False
    tool_calls: int = 0
    tool_failures: int = 0
    logprobs: list[float] = field(default_factory=list)  # of the sampled ids
    entropy: float = 0.0  # summed over those
    scores: dict[str, Any] = field(default_factory=dict)  # the task's

    @property
    def targets(self) -> list[int]:
        targets = list(self.completion_ids)
        for start, stop in self.tool_spans:
            targets[start:stop] = [NO_LOSS] * (stop - start)
        return targets


class Author:
    """Has a sampler reply to the prompts of a format."""

    def __init__(self, prompts: PromptFormat, stop_tokens: Sequence[int]) -> None:
        task, self._tokenizer = prompts.purpose.task, prompts.tokenizer
        self.sampling = Sampling(task.temperature, task.top_k, task.top_p, frozenset(stop_tokens))
        self._tools = Tools(prompts) if prompts.tools else None
        self._schemas = [tool.schema for tool in prompts.tools.values()]
        self._most_rounds, self._vision = task.max_tool_calling_iterations, prompts.vision

    def roll_out(
        self, prompts: Sequence[Prompt], keys: Sequence[int], peers: Peers, sampler: Sampler
    ) -> list[Rollout]:
        rollouts = [Rollout("" if isinstance(prompt.content, str) else []) for prompt in prompts]
        shared = {prompt: Prefix(prompt.ids, prompt.images) for prompt in prompts}
        requests = {row: Request(shared[p], keys[row], p.room) for row, p in enumerate(prompts)}
        for rounds in count():
            completions = sampler.complete(list(requests.values()), self.sampling, self._vision)
            for (row, request), completion in zip(requests.items(), completions, strict=True):
                self._add_turn(rollouts[row], prompts[row].content, request.prefix, completion)
            calling = [row for row in requests if self._tools and _calls_of(rollouts[row])]
            if not calling or rounds == self._most_rounds:
                break
            requests = self._answer_calls(calling, prompts, keys, rollouts, peers)
        return rollouts

    def _add_turn(self, rollout: Rollout, prompt: Content, prefix: Prefix, completion: Completion) -> None:
        rollout.completion_ids += completion.ids
        rollout.logprobs += completion.logprobs
        rollout.entropy += completion.entropy
        rollout.truncated = not completion.has_stopped
        known = [token for token in completion.ids if token < self._tokenizer.vocab_size]  # not spare rows
        said = known[:-1] if completion.has_stopped else known
        text = self._tokenizer.decode(said, skip_special=True)
        if isinstance(prompt, str):
            rollout.completion = text
            return
        message = self._tokenizer.parse_reply(known, list(prefix.ids), self._schemas)
        if message is None and self._tools and completion.has_stopped:
            message = self._tools.read(said)
        is_sound = message is not None and all(map(_is_a_call, message.get("tool_calls") or ()))
        rollout.completion.append(
            {"role": "assistant", "content": ""} | (message if message and is_sound else {"content": text})
        )

    def _answer_calls(
        self,
        rows: list[int],
        prompts: Sequence[Prompt],
        keys: Sequence[int],
        rollouts: list[Rollout],
        peers: Peers,
    ) -> dict[int, Request]:
        """Returns the rows that have room to go on. The ids so far stay as they were sampled."""
        assert self._tools is not None
        calls = {
            row: [
                Call(
                    each["name"], each.get("arguments", {}), derive_seed(keys[row], made), prompts[row].where
                )
                for made, each in enumerate(_calls_of(rollouts[row]), rollouts[row].tool_calls)
            ]
            for row in rows
        }
        run = partial(self._tools.run, [call for row in rows for call in calls[row]], peers)
        outcomes, requests = iter(peers.once_for_these_samples(run)), {}
        for row in rows:
            prompt, rollout, results = prompts[row], rollouts[row], []
            for call, (text, has_failed) in zip(calls[row], outcomes, strict=False):
                results.append({"role": "tool", "name": call.name, "content": text})
                rollout.tool_calls += 1
                rollout.tool_failures += has_failed
            ids = rollout.completion_ids
            text = self._tools.text_of_results(results, self._tokenizer.decode(ids[-1:]))
            added = self._tokenizer.encode([text])[0].tolist()
            if added and (room := prompt.room - len(ids) - len(added)) > 0:
                rollout.tool_spans.append([len(ids), len(ids) + len(added)])
                ids += added
                rollout.completion += results
                requests[row] = Request(Prefix(prompt.ids + ids, prompt.images), keys[row], room)
        return requests


def _calls_of(rollout: Rollout) -> list[Turn]:
    calls = () if rollout.truncated else rollout.completion[-1].get("tool_calls") or ()
    return list(map(function_of, calls))


def _is_a_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
