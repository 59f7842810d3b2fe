"""What `eval_fraction` holds out is never trained on."""

import random

import pytest

from shardtrain.data.order.holdout import hold_out_spread
from shardtrain.errors import UserError
from tests.data.support import data_of, tokens_of, write_jsonl

TEXTS = [f"text {number:02}" for number in range(60)]
ROWS = {
    "labelled": lambda text, n: {"text": text, "label": n % 2},
    "pairs": lambda text, n: {"source": text, "target": f"reply {n}"},
    "chat": lambda text, n: {"instruction": text, "output": f"reply {n}"},
    "preferences": lambda text, n: {"prompt": text, "chosen": f" yes {n}", "rejected": " no"},
}


def texts_in(data, samples):
    """Which of `TEXTS` each sample holds."""
    batches = (data.collate([samples[index]]) for index in range(len(samples)))
    decoded = (data.tokenizer.decode(batch["input_ids"][0].tolist()) for batch in batches)
    return [text for shown in decoded for text in TEXTS if text in shown]


def file_of(path, kind, texts):
    if kind in ("labelled", "pairs"):
        pytest.importorskip("transformers")
    return write_jsonl(path, [ROWS[kind](text, n) for n, text in enumerate(texts)])


@pytest.mark.parametrize(("kind", "keys"), [*((kind, {}) for kind in ROWS), ("chat", {"pack": True})])
def test_rows_with_one_text_or_prompt_stay_on_one_side(tmp_path, kind, keys):
    path = file_of(tmp_path / "a.jsonl", kind, random.Random(0).sample(TEXTS * 3, 180))
    data = data_of(format=kind, train=path, eval_fraction=0.1, **keys)
    trained, held_out = set(texts_in(data, data.train)), set(texts_in(data, data.eval))
    assert (len(trained), len(held_out), len(trained | held_out)) == (54, 6, 60)


@pytest.mark.parametrize(("copies", "keys"), [(1, {}), (3, {"group_copies": False})])
def test_without_copies_or_their_grouping_the_rows_are_evenly_spread(tmp_path, copies, keys):
    path = file_of(tmp_path / "a.jsonl", "chat", TEXTS * copies)
    data = data_of(format="chat", train=path, eval_fraction=0.1, **keys)
    assert texts_in(data, data.eval) == list(hold_out_spread(TEXTS * copies, 0.1)[1])


def test_one_source_does_not_train_on_what_another_holds_out(tmp_path):
    orders = {"a.jsonl": TEXTS, "b.jsonl": TEXTS[::-1]}
    mixture = [{"train": file_of(tmp_path / name, "chat", texts)} for name, texts in orders.items()]
    data = data_of(format="chat", mixture=mixture, eval_fraction=0.1)
    held_out = set(texts_in(data, data.eval))
    assert held_out and held_out.isdisjoint(texts_in(data, data.train))


def test_a_much_copied_row_is_not_the_evaluation(tmp_path):
    path = file_of(tmp_path / "a.jsonl", "chat", TEXTS[:1] * 200 + TEXTS[1:3])
    data = data_of(format="chat", train=path, eval_fraction=0.5)
    assert len(data.eval) == 1


def test_with_one_prompt_for_all_the_replies_are_kept_apart(tmp_path, chats):
    data = data_of(**chats(*({"instruction": "Write", "output": t} for t in TEXTS * 2)), eval_fraction=0.1)
    assert len(data.eval) == 12 and set(texts_in(data, data.eval)).isdisjoint(texts_in(data, data.train))
    with pytest.raises(UserError, match="their copies leave none to train on"):
        data_of(**chats(*[{"instruction": "Write", "output": "it"}] * 9), eval_fraction=0.1)


@pytest.mark.parametrize("seq_len", [1, 8, 13])
def test_copies_of_a_held_out_document_are_cut_from_the_text(tmp_path, seq_len):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS * 3])
    data = data_of(format="text", train=path, seq_len=seq_len, eval_fraction=0.1)
    trained, held_out = (bytes(tokens_of(side)).decode().split("\n") for side in (data.train, data.eval))
    assert set(TEXTS[43:59]) <= set(held_out) and set(TEXTS[42:]).isdisjoint(trained)
    assert trained[:41] == TEXTS[:41] and trained.count(TEXTS[0]) == 3


def test_copies_of_an_image_stay_on_one_side(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for number in range(30):
        (folder := tmp_path / "pets" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image.new("L", (2, 2), number % 10).save(folder / f"{number}.png")
    data = data_of(format="images", train=tmp_path / "pets", image_size=2, eval_fraction=0.2)
    trained, held_out = ({side[i][0].max() for i in range(len(side))} for side in (data.train, data.eval))
    assert (len(trained), len(held_out)) == (8, 2)
