"""Rows are read as the tools that document them read them, and no field is dropped in silence."""

import json

import pytest

from shardtrain.errors import UserError
from tests.data.support import data_of, learnt
from tests.data.templates import FULL, PLAIN, call, reply, result, template, user

ONE = "<user>q<end><assistant>«a<end>»"
TWO = ONE + "<user>Q<end><assistant>«A<end>»"
LAST_ONLY = "<user>q<end><assistant>a<end><user>Q<end><assistant>«A<end>»"
WITH_INPUT = "<user>q\n\ni<end><assistant>«a<end>»"
TOOL_USE = (
    '[{"type": "function", "function": {"name": "f"}}]'
    '<user>q<end><assistant>«<call>f{"x": 1}</call><end>»<tool>t<end><assistant>«a<end>»'
)


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


ROWS = {
    "OpenAI: weight": (
        {"messages": [user("q"), reply("a", weight=0), user("Q"), reply("A", weight=1)]},
        LAST_ONLY,
    ),
    "OpenAI: refusal": ({"messages": [user("q"), reply(None, refusal="a", tool_calls=[])]}, ONE),
    "OpenAI: functions": (
        {
            "functions": [{"name": "f"}],
            "messages": [
                user("q"),
                reply(None, function_call={"name": "f", "arguments": '{"x":1}'}),
                {"role": "function", "name": "f", "content": "t"},
                reply("a"),
            ],
        },
        TOOL_USE,
    ),
    "TRL: a prompt's replies get no loss": (
        {"prompt": [user("q"), reply("a"), user("Q")], "completion": [reply("A")]},
        LAST_ONLY,
    ),
    "TRL: plain text takes no template": (
        {"prompt": "The sky is", "completion": " blue."},
        "The sky is« blue.\n»",
    ),
    "TRL: tools as JSON text": (
        {
            "tools": '[{"type": "function", "function": {"name": "f"}}]',
            "messages": [user("q"), call({"x": 1}), result("t"), reply("a")],
        },
        TOOL_USE,
    ),
    "reasoning among the parts": (
        {
            "messages": [
                user("q"),
                reply([{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]),
            ]
        },
        "<user>q<end><assistant>«<think>r</think>a<end>»",
    ),
    "axolotl: train": (
        {"messages": [user("q"), reply("a", train=False), user("Q", train=True), reply("A")]},
        "<user>q<end><assistant>a<end><user>«Q»<end><assistant>«A<end>»",
    ),
    "axolotl: train_detail": (
        {
            "messages": [
                user("q"),
                reply(
                    "abcde",
                    train_detail=[
                        {"begin_offset": 0, "end_offset": 0, "train": False},
                        {"begin_offset": 1, "end_offset": 2, "train": True},
                    ],
                ),
            ]
        },
        "<user>q<end><assistant>a«bc»de«<end>»",
    ),
    "axolotl: segments": (
        {"segments": [{"label": False, "text": "q"}, {"label": True, "text": "a"}]},
        "q«a»",
    ),
    "axolotl: role and value": (
        {"conversations": [{"role": "user", "value": "q"}, {"role": "model", "value": "a"}]},
        ONE,
    ),
    "LLaMA-Factory: history": (
        {"instruction": "Q", "input": "", "output": "A", "history": [["q", "a"]]},
        TWO,
    ),
    "LLaMA-Factory: function_call": (
        {
            "tools": '[{"name": "f"}]',
            "conversations": shared(
                ("human", "q"),
                ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
                ("observation", "t"),
                ("gpt", "a"),
            ),
        },
        TOOL_USE,
    ),
    "Dolly": ({"instruction": "q", "context": "i", "response": "a", "id": 7}, WITH_INPUT),
    "another case": ({"Instruction": "q", "Input": "i", "OUTPUT": "a"}, WITH_INPUT),
    "messages as JSON text": ({"messages": json.dumps([user("q"), reply("a")])}, ONE),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_documented_form_is_read_as_its_tool_reads_it(chats, warnings, name):
    row, expected = ROWS[name]
    assert (learnt(data_of(chat_template=FULL, seq_len=999, **chats(row)).train), warnings) == (
        [expected],
        [],
    )


def test_a_rows_variables_reach_the_template(chats):
    row = {"messages": [user("q"), reply("a")], "chat_template_kwargs": {"mood": "calm"}}
    assert learnt(data_of(chat_template="{{ mood }}" + PLAIN, **chats(row)).train) == ["calm" + ONE]


def test_a_developer_is_the_system_to_a_template_that_knows_none(chats):
    known = template("{{ '<' + m.role + '>' + m.content + '<end>' if m.role != 'developer' }}")
    row = {"messages": [{"role": "developer", "content": "d"}, user("q"), reply("a")]}
    assert learnt(data_of(chat_template=known, **chats(row)).train) == ["<system>d<end>" + ONE]


def test_parquet_rows_do_not_take_on_each_others_keys(chats, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [
        {"messages": [user("q"), call({"city": "Oslo"})], "tools": [{"name": "f"}]},
        {
            "messages": [user("q"), call({"n": 1}), result("t"), reply("a")],
            "tools": [{"name": "f", "strict": True}],
        },
    ]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    keys = {"chat_template": FULL, "seq_len": 999}
    from_parquet = learnt(data_of(format="chat", train=tmp_path / "a.parquet", **keys).train)
    assert from_parquet == learnt(data_of(**chats(*rows), **keys).train)
    assert "null" not in "".join(from_parquet)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_field_that_is_not_read_is_named(chats, tmp_path, warnings, kind):
    row, path = {"instruction": "q", "output": "a", "rationale": "r", "row_id": "1"}, tmp_path / f"a.{kind}"
    if kind == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist([row]), path
        )
    else:
        path.write_text(json.dumps(row) if kind == "jsonl" else f"{','.join(row)}\n{','.join(row.values())}")
    for _ in ("cold", "warm"):
        data_of(format="chat", train=path)
    assert [f"not trained on: 'rationale' (1 row). The first is at {path}" in said for said in warnings] == [
        True
    ] * 2


def test_replies_that_are_empty_or_switched_off_get_no_loss(chats, warnings):
    rows = [
        {"messages": [user("q"), reply("a", weight=0)]},
        {"instruction": "q", "output": " "},
        {"prompt": "q", "completion": ""},
        {"messages": [user("q"), reply(""), user("r"), reply("b")]},
    ]
    (sample,) = learnt(data_of(**chats(*rows)).train)
    assert sample == "user: q\n\nassistant: \n\nuser: r\n\nassistant: «b\n\n»"
    assert "3 dropped for having no reply with a loss" in warnings[0]
    assert warnings[1].endswith("chats.jsonl:2 and 2 more: an empty reply gets no loss.")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("q"), reply("a", weight=0.5)]}, r"'messages\[1\].weight' must be 0, 1"),
        ({"messages": [user("q"), call("{broken")]}, "'arguments' .* must be a JSON object"),
        ({"messages": [user("q"), reply("", tool_calls=[5])]}, "a tool call .* must be an object"),
        ({"messages": [user([{"type": "image_url"}]), reply("a")]}, "no processor for images"),
        ({"messages": [user("q"), reply("a", train_detail=[{}])]}, "must be a list of objects"),
        ({"messages": [user("q"), call({"x": "\ud83d"})]}, "half of a character"),
        ({"messages": [user("q"), call("[" * 5000)]}, "nested too deeply"),
        ({"prompt": "q", "completion": "a", "label": False}, "labelled as a bad reply"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "has: prompt, chosen, rejected"),
        ({"instruction": "q", "output": "a", "history": ["q"]}, "'history' must be a list of"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused_with_its_line(chats, row, message):
    with pytest.raises(UserError, match=rf"chats\.jsonl:1: .*{message}"):
        data_of(chat_template=FULL, **chats(row))
