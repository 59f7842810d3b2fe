"""Rows with images: their forms, their tokens, and what is refused before training."""

import base64
import http.server
import io
import json
import shutil
import struct
import threading
import zlib

import pytest
import torch
from PIL import Image

from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.opening import open_data
from shardtrain.data.preview import previews
from shardtrain.errors import UserError
from shardtrain.hf.towers import BLANK_AT
from tests.data.support import config_of, write_jsonl
from tests.support import seeing
from tests.support.seeing import chat, write_image

REPLY = {"role": "assistant", "content": "this"}


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processors")
    for name in seeing.CONFIGS:
        seeing.processor(name).save_pretrained(folder / name)
    return folder


@pytest.fixture
def opened(tmp_path, processors):
    write_image(tmp_path / "a.png")
    write_image(tmp_path / "b.png", (16, 16), 1)

    def open_rows(*rows, model="qwen3_vl", **keys):
        train = {"train": write_jsonl(tmp_path / "rows.jsonl", rows)} if rows else {}
        open_rows.config = config = config_of(**{"format": "chat"} | train | keys)
        return open_data(config, ModelConfig(hf=str(processors / model)), TaskConfig(), seed=0)

    return open_rows


def asking(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "what?"}]}, REPLY]}


def batch_of(data, *indices):
    return data.collate([data.train[index] for index in indices or [0]])


@pytest.mark.parametrize("model", seeing.CONFIGS)
def test_a_batch_is_the_processors_own_and_only_replies_get_a_loss(opened, tmp_path, model):
    row = chat(["a.png", "b.png"])
    row["messages"] += chat(["a.png"], "and?", "that")["messages"]
    row["images"] += ["a.png"]
    batch = batch_of(data := opened(row, model=model))
    theirs = seeing.encoded(seeing.processor(model), tmp_path, row["messages"], row["images"])
    assert batch.keys() - {"targets", "scored"} == theirs.keys() - {"labels", "attention_mask"}
    assert all(torch.equal(batch[key], theirs[key]) for key in batch.keys() & theirs.keys())
    assert data.tokenizer.decode(batch["targets"].flatten()[batch["scored"]].tolist()) == "this<end>that<end>"


def test_every_form_of_a_row_gives_the_same_batch(opened, tmp_path):
    encoded = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    tagged = [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "this"}]
    forms = [
        chat(["a.png"]),
        {"messages": chat(["a.png"])["messages"], "image": "a.png"},
        {"messages": [{"role": "user", "content": "what?"}, REPLY], "images": ["a.png"]},
        {"prompt": chat(["a.png"])["messages"][:1], "completion": [REPLY], "images": [{"path": "a.png"}]},
        {"prompt": "what?", "completion": "this", "image": str(tmp_path / "a.png")},
        {"conversations": tagged, "images": '["a.png"]'},
        {"instruction": "<image>what?", "output": "this", "images": ["a.png"]},
        *(asking({"type": "image", key: "a.png"}) for key in ("image", "path", "url")),
        asking({"type": "image", "image": (tmp_path / "a.png").as_uri()}),
        asking({"type": "image", "base64": encoded}),
        asking(
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}", "detail": "low"}}
        ),
    ]
    data = opened(*forms)
    first, *others = (batch_of(data, index) for index in range(len(forms)))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_column_of_bytes_is_the_same_data_as_files(opened, tmp_path):
    import datasets

    rows = [chat(["a.png"]), chat([]), chat(["b.png", "a.png"])]
    stored = [row | {"images": [Image.open(tmp_path / name) for name in row["images"]]} for row in rows]
    for image in (image for row in stored for image in row["images"]):
        image.load(), setattr(image, "filename", "")  # or `datasets` keeps only its path
    (folder := tmp_path / "set").mkdir()
    datasets.Dataset.from_list(stored).to_parquet(folder / "train.parquet")
    expected = batch_of(opened(*rows), 0, 1, 2)
    for train in (folder / "train.parquet", f"hf:{folder}"):
        torch.testing.assert_close(batch_of(opened(train=train), 0, 1, 2), expected, rtol=0, atol=0)


def test_show_data_marks_each_image_and_its_tokens(opened):
    data = opened(chat(["a.png", "b.png"]), max_image_size=12)
    (shown,) = previews(data, opened.config, 0, held_out=False, count=1)
    assert "".join(f"«{text}»" if trained else text for text, trained in shown.runs) == (
        "<s><turn>u:<boi>[image a.png, 12×8: 6 tokens]<eoi><boi>[image b.png, 12×12: 9 tokens]<eoi>what?<end>"
        "<turn>a:«this<end>»"
    )
    assert data.counts["data.train"].items() >= {"images": 2, "tokens of images": 15}.items()


def test_a_cut_never_splits_an_image(opened):
    row = chat(["a.png"])
    row = {"messages": row["messages"] + chat(["b.png"])["messages"], "images": ["a.png", "b.png"]}
    second = opened(row).train[0].images[1]
    for seq_len, images in ((second.start + 1, 1), (second.stop - 1, 1), (second.stop, 2)):
        batch = batch_of(opened(row, seq_len=seq_len))
        assert len(batch["image_grid_thw"]) == images
        assert (batch["input_ids"] == 5).sum() == batch["image_grid_thw"].prod(1).sum() // 4


def test_a_batch_with_no_image_ends_with_a_blank_that_has_no_loss(opened):
    batch = batch_of(opened(chat([]), chat([], reply="longer"), chat(["a.png"])), 0, 1)
    width = int(batch[BLANK_AT])
    assert (batch["input_ids"][0, width:] == 5).all() and (batch["input_ids"] == 5).sum() == 16
    assert (batch["targets"][:, width - 1 :] == -100).all()


def test_text_can_be_mixed_in(opened, tmp_path):
    (text := tmp_path / "text.txt").write_text("an <img> tag " * 20)
    mixture = [
        {"train": write_jsonl(tmp_path / "rows.jsonl", [chat(["a.png"])])},
        {"train": text, "format": "text"},
    ]
    data = opened(mixture=mixture, seq_len=40)
    of_chat, of_text = (source[0] for source in data.train.datasets)
    alone, both = data.collate([of_text]), data.collate([of_text, of_chat])
    assert alone[BLANK_AT] == 40 and BLANK_AT not in both
    assert both["mm_token_type_ids"].sum(1).tolist() == (both["input_ids"] == 5).sum(1).tolist() == [0, 6]


def huge_png(side):
    """Only its header says so."""
    Image.new("1", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + (small := file.getvalue())[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(["gone.png"]), r"gone\.png is missing"),
        (chat(["."]), "is missing"),
        (chat(["half.png"]), r"half\.png is damaged"),
        (chat(["rows.jsonl"]), "is no image"),
        (chat(["huge.png"]), "more than 80,000,000 pixels"),
        (chat(["huger.png"]), "more than 80,000,000 pixels"),
        (chat(["thin.png"]), "processor refuses an image.*aspect ratio"),
        (chat(["a.png"]) | {"images": ["a.png", "b.png"]}, "1 placeholder.*2 images"),
        (chat(["a.png"]) | {"images": []}, "1 placeholder.*0 images"),
        (chat([]) | {"images": ["a.png"]}, "0 placeholders.*1 image"),
        ({"instruction": "<image><image>", "output": "this", "image": "a.png"}, "2 placeholders.*1 image"),
        (chat([], "<img>"), "holds <img>"),
        (chat([3]), "must be a path or its bytes"),
        (asking({"type": "image", "base64": "a"}), "base64 cannot be read"),
        (asking({"type": "video"}), "reads text and images only"),
    ],
)
def test_a_bad_image_is_named_with_its_row(opened, tmp_path, row, message):
    (tmp_path / "half.png").write_bytes((tmp_path / "b.png").read_bytes()[:400])
    (tmp_path / "huge.png").write_bytes(huge_png(9_000))
    (tmp_path / "huger.png").write_bytes(huge_png(100_000))
    write_image(tmp_path / "thin.png", (900, 2))
    with pytest.raises(UserError, match=rf"rows\.jsonl:2: .*{message}"):
        opened(chat(["a.png"]), row)


def test_a_url_is_never_fetched(opened, tmp_path):
    import datasets

    class Recording(http.server.BaseHTTPRequestHandler):
        def handle(self):
            connections.append(self.client_address)

    connections, server = [], http.server.HTTPServer(("127.0.0.1", 0), Recording)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/a.png"
    try:
        parts = ({"type": "image", "url": url}, {"type": "image_url", "image_url": {"url": url}})
        for row in (chat([url]), *map(asking, parts)):
            with pytest.raises(UserError, match=r"rows\.jsonl:1: an image is a URL"):
                opened(row)
        table = datasets.Dataset.from_list(
            [{"prompt": "what?", "completion": "this", "image": {"path": url, "bytes": None}}]
        )
        features = table.features.copy() | {"image": datasets.Image()}
        schema = datasets.Features(features).arrow_schema
        (folder := tmp_path / "set").mkdir()
        import pyarrow.parquet

        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(table.to_list(), schema), folder / "train.parquet"
        )
        with pytest.raises(UserError, match="row 1: an image is a URL"):
            opened(train=f"hf:{folder}")
    finally:
        server.shutdown()
        server.server_close()
    assert not connections


def test_the_data_is_known_by_its_images_and_not_by_their_place(opened, tmp_path):
    first = opened(chat(["a.png"]))
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    assert opened(chat(["copy.png"])).fingerprint == first.fingerprint
    write_image(tmp_path / "a.png", seed=5)
    with pytest.raises(UserError, match=r"a\.png has changed"):
        batch_of(first)
    write_image(tmp_path / "copy.png", seed=5)
    assert opened(train=tmp_path / "rows.jsonl").fingerprint != first.fingerprint
    (tmp_path / "copy.png").unlink()
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .*is missing"):
        opened(train=tmp_path / "rows.jsonl")


def test_rows_with_one_question_are_held_out_by_their_images(opened, tmp_path):
    names = [write_image(tmp_path / f"{seed}.png", seed=seed).name for seed in range(10)]
    data = opened(*(chat([name], reply=reply) for name in names for reply in "ab"), eval_fraction=0.2)
    trained, held = (
        {part[i].images[0].content for i in range(len(part))} for part in (data.train, data.eval)
    )
    assert (len(trained), len(held), trained & held) == (8, 2, set())


def test_what_cannot_take_images_is_refused(opened, tokenizer_folder):
    for keys, message in [
        ({"model": tokenizer_folder}, "rows.jsonl:1: .*no processor for images"),
        ({"pack": True}, "cannot be packed"),
        ({"image_args": {"sise": 3}}, "image_args.sise"),
        (
            {"chat_template": "{% for m in messages %}{{ m.content }};{% endfor %}"},
            "rows.jsonl:1: .*template",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            opened(chat(["a.png"]), **keys)


def test_a_processors_own_template_is_used_and_exported(opened, processors, tmp_path):
    shutil.copytree(processors / "llava", source := tmp_path / "older")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": seeing.template("llava")}))
    (source / "chat_template.jinja").unlink()
    for row in (chat([]), chat(["a.png"])):
        data = opened(row, model=source)
        assert data.tokenizer.decode(data.train[0].tokens.tolist()).endswith("what?<end><turn>a:this<end>")
    data.files_format.save_preprocessing(tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == seeing.template("llava")
