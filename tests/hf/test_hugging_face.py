"""Hugging Face models, tiny and random, against plain transformers and peft."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from shardtrain.cli import main
from shardtrain.errors import UserError
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all
from tests.support.split_models import as_remote_code

transformers, peft, tokenizers = map(pytest.importorskip, ("transformers", "peft", "tokenizers"))
pytestmark = pytest.mark.slow
load = transformers.AutoModelForCausalLM.from_pretrained

WORDS = [f"w{number}" for number in range(28)]
SEQ_LEN = 12
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
SMALL = {
    "vocab_size": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
LLAMA = {
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
DISTANCE_FROM_THE_BASE = """
import torch

def loss(model, batch):
    with torch.no_grad(), model.disable_adapter():
        base = model(batch["input_ids"]).logits
    return (model(batch["input_ids"]).logits - base - 1).square().mean()
"""
ARCHITECTURES = {
    "gpt2": {
        "n_embd": 12,
        "n_layer": 2,
        "n_head": 3,
        "n_positions": 64,
        "resid_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
    },
    "llama": LLAMA,
    "mixtral": LLAMA | {"num_local_experts": 2},  # its files are laid out otherwise than its modules
    "qwen3_moe": LLAMA
    | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "head_dim": 4},
    "bloom": {"hidden_size": 12, "n_layer": 1, "n_head": 3},  # it takes no position_ids
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    vocabulary = {word: number for number, word in enumerate(["<eos>", "<unk>", "user", "assistant", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    torch.manual_seed(0)
    for name, sizes in ARCHITECTURES.items():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **SMALL, **sizes)
        )
        model.save_pretrained(folder / name, max_shard_size="4KB" if name == "llama" else "1GB")
        tokenizer.save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / "tokenizer")
    tokenizer.add_tokens(["<new>", "<newer>"])
    tokenizer.save_pretrained(folder / "longer-tokenizer")
    (folder / "new-words.txt").write_text("w1 <new> w2 " * 20)
    (folder / "task.py").write_text(DISTANCE_FROM_THE_BASE)

    def phrase(length):
        return " ".join(WORDS[number] for number in torch.randint(len(WORDS), (length,)))

    (folder / "text.txt").write_text(phrase(5 * SEQ_LEN + 1))
    chats = [
        {
            "messages": [
                {"role": "user", "content": phrase(1 + n % 3)},
                {"role": "assistant", "content": phrase(1 + n)},
            ]
        }
        for n in range(7)
    ]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return folder


def on_text(files, name, **sections):
    text = str(files / "text.txt")
    base = {
        "model": {"hf": str(files / name)},
        "data": {
            "format": "text",
            "train": text,
            "eval": text,
            "seq_len": SEQ_LEN,
            "tokenizer": str(files / "tokenizer"),
        },
        "batch": {
            "train_batch_size": 6,
            "micro_batch_size": 1,
        },  # more than the five windows: one batch has all
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": 2},
    }
    return recipe(base, **sections)


def on_chats(files, name, pack, **sections):
    chats = {
        "format": "chat",
        "train": str(files / "chats.jsonl"),
        "eval": None,
        "seq_len": 32,
        "chat_template": TEMPLATE,
        "pack": pack,
    }
    return on_text(files, name, data=chats, batch={"train_batch_size": 8, "micro_batch_size": 2}, **sections)


def on_new_words(files, name, **sections):
    text = str(files / "new-words.txt")
    data = {"train": text, "eval": text, "tokenizer": str(files / "longer-tokenizer")}
    return on_text(files, name, data=data, **sections)


def text_windows(files, text="text.txt", tokenizer="tokenizer"):
    ids = transformers.AutoTokenizer.from_pretrained(files / tokenizer)((files / text).read_text()).input_ids
    return torch.tensor(ids).unfold(0, SEQ_LEN + 1, SEQ_LEN)


def two_steps(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def text_loss(files, model):
    windows = text_windows(files)
    return model(windows, labels=windows).loss


LORA = {"lora": {"r": 2, "alpha": 6}}


@pytest.fixture(scope="module")
def runs(files, tmp_path_factory):
    cases = {"mixtral": on_text(files, "mixtral", backend=BACKENDS["fsdp"])}
    for label, backend in BACKENDS.items():
        cases[f"gpt2-{label}"] = on_text(files, "gpt2", backend=backend)
        cases[f"llama-{label}"] = on_text(
            files, "llama", backend=backend | {"activation_checkpointing": True}
        )
        cases[f"fresh-{label}"] = on_text(
            files, "gpt2", backend=backend, model={"pretrained": False, "args": {"n_layer": 3}}
        )
        cases[f"lora-{label}"] = on_text(
            files, "gpt2", backend=backend, model=LORA, optimizer={"name": "soap", "eps": 1e-4}
        )
        cases[f"packed-{label}"] = on_chats(files, "llama", pack=True, backend=backend)
    for label in ("fsdp", "zero3"):
        low = BACKENDS[label] | {"precision": "bf16", "activation_checkpointing": True}
        against_base = LORA | {"loss": f"{files}/task.py:loss"}
        recomputed = BACKENDS[label] | {"activation_checkpointing": True}
        cases[f"disabled-{label}"] = on_text(files, "qwen3_moe", backend=recomputed, model=against_base)
        cases[f"grown-{label}"] = on_new_words(files, "llama", backend=BACKENDS[label])
        cases[f"bf16-lora-{label}"] = on_chats(files, "llama", pack=True, backend=low, model=LORA)
    return train_all(tmp_path_factory.mktemp("runs"), 2, cases)


@pytest.mark.parametrize(
    "case", ["mixtral", *(f"{name}-{label}" for name in ("gpt2", "llama") for label in BACKENDS)]
)
def test_final_loads_and_equals_plain_transformers(files, runs, case):
    model = load(files / case.partition("-")[0])
    two_steps(model, lambda: text_loss(files, model))
    final = load(runs[case].folder / "final")
    assert largest_gap(final.state_dict(), model.state_dict()) < 1e-5
    assert len(list(final.parameters())) == len(list(model.parameters()))  # ties hold
    assert runs[case].column("eval_loss") == pytest.approx([text_loss(files, model).item()], abs=1e-5)
    assert (runs[case].folder / "final" / "tokenizer.json").exists()


@pytest.mark.parametrize("label", BACKENDS)
def test_random_weights_depend_on_the_seed_alone(runs, label):
    assert largest_gap(runs[f"fresh-{label}"].weights, runs["fresh-ddp"].weights) < 1e-5


def test_random_weights_follow_the_models_own_initialisation(files, train_here):
    wide = {"pretrained": False, "args": {"n_embd": 96}}
    weights = train_here(on_text(files, "gpt2", model=wide, optimizer={"name": "sgd", "lr": 0.0})).weights
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(files / "gpt2", n_embd=96)
    )
    for name, weight in theirs.state_dict().items():
        assert weights[name].norm().item() == pytest.approx(weight.norm().item(), rel=0.1), name


@pytest.mark.parametrize("label", BACKENDS)
def test_a_lora_adapter_loads_in_peft_and_merges(files, runs, label, tmp_path):
    run = runs[f"lora-{label}"]
    adapter = "final/adapter_model.safetensors"
    assert largest_gap(load_file(run.folder / adapter), load_file(runs["lora-ddp"].folder / adapter)) < 1e-5
    adapted = peft.PeftModel.from_pretrained(load(files / "gpt2"), run.folder / "final")
    assert text_loss(files, adapted).item() == pytest.approx(run.column("eval_loss")[0], abs=1e-5)
    assert run.column("eval_loss")[0] < run.column("loss")[0] - 0.01
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(run.folder), str(tmp_path / "merged"), "--merge"])
    assert largest_gap(load(tmp_path / "merged").state_dict(), adapted.merge_and_unload().state_dict()) < 1e-6


@pytest.mark.parametrize("label", ["fsdp", "zero3"])
def test_a_loss_disables_the_adapters_of_a_mixture_of_experts_as_in_peft(files, runs, train_here, label):
    start = train_here(on_text(files, "qwen3_moe", model=LORA, optimizer={"name": "sgd", "lr": 0.0}))
    model = peft.PeftModel.from_pretrained(
        load(files / "qwen3_moe"), start.folder / "final", is_trainable=True
    )
    exec(DISTANCE_FROM_THE_BASE, task := {})
    two_steps(model, lambda: task["loss"](model, {"input_ids": text_windows(files)[:, :-1]}))
    trained = load_file(runs[f"disabled-{label}"].folder / "final/adapter_model.safetensors")
    assert largest_gap(trained, peft.get_peft_model_state_dict(model)) < 1e-5
    assert largest_gap(trained, load_file(start.folder / "final/adapter_model.safetensors")) > 1e-3


def test_the_adapters_of_stacked_experts_merge_as_in_peft(files, train_here, tmp_path):
    run = train_here(on_text(files, "qwen3_moe", model=LORA))
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(run.folder), str(tmp_path / "merged"), "--merge"])
    merged, name = load(tmp_path / "merged").state_dict(), "model.layers.1.mlp.experts.gate_up_proj"
    adapted = peft.PeftModel.from_pretrained(load(files / "qwen3_moe"), run.folder / "final")
    assert largest_gap(merged, adapted.merge_and_unload().state_dict()) < 1e-6
    assert (merged[name] - load(files / "qwen3_moe").state_dict()[name]).abs().max() > 1e-4


@pytest.mark.parametrize("label", ["fsdp", "zero3"])
def test_the_embeddings_grow_to_a_longer_tokenizer(files, runs, label):
    model = load(files / "llama")
    model.resize_token_embeddings(34)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[32:] = layer.weight[:32].mean(0)
    windows = text_windows(files, "new-words.txt", "longer-tokenizer")
    two_steps(model, lambda: model(windows, labels=windows).loss)
    assert largest_gap(load(runs[f"grown-{label}"].folder / "final").state_dict(), model.state_dict()) < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_lora_trains_grown_embeddings(files, train_here, tmp_path, name):
    run = train_here(on_new_words(files, name, model=LORA))
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(run.folder), str(tmp_path / "merged"), "--merge"])
    merged, windows = load(tmp_path / "merged"), text_windows(files, "new-words.txt", "longer-tokenizer")
    assert merged(windows, labels=windows).loss.item() == pytest.approx(run.column("eval_loss")[0], abs=1e-5)
    for layer in (merged.get_input_embeddings(), merged.get_output_embeddings()):
        assert not torch.equal(layer.weight[32], layer.weight[33])  # they start alike; the text has only one
    (base := load(files / name)).resize_token_embeddings(34)
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "final")
    assert largest_gap(adapted.merge_and_unload().state_dict(), merged.state_dict()) < 1e-6


def test_lora_trains_sharded_in_bf16_with_recomputation(runs):
    losses = [runs[f"bf16-lora-{label}"].column("loss") for label in ("fsdp", "zero3")]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert losses[0][1] < losses[0][0]


def test_chat_loss_is_on_the_replies_alone(files, train_here):
    tokenizer, model, total, count = (
        transformers.AutoTokenizer.from_pretrained(files / "tokenizer"),
        load(files / "llama"),
        0,
        0,
    )
    for line in (files / "chats.jsonl").read_text().splitlines():
        question, reply = (message["content"] for message in json.loads(line)["messages"])
        ids = torch.tensor(tokenizer(f"user {question} <eos> assistant {reply} <eos>").input_ids)
        scored = len(reply.split()) + 1
        total += F.cross_entropy(model(ids[None]).logits[0, -scored - 1 : -1], ids[-scored:], reduction="sum")
        count += scored
    assert train_here(on_chats(files, "llama", pack=False)).column("loss")[0] == pytest.approx(
        total.item() / count, abs=1e-5
    )


@pytest.mark.parametrize("label", BACKENDS)
def test_packed_and_unpacked_chats_give_the_same_loss_and_gradient(files, runs, train_here, label):
    packed, unpacked = runs[f"packed-{label}"], train_here(on_chats(files, "llama", pack=False))
    assert packed.column("samples")[0] < unpacked.column("samples")[0]
    assert packed.column("loss") == pytest.approx(unpacked.column("loss"), abs=1e-5)
    assert largest_gap(packed.weights, unpacked.weights) < 1e-5


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"args": {"n_layers": 1}}, "Did you mean n_layer"),
        ({"args": {"n_embd": 24}}, "pretrained: false"),
        ({"args": {"n_positions": 8}}, "at most 8 tokens"),
        ({"freeze": ["wte"]}, "matches no parameter"),
        ({"lora": {"target_modules": ["absent"]}}, "target_modules"),
    ],
)
def test_what_cannot_be_honoured_is_refused(files, train_here, model, message):
    with pytest.raises(UserError, match=message):
        train_here(on_text(files, "gpt2", model=model))


def test_packing_is_refused_where_chats_would_see_each_other(files, train_here):
    with pytest.raises(UserError, match="attend to each other"):
        train_here(on_chats(files, "bloom", pack=True))


def test_remote_code_runs_only_if_the_recipe_says_so(files, train_here, tmp_path):
    (folder := tmp_path / "custom").mkdir()
    (folder / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="trust_remote_code: true"):
        train_here(on_text(files, "gpt2", model={"hf": str(folder)}))
    assert not (tmp_path / "ran").exists()


def test_what_remote_code_freezes_in_train_stays_as_it_was(files, train_here, tmp_path):
    method = (
        "def train(self, mode=True):\n"
        "    self.model.norm.requires_grad_(False)\n"
        "    return super().train(mode)\n"
    )
    model = {"hf": as_remote_code(files / "llama", tmp_path / "own", method), "trust_remote_code": True}
    weights = train_here(on_text(files, "llama", model=model)).weights
    for name, before in load(files / "llama").state_dict().items():
        assert torch.equal(weights[name], before) == (name == "model.norm.weight"), name


def test_frozen_patterns_stay_as_they_were(files, train_here):
    weights = train_here(on_text(files, "gpt2", model={"freeze": ["transformer.h.0", "*.wpe.*"]})).weights
    for name, before in load(files / "gpt2").state_dict().items():
        assert torch.equal(weights[name], before) == (".h.0." in name or "wpe" in name), name
