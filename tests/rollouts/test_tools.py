"""Tool calls over several turns: in other people's templates, and in a real run."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.formats.prompts import PromptFormat
from shardtrain.data.opening import open_data
from shardtrain.errors import UserError
from shardtrain.hf.byte_tokenizer import save_byte_tokenizer
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.rollouts import Author
from shardtrain.sampling.sampler import Completion
from tests.support.frozen import turn, write_rows
from tests.support.rollouts import SIZES, lines_of

ENDS = ["<|im_end|>", "<|eot_id|>", "<|observation|>", "<|user|>", "</s>", "<end>"]
QUESTION = [turn("user", "Add them.")]
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}@{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


def add(a: int, b: str) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other, in digits.
    """
    return a + int(b)


async def echo(text: str) -> str:
    """Repeats a text.

    Args:
        text: The text.
    """
    raise ValueError(f"no {text}")


def lengths(completions, **_):
    return [len(json.dumps(each)) % 7 for each in completions]


def calling(*calls):
    listed = [
        {"id": f"call{n:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return turn("assistant", "") | {"tool_calls": listed}


def save_tokenizer(folder, template, **settings):
    save_byte_tokenizer(folder, template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>", "extra_special_tokens": ENDS})
    tokenizer.save_pretrained(folder)
    return tokenizer


class Scripted:
    """A sampler, as a server might be one."""

    def __init__(self, tokenizer, *replies):
        self.replies, self.prefixes = [tokenizer.encode(reply) for reply in replies], []

    def complete(self, requests, sampling, vision):
        for request in requests:
            self.prefixes.append(request.prefix.ids)
            ids = self.replies.pop(0)
            ids = ids[: 1 + next(n for n, token in enumerate(ids) if token in sampling.stop_tokens)]
            return [Completion(ids, [0.0] * len(ids), 0.0, has_stopped=True)]
        return []


def rolled_out(folder, sampler, **keys):
    task = TaskConfig(tools=[f"{__file__}:add", f"{__file__}:echo"], **keys)
    path = write_rows(folder / "rows.jsonl", [{"prompt": QUESTION}])
    config = DataConfig(format="prompts", train=path, tokenizer=str(folder))
    data = open_data(config, ModelConfig(name="gpt"), task, seed=0, reader=PromptFormat)
    return Author(data.files_format, data.stop_tokens).roll_out([data.train[0]], [0], Peers(), sampler)[0]


@pytest.mark.parametrize(
    "family", ["qwen2_5", "qwen3_instruct_2507", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "glm4moe"]
)
def test_calls_are_read_and_answered_as_the_models_template_writes_them(tmp_path, family):
    source = Path(pytest.importorskip("trl").__file__).with_name("chat_templates") / f"{family}.jinja"
    tokenizer = save_tokenizer(tmp_path, source.read_text())
    calls = [("add", {"a": 7, "b": "35"}), ("echo", {"text": "{way}"})][: 1 if "llama" in family else 2]
    results = [
        turn("tool", text) | {"name": name, "tool_call_id": f"call{n:05}"}
        for n, ((name, _), text) in enumerate(zip(calls, ["42", "{'error': 'no {way}'}"], strict=False))
    ]

    def render(*turns):
        return tokenizer.apply_chat_template(
            QUESTION + list(turns), tokenize=False, add_generation_prompt=True
        )

    written = render(calling(*calls), *results).removeprefix(render())
    sampler = Scripted(tokenizer, written, "It is 42.</s>")
    rollout = rolled_out(tmp_path, sampler)
    assert tokenizer.decode(rollout.completion_ids) == written + "It is 42.</s>"
    asked, *answers, last = rollout.completion
    assert [tuple(call["function"].values()) for call in asked["tool_calls"]] == calls
    assert [each["content"] for each in (*answers, last)] == [each["content"] for each in results] + [
        "It is 42."
    ]
    ((start, stop),) = rollout.tool_spans
    assert (
        "42" in tokenizer.decode(rollout.completion_ids[start:stop])
        and rollout.tool_failures == len(calls) - 1
    )
    assert sampler.prefixes[1] == sampler.prefixes[0] + rollout.completion_ids[:stop]


@pytest.mark.parametrize(
    ("call", "keys", "roles"),
    [
        ('@add{"a": 1, "b": "2"}', {}, "atata"),
        ('@exec{"code": "1"}', {}, "atata"),
        ('@add{"a": 1, "b": "2"}', {"max_tool_calling_iterations": 1}, "ata"),
        ('@add{"a": 1, "b": "2"}', {"max_completion_length": 29}, "a"),
        ('@add{"a": 1, "b": }', {}, "a"),
    ],
)
def test_a_completion_ends_without_a_call_a_turn_or_room(tmp_path, call, keys, roles):
    tokenizer = save_tokenizer(tmp_path, TEMPLATE)
    rollout = rolled_out(tmp_path, Scripted(tokenizer, f"{call}<end>", f"{call}<end>", "3<end>"), **keys)
    assert "".join(message["role"][0] for message in rollout.completion) == roles
    assert ("not found" in str(rollout.completion)) == ("exec" in call)


def test_a_tokenizers_own_way_to_read_a_reply_comes_first(tmp_path):
    calls = {"open": "!", "close": "?", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}}}
    own = {"start_anchor": "a:", "fields": fields | {"content": {"close": "<end>", "content": "text"}}}
    tokenizer = save_tokenizer(tmp_path, TEMPLATE, response_template=own)
    sampler = Scripted(tokenizer, '!{"name": "add", "arguments": {"a": 1, "b": "2"}}?<end>', "3<end>")
    assert [message["content"] for message in rolled_out(tmp_path, sampler).completion] == ["", "3", "3"]


def test_a_template_without_tools_is_refused(tmp_path):
    save_tokenizer(tmp_path, "{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    with pytest.raises(UserError, match="does not show tools"):
        rolled_out(tmp_path, None)


def test_a_run_trains_on_the_sampled_tokens_and_not_on_the_results(train_here, tmp_path):
    tokenizer = save_tokenizer(tmp_path, TEMPLATE)
    tools = [transformers.utils.get_json_schema(add)]
    chats = [
        {
            "messages": [
                *QUESTION,
                calling(("add", {"a": a, "b": "1"})),
                turn("tool", str(a + 1)),
                turn("assistant", "ok"),
            ],
            "tools": tools,
        }
        for a in (1, 2, 30, 400)
    ]
    start = {
        "model": {"architecture": "llama", "args": SIZES | {"num_hidden_layers": 1}},
        "data": {
            "format": "chat",
            "train": write_rows(tmp_path / "chats.jsonl", chats),
            "tokenizer": str(tmp_path),
        },
        "batch": {"train_batch_size": 4, "micro_batch_size": 4},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 120},
    }
    policy = train_here(start, "policy").folder / "final"
    task = {"rewards": [f"{__file__}:lengths"], "tools": [f"{__file__}:add"], "max_completion_length": 60}
    run = train_here(
        {
            "model": {"hf": str(policy)},
            "task": task,
            "data": {
                "format": "prompts",
                "train": write_rows(tmp_path / "rows.jsonl", [{"prompt": QUESTION}]),
            },
            "batch": {"train_batch_size": 8, "micro_batch_size": 4},
            "optimizer": {"name": "sgd", "lr": 0.1},
            "train": {"steps": 1},
        }
    )
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(policy), []
    prompt = tokenizer.apply_chat_template(QUESTION, tools=tools, add_generation_prompt=True)["input_ids"]
    for line in lines_of(run):
        ids = torch.tensor(prompt + line["completion_ids"])
        logprobs = (
            model(ids[None])
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(1)
            .gather(1, ids[len(prompt) :, None])
        )
        is_result = [
            any(start <= n < stop for start, stop in line["tool_spans"]) for n in range(len(logprobs))
        ]
        losses.append(-line["advantage"] * logprobs[~torch.tensor(is_result)])
    torch.cat(losses).mean().backward()
    assert run.column("tools/call_frequency")[0] > 0.5 and run.column("grad_norm")[0] > 0.01
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            run.weights[name], parameter.data - 0.1 * parameter.grad, atol=1e-6, rtol=1e-5
        )
