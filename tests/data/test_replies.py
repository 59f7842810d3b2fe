"""A reply is all that the model must write."""

import pytest

from shardtrain.errors import UserError
from tests.data import templates as t
from tests.data.support import data_of, learnt
from tests.data.templates import call, reply, result, user

THOUGHTS = [user("q"), reply("a", reasoning_content="r"), user("Q"), reply("A", reasoning_content="R")]
TOOL_USE = [user("q"), call('{"x":"é<"}'), result("t"), reply("a"), user("Q"), call({})]
CALL = '<call>f{"x": "é<"}</call>'

CASES = {
    "reasoning before the content": (
        t.FULL,
        THOUGHTS,
        ["<user>q<end><assistant>«<think>r</think>a<end>»<user>Q<end><assistant>«<think>R</think>A<end>»"],
    ),
    "calls before it and reasoning after": (
        t.BACKWARDS,
        [user("q"), call({}, "a", thinking="r"), result("t"), reply("A")],
        ["<user>q<end><assistant>«<call>f{}</call>a<think>r</think><end>»<tool>t<end><assistant>«A<end>»"],
    ),
    "arguments as JSON text": (
        t.FULL,
        TOOL_USE[:4],
        [f"<user>q<end><assistant>«{CALL}<end>»<tool>t<end><assistant>«a<end>»"],
    ),
    "a greeting first, two replies running, and a question last": (
        t.FULL,
        [reply("a", reasoning="r"), reply("b"), user("q")],
        ["<assistant>«<think>r</think>a<end>»<assistant>«b<end>»<user>q<end>"],
    ),
    "earlier reasoning is dropped": (
        t.FORGETS,
        THOUGHTS,
        [
            "<user>q<end><assistant>«<think>r</think>a<end>»",
            "<user>q<end><assistant>a<end><user>Q<end><assistant>«<think>R</think>A<end>»",
        ],
    ),
    "earlier reasoning is cut from the content": (
        t.FORGETS,
        [user("q"), reply("<think>r</think>a"), user("Q"), reply("b"), user("?"), reply("A")],
        [
            "<user>q<end><assistant>«<think>r</think>a<end>»",
            "<user>q<end><assistant>a<end><user>Q<end><assistant>«b<end>»<user>?<end><assistant>«A<end>»",
        ],
    ),
    "the next role's tag ends a turn": (
        t.OPEN_ENDED,
        TOOL_USE,
        [f"<user>q<assistant>«{CALL}<tool>»t<assistant>«a<user>»Q<assistant>«<call>f{{}}</call><tool>»"],
    ),
    "the next role's name ends a turn": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}",
        [user("q"), reply("a"), user("Q"), reply("A")],
        ["user: q\nassistant: «a\nuser:» Q\nassistant: «A\nuser:»"],
    ),
    "each kind of turn has its own ending": (
        t.CHANNELS,
        [user("q"), call({}), result("t"), reply("a"), user("Q"), reply("A", reasoning_content="R")],
        [
            "<start>user<say>q<end><start>assistant« to=f{}<call>»<start>tool<say>t<end>"
            "<start>assistant«<say>a<end>»<start>user<say>Q<end>"
            "<start>assistant«<analysis>R<end><start>assistant<say>A<return>»"
        ],
    ),
    "no generation prompt": (
        t.INSTRUCTIONS,
        TOOL_USE,
        [f"[INST]q[/INST]«{CALL}</s>»[RESULT]t[/RESULT]«a</s>»[TOOLS][INST]Q[/INST]«<call>f{{}}</call></s>»"],
    ),
    "a prompt that replies do not continue": (
        t.CONCATENATES,
        [user("q"), call({"x": 1}), result("t"), reply("<b>a")],
        ['<user>q<end><assistant>«f{"x": 1}<end>»<tool>t<end><assistant>«<b>a<end>»'],
    ),
    "a result inside the reply": (
        t.INLINE_RESULTS,
        [user("q"), call({}, "a"), result("t"), reply("A")],
        [
            "<user>q<end><assistant>«<call>f{}</call>a<result>»",
            "<user>q<end><assistant><call>f{}</call><result>ta<end><assistant>«A<end>»",
        ],
    ),
    "generation tags and a weight": (
        t.TAGGED,
        [user("q"), reply("a", weight=0), user("Q"), reply("A")],
        ["<user>q<end><assistant>a<end><user>Q<end><assistant>«A<end>»"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_all_of_each_reply_is_learnt_and_nothing_else(chats, warnings, case):
    template, messages, expected = CASES[case]
    tools = [{"name": "f"}] if template is t.INSTRUCTIONS else None
    data = data_of(chat_template=template, seq_len=999, **chats({"messages": messages, "tools": tools}))
    assert (learnt(data.train), warnings) == (expected, [])


def test_without_splitting_the_dropped_reasoning_is_named(chats, warnings):
    data = data_of(chat_template=t.FORGETS, split_chats=False, **chats({"messages": THOUGHTS}))
    assert learnt(data.train) == [
        "<user>q<end><assistant>«a<end>»<user>Q<end><assistant>«<think>R</think>A<end>»"
    ]
    assert "leaves out earlier replies' reasoning (see data.split_chats) in 1 chat" in warnings[0]


def test_the_samples_of_a_chat_are_held_out_together(chats):
    rows = [{"messages": [user(str(number)), *THOUGHTS[1:]]} for number in range(8)]
    data = data_of(chat_template=t.FORGETS, eval_fraction=0.25, **chats(*rows))
    trained, held_out = ([text[len("<user>")] for text in learnt(split)] for split in (data.train, data.eval))
    assert (len(trained), len(held_out)) == (12, 4)
    assert set(trained).isdisjoint(held_out)


@pytest.mark.parametrize(
    ("template", "calls"),
    [(t.PLAIN, 1), (None, 1), (t.CHANNELS, 2)],
    ids=["plain", "bytes", "first call only"],
)
def test_a_call_that_the_template_leaves_out_is_refused(chats, template, calls):
    calling = reply(None, tool_calls=call({})["tool_calls"] * calls)
    keys = chats({"messages": [user("q"), reply("a")]}, {"messages": [user("q"), calling]})
    with pytest.raises(UserError, match=r"chats\.jsonl:2: .* leaves out a tool call of message 2"):
        data_of(chat_template=template, **keys)


@pytest.mark.parametrize(
    ("template", "row", "said"),
    [
        (t.PLAIN, {"messages": THOUGHTS}, "the replies' reasoning"),
        (t.PLAIN, {"messages": [user("q"), reply("a")], "tools": [{"name": "f"}]}, "'tools'"),
        (t.FULL, {"messages": [user("q", name="Ann"), reply("a")]}, "'name'"),
        (t.CHANNELS, {"messages": [user("q"), call({}, "Let me see.")]}, "the content beside tool calls"),
        (
            t.template("{{ m.content + '<end>' if m.role != 'system' }}"),
            {"system": "Be brief.", "instruction": "q", "output": "a"},
            "system messages",
        ),
    ],
)
def test_what_else_the_template_leaves_out_is_named(chats, warnings, template, row, said):
    data_of(chat_template=template, **chats(row))
    (warning,) = warnings
    assert f"leaves out {said} in 1 chat, first at" in warning
    assert warning.endswith("chats.jsonl:1.")


def test_a_template_in_which_nothing_ends_a_reply_is_named(chats, warnings):
    data_of(
        chat_template=t.template("{{ m.content }}", after=""), **chats({"instruction": "q", "output": "a"})
    )
    assert "does not learn to stop" in warnings[0]


@pytest.mark.parametrize(
    "template",
    [
        "{{ c.name }}{{ c.arguments | tojson }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.function.name + c.function.arguments if m.content is none }}",
    ],
)
@pytest.mark.parametrize("nested", [True, False])
def test_a_call_is_given_in_the_form_that_the_template_takes(chats, template, nested):
    function = {"name": "f", "arguments": {"x": True}}
    calling = reply("", tool_calls=[{"function": function} if nested else function])
    turn = "<{{ m.role }}>{{ m.content or '' }}{% for c in m.tool_calls %}" + template + "{% endfor %}<end>"
    data = data_of(chat_template=t.template(turn), **chats({"messages": [user("q"), calling]}))
    assert learnt(data.train) == ['<user>q<end><assistant>«f{"x": true}<end>»']


def test_a_template_is_read_from_a_file_and_an_edit_is_noticed(chats, tmp_path):
    keys = chats({"instruction": "q", "output": "a"}) | {"chat_template": tmp_path / "chat.jinja"}
    for ending in ("<end>", "<stop>"):
        (tmp_path / "chat.jinja").write_text(t.PLAIN.replace("<end>", ending) + "\n")
        assert learnt(data_of(**keys).train) == [f"<user>q{ending}<assistant>«a{ending}»"]


@pytest.fixture(scope="module")
def tagged_tokenizer(tokenizer_folder, tmp_path_factory):
    from transformers import AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(tokenizer_folder), tmp_path_factory.mktemp("tagged")
    tokenizer.add_tokens(["<user>", "<tool>", "<end>", "<call>", "</call>", "<return>"])
    tokenizer.save_pretrained(folder)
    return tokenizer, folder


@pytest.mark.parametrize(
    ("template", "stops"),
    [(t.FULL, ["<end>"]), (t.OPEN_ENDED, ["<user>", "<tool>"]), (t.CHANNELS, ["<return>", "<call>"])],
)
def test_the_tokens_that_end_a_reply_are_offered(chats, tagged_tokenizer, template, stops):
    tokenizer, folder = tagged_tokenizer
    keys = chats({"messages": TOOL_USE}) | {"tokenizer": folder, "chat_template": template, "seq_len": 999}
    for _ in ("cold", "warm"):
        assert tokenizer.convert_ids_to_tokens(list(data_of(**keys).stop_tokens)) == stops


def test_an_eos_ends_a_reply_where_the_models_own_template_does_not(chats, tokenizer_folder, tmp_path):
    from transformers import AutoTokenizer

    bare = AutoTokenizer.from_pretrained(tokenizer_folder)
    bare.chat_template = t.template("{{ m.content }}", after="")
    bare.save_pretrained(tmp_path / "bare")
    data = data_of(tokenizer=tmp_path / "bare", **chats({"instruction": "Hello", "output": " there"}))
    tokens, in_reply = data.train[0]
    assert bare.decode(tokens[in_reply].tolist()) == " there<|end|>"
    assert data.stop_tokens == (bare.eos_token_id,)


def test_a_template_that_leaves_out_what_a_reply_answers_is_refused(chats):
    template = t.template("{{ m.content + '<end>' if m.role != 'tool' }}")
    row = {"messages": [user("q"), reply("a"), {"role": "tool", "content": "result"}, reply("b")]}
    with pytest.raises(UserError, match="leaves out message 3, which the reply answers"):
        data_of(chat_template=template, **chats(row))


def test_a_templates_date_is_the_same_on_every_day(chats):
    template = "{{ strftime_now('%d %b %Y') }}" + t.PLAIN
    (sample,) = learnt(data_of(chat_template=template, **chats({"instruction": "q", "output": "a"})).train)
    assert sample.startswith("01 Jan 2026")
