"""Weights, tokenizers and models that would train to a wrong result are put right, or refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtrain.errors import UserError
from tests.support import supervised as tiny
from tests.support.ranks import recipe

pytestmark = pytest.mark.slow

BAG = """
import torch

class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(300, 300))
    def forward(self, input_ids, position_ids=None):
        return self.table[input_ids].cumsum(1)
"""


@pytest.fixture
def classify(tmp_path):
    stored = tiny.saved(
        tmp_path / "bert", tiny.bert(id2label=dict(enumerate(tiny.CLASSES[::-1]))), tiny.tokenizer()
    )
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(12, 0), text="text", label="label")
    return {
        "model": {"hf": stored},
        "data": {"format": "labelled", "train": rows},
        "batch": {"train_batch_size": 4, "micro_batch_size": 4},
        "optimizer": {"name": "sgd", "lr": 1e-9},
        "train": {"steps": 1},
    }


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_head_with_its_classes_in_another_order_is_taken_by_name(train_here, classify, tmp_path, lora):
    run = train_here(recipe(classify, model={"init_from": classify["model"]["hf"], "lora": lora}))
    stored = load_file(tmp_path / "bert" / "model.safetensors")
    torch.testing.assert_close(run.weights["classifier.weight"], stored["classifier.weight"].flip(0))


def test_files_that_lack_a_part_of_the_body_are_refused_and_the_advice_works(train_here, classify, tmp_path):
    weights = load_file(file := tmp_path / "bert" / "model.safetensors")
    del weights[name := "bert.encoder.layer.1.output.dense.weight"]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=f"lacks 1 weight of the model's body, such as {name}"):
        train_here(classify)
    meant = {"pretrained": False, "init_from": classify["model"]["hf"], "init_except": [name]}
    assert "Done" in train_here(recipe(classify, model=meant)).log


def test_embeddings_grow_for_added_tokens_and_not_for_another_tokenizer(train_here, classify, tmp_path):
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write('{"text": "zebra", "label": "good"}\n')
    (extended := tiny.tokenizer()).add_tokens(["zebra"])
    run = train_here(recipe(classify, data={"tokenizer": tiny.saved(tmp_path / "extended", extended)}))
    assert len(run.weights["bert.embeddings.word_embeddings.weight"]) == 19
    file = tmp_path / "extended" / "tokenizer.json"
    file.write_text(file.read_text().replace('"cat"', '"lynx"'))
    with pytest.raises(UserError, match="gives other ids than the tokenizer of"):
        train_here(recipe(classify, data={"tokenizer": str(file.parent)}), "other")


def test_packing_is_refused_for_a_model_that_cannot_be_checked(train_here, classify, tmp_path):
    (code := tmp_path / "bag.py").write_text(BAG)
    (chats := tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 8)
    data = {"format": "chat", "train": str(chats), "pack": True, "seq_len": 64}
    with pytest.raises(UserError, match=r"could not be checked\. Set data\.pack: false"):
        train_here(classify | {"model": {"factory": f"{code}:Bag"}, "data": data})
