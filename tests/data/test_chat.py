import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.data.formats.chat import packing
from shardtrain.errors import UserError
from tests.data.support import SHARED, data_of, feed_of

BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def chat(*contents):
    return {
        "messages": [{"role": ["user", "assistant"][i % 2], "content": c} for i, c in enumerate(contents)]
    }


TWO_TURNS = chat("Hello é", "Hello there", "Hello there", "Bye 😀")


def whole_batch(data):
    return data.collate([data.train[index] for index in range(len(data.train))])


def scored(batch):
    return batch["targets"].flatten()[batch["scored"]].tolist()


def test_a_batch_is_shifted_padded_on_the_right_and_scored_on_replies(chats):
    batch = whole_batch(data_of(chat_template=BARE, **chats(chat("ab", "cd", "e", "f"), chat("g", "h"))))
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[*b"abcdef"], [*b"gh", 0, 0, 0, 0]],
        "targets": [[-100, *b"cd", -100, *b"f", -100], [*b"h", *[-100] * 5]],
        "scored": [1, 2, 4, 6],
    }


def test_bytes_have_a_template_of_their_own(chats):
    batch = whole_batch(data_of(**chats(TWO_TURNS)))
    assert (
        bytes(batch["input_ids"][0].tolist()).decode().startswith("user: Hello é\n\nassistant: Hello there")
    )
    assert bytes(scored(batch)).decode() == "Hello there\n\nBye 😀\n\n"


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        pytest.param(None, "Hello there<|end|>\nBye 😀<|end|>\n", id="the tokenizer's own"),
        pytest.param(
            "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}",
            "Hello there<|end|>Bye 😀<|end|>",
            id="no generation prompt",
        ),
        pytest.param(
            "{% for m in messages %}<|start|>{{ m.content }}\n{% endfor %}<|end|>",
            "Hello there\n<|start|>Bye 😀\n<|end|>",
            id="an ending after the last turn only",
        ),
        pytest.param(
            "{% for m in messages %}<|start|>{{ '[last]' if loop.last }}{{ m.content }}<|end|>{% endfor %}",
            "Hello there<|end|>Bye 😀<|end|>",
            id="a turn that changes once another follows",
        ),
        pytest.param(
            "{% for m in messages %}<|start|>{% if m.role == 'user' %}{{ m.content }}{% else %}\n"
            "  {%- generation -%}\n  >{{ m.content }}\n  {%- endgeneration %}\n"
            "{% endif %}<|end|>{% endfor %}",
            ">Hello there>Bye 😀",
            id="generation tags",
        ),
    ],
)
def test_the_tokens_are_those_of_transformers_and_only_replies_are_learned(
    chats, tokenizer, tokenizer_folder, template, learned
):
    batch = whole_batch(data_of(tokenizer=tokenizer_folder, chat_template=template, **chats(TWO_TURNS)))
    expected = tokenizer.apply_chat_template(TWO_TURNS["messages"], chat_template=template)["input_ids"]
    assert batch["input_ids"].tolist() == [expected]
    assert tokenizer.decode(scored(batch)) == learned


def test_a_replys_first_token_is_learned_when_it_takes_in_the_space_before_it(
    chats, tokenizer, tokenizer_folder
):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    data = data_of(tokenizer=tokenizer_folder, chat_template=template, **chats(chat("Hello", "quick fox")))
    assert scored(whole_batch(data)) == tokenizer.encode(" quick fox<|end|>")


def test_the_saved_tokenizer_has_the_recipes_template(chats, tokenizer_folder, tmp_path):
    from transformers import AutoTokenizer

    data_of(tokenizer=tokenizer_folder, chat_template=BARE, **chats(TWO_TURNS)).save_tokenizer(
        tmp_path / "final"
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == BARE


@pytest.mark.parametrize(
    "row",
    [
        {"system": "s", "instruction": "a", "input": "b", "output": "c"},
        {
            "system": "s",
            "conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}],
        },
        {"system": "s", "conversations": None} | chat([{"type": "text", "text": "a\n\nb"}], "c"),
    ],
)
def test_each_way_to_write_a_chat_reads_the_same(chats, row):
    assert bytes(data_of(**chats(row)).train[0].tokens) == b"system: s\n\nuser: a\n\nb\n\nassistant: c\n\n"


def test_chats_are_read_from_parquet(chats, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist([TWO_TURNS]), tmp_path / "a.parquet")
    assert (
        data_of(format="chat", train=tmp_path / "a.parquet").fingerprint
        == data_of(**chats(TWO_TURNS)).fingerprint
    )


@pytest.mark.parametrize(
    ("overlong", "kept", "said"),
    [
        ("cut", [b"abcd", b"efgh"], "1 cut to 4 tokens and 1 dropped for having no reply"),
        ("drop", [b"abcd"], "2 dropped for having more than 4 tokens"),
    ],
)
def test_long_chats_are_counted_also_from_a_warm_cache(chats, warnings, overlong, kept, said):
    keys = chats(chat("ab", "cd"), chat("ef", "ghi"), chat("jklm", "n"))
    for _ in range(2):
        data = data_of(seq_len=4, overlong=overlong, chat_template=BARE, **keys)
        assert [bytes(sample.tokens) for sample in data.train] == kept
    assert sum(f"of 3 chats, {said}" in warning for warning in warnings) == 2


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"text": "a"}, {}, "chats.jsonl:2: a chat needs 'messages'.*has: text"),
        ({"messages": "a"}, {}, "chats.jsonl:2: 'messages' must be a list"),
        ({"messages": ["a"]}, {}, r"chats.jsonl:2: 'messages\[0\]' must be an object"),
        ({"messages": [{"role": "robot", "content": "a"}]}, {}, "chats.jsonl:2: .* role 'robot'"),
        ({"instruction": "a"}, {}, "chats.jsonl:2: 'output' must be text"),
        (chat("a", True), {}, r"chats.jsonl:2: 'messages\[1\].content' must be text, not true"),
        (chat("a"), {}, "chats.jsonl:2: the chat has no reply"),
        (TWO_TURNS, {"seq_len": 2}, "none of its 2 chats is left"),
        (TWO_TURNS, {"chat_template": "{% for %}"}, "TemplateSyntaxError"),
        (TWO_TURNS, {"chat_template": "{{ messages.clear() }}"}, "SecurityError"),
        (TWO_TURNS, {"chat_template": "{{ messages[0].content }}"}, "leaves a reply's content out"),
    ],
)
def test_a_bad_chat_or_template_is_one_message(chats, row, keys, message):
    with pytest.raises(UserError, match=message):
        data_of(**chats(TWO_TURNS, row), **keys)


def test_a_model_without_a_tokenizer_is_told_so(chats, tmp_path):
    pytest.importorskip("transformers").GPT2Config().save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=r"Set data\.tokenizer to `bytes`"):
        data_of(tokenizer=tmp_path / "model", **chats(TWO_TURNS))


def test_in_a_pack_positions_restart_and_no_chat_predicts_the_next(chats):
    keys = chats(chat("a", "bc"), chat("d", "efg"), chat("h", "i"))
    batch = whole_batch(data_of(pack=True, seq_len=6, chat_template=BARE, **keys))
    assert batch["input_ids"].tolist() == [[*b"abc", 0, 0, 0], [*b"defghi"]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1]]
    assert batch["targets"].tolist() == [[*b"bc", *[-100] * 4], [*b"efg", -100, *b"i", -100]]


def test_packing_changes_neither_the_chats_nor_which_are_held_out(chats, monkeypatch):
    monkeypatch.setattr(packing, "_CHATS_PACKED_TOGETHER", 7)
    keys = chats(*(chat(str(n), "x" * (1 + n % 9)) for n in range(40))) | {
        "eval_fraction": 0.2,
        "seq_len": 64,
    }
    plain, packed = data_of(**keys), data_of(pack=True, **keys)
    for singles, packs in [(plain.train, packed.train), (plain.eval, packed.eval)]:
        assert len(packs) < len(singles)
        unpacked = [bytes(member.tokens) for members in packs for member in members]
        assert sorted(unpacked) == sorted(bytes(single.tokens) for single in singles)


def test_ranks_take_equally_many_steps_over_packs_that_do_not_divide(chats):
    keys = chats(*(chat("a", "b" * (length - 1)) for length in [5, 5, 5, 2, 4, 4, 4, 4]))
    feeds = [feed_of(2, 1, rank, 2, pack=True, seq_len=8, chat_template=BARE, **keys) for rank in (0, 1)]
    weights = [[step.micro_batches[0].samples for step in feed.train()] for feed in feeds]
    assert weights == [[1, 1, 1], [1, 1, 0]]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(lengths=st.lists(st.integers(1, 20), max_size=40))
def test_packs_hold_each_chat_once_and_no_two_could_be_merged(lengths):
    packs = packing.best_fit(lengths, 20)
    assert sorted(index for members in packs for index in members) == list(range(len(lengths)))
    loads = sorted(sum(lengths[index] for index in members) for members in packs)
    assert all(load <= 20 for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > 20


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
def test_real_chats_pack_tightly():
    packs = data_of(format="chat", train=SHARED / "self_instruct.jsonl", pack=True, seq_len=2048).train
    assert sum(len(member.tokens) for members in packs for member in members) > 0.97 * 2048 * len(packs)
