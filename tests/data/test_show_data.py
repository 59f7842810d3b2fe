import json

import numpy as np
import pytest

from shardtrain.cli import main
from shardtrain.terminal import log
from tests.data.support import write_jsonl
from tests.data.templates import PLAIN, reply, user


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    for name in ("handlers", "level", "propagate"):  # the program sets these
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*flags, **data):
        recipe = {"model": {"name": "gpt"}, "data": data, "train": {"steps": 1}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe, default=str))
        with pytest.raises(SystemExit) as ended:
            main(["show-data", str(tmp_path / "recipe.yaml"), *flags])
        return ended.value.code, *capsys.readouterr()

    return run


def test_chats_are_shown_with_the_loss_marked_and_counted(show, tmp_path):
    rows = [{"messages": [user("é\x1b[2J"), reply("😀")]}, {"messages": [user("q"), reply("a" * 50)]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert show("data.seq_len=32", format="chat", train="a.jsonl") == (
        0,
        "What gets a loss is between ⟦ and ⟧.\n\n"
        "--- sample 1: 31 tokens, 6 with a loss\nuser: é\\x1b[2J\n\nassistant: ⟦😀\n\n⟧\n\n"
        f"--- sample 2: 32 tokens, 12 with a loss\nuser: q\n\nassistant: ⟦{'a' * 12}⟧\n\n"
        "training samples  2\n"
        "data.train        2 chats, 63 tokens, 18 tokens with a loss, 1 cut to 32 tokens\n",
        f"data.train: reads 1 file: {path}\n"
        "warning: data.train: of 2 chats, 1 cut to 32 tokens. A larger data.seq_len keeps more.\n",
    )


def test_a_pack_is_decoded_by_its_tokenizer(show, tmp_path, tokenizer_folder):
    write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Hello", "output": "Bye"}] * 2)
    _, out, _ = show(format="chat", train="a.jsonl", tokenizer=tokenizer_folder, pack=True)
    assert "<|start|>user\nHello<|end|>\n<|start|>assistant\n⟦Bye<|end|>\n⟧" * 2 in out
    assert "replies end at    <|end|> (1)" in out


def test_windows_are_shown_as_text_or_ids_from_either_split(show, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefg")
    np.save(tmp_path / "a.npy", np.arange(4))
    assert "\nd⟦efg⟧\n" in show("--eval", format="text", train="a.txt", seq_len=3, eval_fraction=0.5)[1]
    assert "\n0⟦ 1 2 3⟧\n" in show(format="tokens", train="a.npy", seq_len=3)[1]
    status, _, error = show("--eval", format="text", train="a.txt", seq_len=3)
    assert (status, "has no held-out data" in error) == (2, True)


def test_a_users_stream_is_described(show, tmp_path):
    (tmp_path / "task.py").write_text(
        "import torch\n"
        "class Rows(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self): return iter([{'x': torch.ones(2)}] * 9)\n"
        "def dataset(split): return Rows() if split == 'train' else None\n"
    )
    assert show("-n", "1", factory="task.py:dataset")[1] == (
        "--- sample 1\nbatch['x']: float32 [1, 2]: 1, 1\n\ntraining samples  a stream\n"
    )


def test_a_templates_file_is_found_beside_the_recipe(show, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"instruction": "q", "output": "a"}])
    (tmp_path / "chat.jinja").write_text(PLAIN)
    assert "<assistant>⟦a<end>⟧" in show(format="chat", train="a.jsonl", chat_template="chat.jinja")[1]
    status, _, error = show(format="chat", train="a.jsonl", chat_template="chats.jinja", add_bos=True)
    assert status == 2
    assert "Did you mean chat.jinja?" in error
    assert "has an effect only with data.format: text" in error
