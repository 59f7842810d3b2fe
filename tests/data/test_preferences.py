import csv
import json

import pytest

from shardtrain.data.preview import previews
from shardtrain.errors import UserError
from tests.data.support import config_of, data_of, learnt, write_jsonl
from tests.support.frozen import TEMPLATE, turn

ASKED, GOOD, BAD = turn("user", "Sky?"), turn("assistant", "Blue"), turn("assistant", "Red")
AS_CHATS = ["<user>Sky?</><assistant>«Blue</>»", "<user>Sky?</><assistant>«Red</>»"]
AS_TEXT = ["The sky is« blue\n»", "The sky is« black\n»"]
FINE = {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}


@pytest.fixture
def keys(tmp_path):
    def of(*rows, **more):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        return {"format": "preferences", "train": path, "chat_template": TEMPLATE} | more

    return of


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " black"}, AS_TEXT),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, AS_TEXT),
        ({"prompt": "2+2=", "chosen": "4", "rejected": "[5]"}, ["2+2=«4\n»", "2+2=«[5]\n»"]),
        (FINE, AS_CHATS),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, AS_CHATS),
        (
            {"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
            AS_CHATS,
        ),
        ({"prompt": [ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, AS_CHATS),
        (FINE | {"prompt": "Sky?"}, AS_CHATS),
        ({"prompt": [ASKED], "chosen": "Blue", "rejected": "Red"}, AS_CHATS),
        ({"system": "", "question": "Sky?", "chosen": "Blue", "rejected": "Red"}, AS_CHATS),
        ({"Query": "Sky?", "Chosen": "Blue", "Rejected": "Red"}, AS_CHATS),
        (
            {"system": "Be", "prompt": "Sky?", "chosen": "Blue", "rejected": "Red"},
            [f"<system>Be</>{chat}" for chat in AS_CHATS],
        ),
        (
            FINE | {"chosen": [GOOD, turn("tool", "Dusk"), BAD], "rejected": [BAD, ASKED]},
            [f"{AS_CHATS[0]}<tool>Dusk</><assistant>«Red</>»", f"{AS_CHATS[1]}<user>Sky?</>"],
        ),
        (
            {
                "conversations": [{"from": "human", "value": "Sky?"}],
                "chosen": {"from": "gpt", "value": "Blue"},
                "rejected": {"from": "gpt", "value": "Red"},
            },
            AS_CHATS,
        ),
        (FINE | {"system": "Be"}, [f"<system>Be</>{chat}" for chat in AS_CHATS]),
        (
            {"chosen": [ASKED, BAD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, BAD]},
            [f"<user>Sky?</><assistant>Red</>{chat}" for chat in AS_CHATS],
        ),
    ],
)
def test_each_shape_of_row_scores_the_two_replies(keys, warnings, row, expected):
    assert learnt(data_of(**keys(row)).train[0]) == expected
    assert not warnings


def test_a_table_holds_messages_as_json(tmp_path):
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([map(str.title, FINE), map(json.dumps, FINE.values())])
    assert learnt(data_of(format="preferences", train=path, chat_template=TEMPLATE).train[0]) == AS_CHATS


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a", "completion": "b", "label": True}, "needs 'chosen' and 'rejected'"),
        (FINE | {"rejected": None}, "needs 'chosen' and 'rejected'"),
        (FINE | {"chosen": {"text": "Blue"}}, "'chosen' must be text, or a list of messages"),
        (FINE | {"chosen": []}, "'chosen' must be text, or a list of messages"),
        (FINE | {"rejected": "Red"}, "must both be text"),
        ({name: str(turns) for name, turns in FINE.items()}, "'chosen' holds messages as Python prints"),
        (FINE | {"rejected": [turn("robot", "Red")]}, r"'rejected\[0\]' has the role 'robot'"),
        (FINE | {"chosen": [GOOD | {"weight": 0}]}, "switches a message's loss"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ({"ask": "Sky?", "chosen": "Blue", "rejected": "Red"}, "no prompt.*This row has: ask"),
        ({"prompt": "", "chosen": "It is blue", "rejected": "It is red"}, "no prompt"),
        ({"prompt": "Sky?", "chosen": " ", "rejected": "Red"}, "the chosen reply is empty"),
        (FINE | {"chosen": [turn("assistant", "")]}, "the chosen reply is empty"),
        ({"chosen": [ASKED, GOOD], "rejected": [turn("user", "Sea?"), BAD]}, "must have one prompt"),
        ({"prompt": "Sea?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "'prompt' is not theirs"),
    ],
)
def test_a_bad_row_is_named_with_its_line(keys, row, problem):
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{problem}"):
        data_of(**keys(FINE, row))


def test_a_row_without_a_prompt_is_refused_among_rows_that_have_one(keys):
    replies = {"chosen": "It is blue", "rejected": "It is red"}
    with pytest.raises(UserError, match=r"rows.jsonl:1: the row has no prompt, and others.*rows.jsonl:2"):
        data_of(**keys(replies, replies | {"prompt": "Sky?"}))


def test_what_is_cut_dropped_or_unread_is_said(keys, warnings):
    rows = [
        FINE | {"score_chosen": 8},
        FINE | {"rejected": [GOOD]},
        FINE | {"prompt": [turn("user", "x" * 40)]},
        FINE | {"chosen": [turn("assistant", "y" * 40)]},
    ]
    pairs = data_of(**keys(*rows, seq_len=32)).train
    assert [learnt(pairs[index])[0] for index in range(len(pairs))] == [
        AS_CHATS[0],
        "<user>Sky?</><assistant>«yyyyyyyy»",
    ]
    said = " ".join(warnings)
    for words, line in (("cut to 32 tokens", 4), ("in the first 32 tokens", 3), ("the same reply twice", 2)):
        assert f"{words} (first at {keys(*rows)['train']}:{line})" in said
    assert "'score_chosen' (1 row)" in said
    assert len(data_of(**keys(*rows, seq_len=32, overlong="drop")).train) == 1
    with pytest.raises(UserError, match="none of its 4 pairs is left"):
        data_of(**keys(*rows, seq_len=8))


def test_show_data_prints_both_replies(keys):
    shown = previews(data_of(**keys(FINE)), config_of(**keys(FINE)), 0, held_out=False, count=1)
    replies = [(title.partition(":")[0], runs[-1].text) for title, runs in shown]
    assert replies == [("sample 1, chosen", "Blue</>"), ("sample 1, rejected", "Red</>")]
