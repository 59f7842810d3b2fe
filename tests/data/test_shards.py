"""Token shards as other projects write them, and documents that do not see each other."""

import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardtrain.data.formats import tokens
from shardtrain.data.preparing import parts
from shardtrain.errors import UserError
from tests.data.support import data_of, tokens_of, write_jsonl
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all

TEXTS = [b"First Citizen:", b"Before we proceed any further, hear me speak.", b"?", b"All: speak, speak."]
IDS = list(b"".join(TEXTS))
GPT = {
    "model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}},
    "batch": {"train_batch_size": 4, "micro_batch_size": 1},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "train": {"steps": 3},
}


def megatron(path, dtype="<i4", code=4, sequences=TEXTS, documents=(0, 1, 2, 3, 4)):
    lengths = np.array(list(map(len, sequences)), "<i4")
    places = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    path.with_suffix(".idx").write_bytes(
        header + b"".join(map(bytes, (lengths, places, np.array(documents, "<i8"))))
    )
    np.array(list(b"".join(sequences)), dtype).tofile(path)


def with_header(path, magic=20240520, version=1, dtype="<u2", width=0):
    header = np.array([magic, version, len(IDS), width] + [0] * 252, "<i4")
    path.write_bytes(header.tobytes() + np.array(IDS, dtype).tobytes())


def raw(dtype):
    return lambda path: np.array(IDS, dtype).tofile(path)


def cut_short(write):
    return lambda path: (write(path), path.write_bytes(path.read_bytes()[:-4]))


def read(path, **keys):
    return data_of(format="tokens", train=path, **{"seq_len": 1} | keys)


@pytest.mark.parametrize(
    ("name", "write", "keys"),
    [
        ("a.bin", megatron, {}),
        ("a.bin", megatron, {"token_dtype": "uint32"}),
        ("a.bin", lambda path: megatron(path, "<u2", 8), {}),
        ("a.bin", with_header, {}),
        ("a.bin", lambda path: with_header(path, 20240801, 7, "<u4"), {}),
        ("a.bin", lambda path: with_header(path, 278895051, 1, "<u4", 4), {}),
        ("a.bin", raw("<u2"), {}),
        ("a.npy", raw("<u2"), {}),
        ("a.npy", raw("<u4"), {"token_dtype": "uint32"}),
    ],
)
def test_a_shard_gives_its_ids(tmp_path, warnings, name, write, keys):
    (folder := tmp_path / "shards").mkdir()
    write(folder / name)
    assert tokens_of(read(folder, **keys).train) == IDS and warnings == []


@pytest.mark.parametrize(
    ("write", "keys", "message"),
    [
        (raw("<i4"), {}, "begins 70 0 105 0 114 0, .* such as uint32"),
        (raw("<i8"), {"token_dtype": "uint32"}, "such as int64"),
        (raw("<u2"), {"token_dtype": "uint32"}, "beyond any vocabulary"),
        (megatron, {"token_dtype": "uint16"}, r"its \.idx file says that it holds int32"),
        (with_header, {"token_dtype": "uint32"}, "its header says that it holds uint16"),
        (cut_short(megatron), {}, r"by its \.idx file it should have 312"),
        (cut_short(with_header), {}, "by its header it should have 1,180"),
        (lambda path: megatron(path, "<f4", 7), {}, "no index of token ids"),
        (lambda path: with_header(path, version=2), {}, "of version 2"),
        (lambda path: torch.save(torch.tensor(IDS), path), {}, "a zip archive"),
        (raw("<u2"), {"mask_documents": True}, "nothing says where the documents"),
    ],
)
def test_a_file_that_cannot_be_what_the_recipe_says_is_refused(tmp_path, write, keys, message):
    write(tmp_path / "a.bin")
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.bin", **keys)


def test_a_large_corpus_is_read_through_only_for_a_model_that_takes_its_size_from_it(
    train_here, tmp_path, cache, monkeypatch
):
    monkeypatch.setattr(tokens, "_ALWAYS_CHECKED", 0)
    ids = np.arange(100_000) % 50
    ids[1000] = 99  # between the probes
    np.save(tmp_path / "a.npy", ids)
    content = recipe(GPT, data={"format": "tokens", "train": "a.npy", "seq_len": 100, "shuffle": False})
    sized = recipe(content, model={"args": GPT["model"]["args"] | {"vocab_size": 50}})
    train_here(sized, "sized", stop_after=2)
    assert not list(cache.rglob("manifest.json"))
    with pytest.raises(UserError, match="token 99 is beyond the model's vocabulary of 50"):
        train_here(sized, "sized")
    assert len(train_here(content).weights["tokens.weight"]) == 100


def documents_in(data):
    """Each window's documents, told apart by their positions. Their first tokens are no targets."""
    batch, found = data.collate([data.train[index] for index in range(len(data.train))]), []
    for ids, targets, positions in zip(
        batch["input_ids"], batch["targets"], batch["position_ids"], strict=True
    ):
        assert torch.equal(targets[:-1], ids[1:].where(positions[1:] != 0, -100))
        assert ((positions.diff() == 1) | (positions[1:] == 0)).all()
        found.append(
            [bytes(part.tolist()) for part in ids.tensor_split((positions == 0).nonzero().flatten()[1:])]
        )
    return found


def test_documents_are_found_by_an_index_an_id_or_the_rows_that_they_came_from(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_BYTES", 20)
    expected = [[b"ab\n", b"c\n"], [b"d\ne\n", b"f"], [b"ghijk"]]
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": each} for each in ("ab", "c", "d\ne", "fghijkl")])
    assert documents_in(data_of(format="text", train=rows, seq_len=5, mask_documents=True)) == expected
    megatron(tmp_path / "a.bin", sequences=[b"ab\n", b"c\n", b"d\n", b"e\n"], documents=(0, 1, 2, 4))
    megatron(tmp_path / "b.bin", sequences=[b"fghijkl"], documents=(0, 1))
    assert documents_in(read(tmp_path / "*.bin", seq_len=5, mask_documents=True)) == expected
    expected[1] = [b"d\n", b"e\n", b"f"]
    assert documents_in(read(tmp_path / "*.bin", seq_len=5, mask_documents=True, eos_token_id=10)) == expected


@pytest.mark.slow
def test_masked_documents_train_as_each_would_alone_on_any_ranks(train_here, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=128, initializer_range=0.3, **sizes)
    )
    model.save_pretrained(tmp_path / "llama")
    megatron(tmp_path / "a.bin")
    data = {"format": "tokens", "train": str(tmp_path / "a.bin"), "seq_len": 18, "mask_documents": True}
    content = recipe(GPT, data=data | {"tokenizer": "bytes"}) | {"model": {"hf": str(tmp_path / "llama")}}

    optimizer, starts = torch.optim.SGD(model.parameters(), 0.1), np.cumsum([0, *map(len, TEXTS)]).tolist()
    for _ in range(3):  # a step takes all four windows
        losses = []
        for first in range(0, 72, 18):
            edges = [first, *(start for start in starts if first < start <= first + 18), first + 19]
            for ids in (torch.tensor(IDS[a:b]) for a, b in zip(edges, edges[1:], strict=False) if b - a > 1):  # noqa: RUF007
                losses.append(F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none"))
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()

    (folder := tmp_path / "ranks").mkdir()
    train_here(content, "resumed", stop_after=1)
    recipes = {
        "resumed": content | {"output_dir": str(tmp_path / "resumed"), "backend": BACKENDS["fsdp"]},
        "split": content | {"backend": {"context_parallel": 2}},
    }
    for run in train_all(folder, 2, recipes).values():
        assert largest_gap(run.weights, model.state_dict()) < 1e-5
