"""`shardtrain generate` writes what the saved weights would in a plain loop, or under transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.models.gpt import GPT
from shardtrain.terminal import printable
from tests.support.ranks import AWKWARD, TASKS, recipe

OLD = Path(__file__).parents[1] / "fixtures" / "format-1"
SIZES = {"dim": 32, "layers": 1, "heads": 2}
BERT = {
    "architecture": "bert",
    "args": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
}
TEXT = {
    "model": {"name": "gpt", "args": SIZES},
    "data": {"format": "text", "train": TASKS, "seq_len": 8},
    "batch": {"train_batch_size": 8},
    "optimizer": {"lr": 0.01},
    "train": {"steps": 20},
}


@pytest.fixture
def written(cli):
    def written(*arguments):
        result = cli("generate", *map(str, arguments))
        assert result.status == 0, result.err
        return result.out.removesuffix("\n")

    return written


def rows_file(folder, rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_the_built_in_gpt_writes_past_its_context_from_any_folder(train_with_cli, written, tmp_path):
    _, run = train_with_cli(TEXT)
    model = GPT(**SIZES, vocab_size=256, context=8)
    model.load_state_dict(load_file(run / "final" / "model.safetensors"))
    ids = list(b"def ")
    for _ in range(20):
        ids.append(int(model(torch.tensor([ids[-8:]]))[0, -1].argmax()))
    expected = printable(bytes(ids).decode(errors="replace"))
    alone = shutil.copytree(run / "final", tmp_path / "alone")
    for path in (run, alone, run / "checkpoints" / "step-00000020"):
        assert written(path, "def ", "--max-new-tokens", 20) == expected
    draws = [
        written(run, "", "--temperature", 1, "--max-new-tokens", 20, "--seed", seed) for seed in (0, 0, 1)
    ]
    assert draws[0] == draws[1] != draws[2]
    assert written(run, "def ", "--max-new-tokens", 20, "--temperature", 9, "--top-k", 1) == expected


def test_a_chat_model_gets_its_own_template_and_stops_at_the_end_of_its_reply(
    train_with_cli, written, tmp_path
):
    pytest.importorskip("jinja2")
    (template := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}$$\n{% endfor %}"
        "{{ 'a>' if add_generation_prompt }}"
    )
    replies = {"cow": "møø \x1b[0m", "owl": "hoot"}
    chats = [{"instruction": animal, "output": sound} for animal, sound in replies.items()]
    data = {
        "format": "chat",
        "train": rows_file(tmp_path, chats),
        "seq_len": 24,
        "chat_template": str(template),
    }
    _, run = train_with_cli(recipe(TEXT, data=data, batch={"train_batch_size": 2}, train={"steps": 60}))
    template.unlink()
    assert written(run / "final", "cow") == r"møø \x1b[0m"
    assert written(run, "owl") == "hoot"
    assert written(run, "u>owl$$\na>", "--raw").startswith("u>owl$$\na>hoot$$")


def test_what_cannot_write_is_named(train_with_cli, cli):
    ids = recipe(TEXT, data={"format": "tokens", "train": str(OLD / "tokens.npy")}, train={"steps": 1})
    own, tokens = (
        str(train_with_cli(content, name)[1]) for name, content in {"a": AWKWARD, "b": ids}.items()
    )
    for arguments, words in {
        (own, "x"): "the model of a factory",
        (tokens, "x"): "has no tokenizer",
        (tokens, "é", "--tokenizer", "bytes"): "The prompt has token 195",
        (tokens, "x", "--top-k", "2"): "--temperature",
        (tokens, "x", "--base", "."): "has all of its weights",
    }.items():
        result = cli("generate", *arguments)
        assert (result.status, result.out) == (2, "") and words in result.err


@pytest.mark.slow
def test_lora_writes_what_peft_does(train_with_cli, written, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = shutil.copytree(OLD / "llama", tmp_path / "llama")
    content = recipe(TEXT, data={"tokenizer": "bytes"}, optimizer={"lr": 0.05})
    _, run = train_with_cli(content | {"model": {"hf": str(base), "lora": {"r": 4}}})
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), run / "final"
    )
    ids = model.generate(torch.tensor([list(b"def ")]), max_new_tokens=9, do_sample=False)[0].tolist()
    model.save_pretrained(tmp_path / "by-peft")
    expected = printable(bytes(ids).decode(errors="replace"))
    assert (
        written(tmp_path / "by-peft", "def ", "--max-new-tokens", 9, "--tokenizer", "bytes", "--raw")
        == expected
    )
    moved = base.rename(tmp_path / "moved")
    for path in (run, run / "final"):
        assert written(path, "def ", "--max-new-tokens", 9, "--base", moved) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"init_lora_weights": "gaussian"}, None),
        ({"init_lora_weights": "orthogonal", "modules_to_save": ["norm"]}, None),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [32], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"use_dora": True}, "use_dora"),
        ({"use_rslora": True}, "use_rslora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [(0, 1), (0, 1)]}, "layer_replication"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
    ],
)
def test_pefts_adapters_write_what_peft_does_or_are_refused(cli, tmp_path, settings, refusal):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(OLD / "llama")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    result = cli("generate", str(tmp_path), "def ", "--max-new-tokens=9", "--tokenizer=bytes", "--raw")
    if refusal:
        assert result.status == 2 and refusal in result.err
    else:
        ids = model.generate(torch.tensor([list(b"def ")]), max_new_tokens=9, do_sample=False)[0].tolist()
        assert result.out == printable(bytes(ids).decode(errors="replace")) + "\n"


@pytest.mark.slow
def test_seq2seq_writes_its_target_and_a_classifier_is_refused(train_with_cli, written, cli, tmp_path):
    pytest.importorskip("transformers")
    rows = rows_file(tmp_path, [{"source": "a", "target": "one"}, {"source": "bbb", "target": "two"}])
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    content = recipe(TEXT, data={"format": "pairs", "train": rows}, batch={"train_batch_size": 2})
    content |= {"model": {"architecture": "t5", "args": sizes}}
    _, run = train_with_cli(recipe(content, train={"steps": 60}))
    assert [written(run, source) for source in ("a", "bbb")] == ["one", "two"]
    data = {"format": "labelled", "text_field": "source", "label_field": "target"}
    _, run = train_with_cli(recipe(content, model=BERT, data=data, train={"steps": 1}), "classifier")
    assert "BertForSequenceClassification, which writes no text" in cli("generate", str(run), "a").err
