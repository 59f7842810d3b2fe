"""DPO's loss beside TRL's, and its quicker ways beside the plain one."""

import copy

import pytest
import torch
import transformers

from shardtrain.data.formats.chat.samples import Chat
from shardtrain.data.formats.preferences import collate_pairs
from shardtrain.tasks.dpo import DPO
from shardtrain.tasks.reference_model import Frozen
from shardtrain.weights.blueprint import Blueprint
from tests.data.conftest import tokenizer, tokenizer_folder  # noqa: F401
from tests.data.support import data_of
from tests.support.frozen import PAIRS, load_model, save_model, turn, write_rows

CPU = torch.device("cpu")
SHARING = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "phi3"),
    *("gemma", "gemma3_text", "olmo2", "olmo3", "granite", "gpt2", "gpt_neox", "cohere", "starcoder2"),
)
SHAPES = {
    "text": lambda prompt, good, bad: {"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"},
    "implicit text": lambda prompt, good, bad: {"chosen": f"{prompt} {good}", "rejected": f"{prompt} {bad}"},
    "chat": lambda prompt, good, bad: {
        "prompt": [turn("user", "Hello"), turn("assistant", "Bye"), turn("user", prompt)],
        "chosen": [turn("assistant", good)],
        "rejected": [turn("assistant", bad)],  # TRL would also score a later user turn
    },
    "implicit chat": lambda prompt, good, bad: {
        "chosen": [turn("user", prompt), turn("assistant", good)],
        "rejected": [turn("user", prompt), turn("assistant", bad)],
    },
}


def loss_of(model, reference, batch, tuned):
    """The mean loss, its metrics, its gradients, and the batch as the models read it."""
    model, reference = copy.deepcopy(model), copy.deepcopy(reference).requires_grad_(False)
    weights = {name: parameter.detach().flatten() for name, parameter in reference.named_parameters()}
    task = DPO(model, Frozen(Blueprint(reference, lambda name, *_: weights[name])), beta=0.1)
    for each in (task, task.frozen) if tuned else ():
        each.tune(CPU, lambda function: function)
    total, pairs, metrics, *_ = task.loss(moved := task.to_device(batch, CPU), 0)
    (total / pairs).backward()
    means = {name: value.item() / count for name, (value, count) in metrics.items()}
    return total.item() / pairs, means, {name: p.grad for name, p in model.named_parameters()}, moved


@pytest.mark.parametrize("shape", SHAPES)
def test_the_loss_its_gradient_and_the_rewards_are_trls(tmp_path, tokenizer_folder, tokenizer, shape):  # noqa: F811
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows, seq_len = [SHAPES[shape](*pair) for pair in PAIRS[:6]], 60 if shape == "chat" else 30
    model, reference = (load_model(save_model(tmp_path / str(seed), seed, vocab_size=320)) for seed in (0, 1))
    path = write_rows(tmp_path / "rows.jsonl", rows)
    data = data_of(format="preferences", train=path, tokenizer=tokenizer_folder, seq_len=seq_len)
    loss, metrics, grads, _ = loss_of(model, reference, data.collate([data.train[i] for i in range(6)]), True)

    settings = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, max_length=seq_len, report_to="none")
    trainer = trl.DPOTrainer(
        model, reference, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    theirs = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    theirs.backward()
    assert loss == pytest.approx(theirs.item(), abs=1e-5)
    torch.testing.assert_close(grads, {n: p.grad for n, p in model.named_parameters()}, atol=1e-5, rtol=0)
    logged = trainer._metrics["train"]
    assert metrics["reward_margin"] == pytest.approx(logged["rewards/margins"][0], abs=1e-5)
    assert metrics["reward_accuracy"] == pytest.approx(logged["rewards/accuracies"][0])


def random_pairs():
    generator = torch.Generator().manual_seed(0)

    def chat(prompt, length):
        tokens = torch.cat([prompt, torch.randint(3, 40, (length,), generator=generator)])
        in_reply = torch.arange(len(tokens)) >= len(prompt)
        in_reply[len(prompt) + 3 : len(prompt) + 5] = False  # as a tool's result is
        return Chat(tokens.numpy(), in_reply.numpy())

    sizes = [(14, 3, 7), (1, 6, 2), (9, 1, 1)]
    return collate_pairs([(chat(prompt := torch.arange(3, 3 + n), a), chat(prompt, b)) for n, a, b in sizes])


def two_models(kind, **changes):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "vocab_size": 40,
        "head_dim": 8,
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "shared_expert_intermediate_size": 8}
    tokens = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes | experts | heads | tokens | changes)
    torch.manual_seed(0)
    return [transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).eval() for _ in range(2)]


@pytest.mark.parametrize(
    ("kind", "changes", "is_shared"),
    [
        *((kind, {}, True) for kind in SHARING),
        *((kind, {}, False) for kind in ("bloom", "mpt")),  # positions come from the mask, or the row
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 8}, False),
        ("mistral", {"sliding_window": 4}, False),
        ("gemma3_text", {"sliding_window": 4}, False),
        ("mixtral", {"output_router_logits": True}, False),
    ],
)
def test_reading_a_prompt_once_changes_nothing(kind, changes, is_shared):
    models, batch = two_models(kind, **changes), random_pairs()
    (*plain, _), (*quick, read) = (loss_of(*models, batch, tuned) for tuned in (False, True))
    assert len(read["input_ids"]) == (3 if is_shared else 6)
    torch.testing.assert_close(quick, plain, atol=1e-5, rtol=1e-5)


def test_dropout_does_not_reach_the_rewards():
    model, _ = two_models("gpt2", attn_pdrop=0.5, resid_pdrop=0.5)
    _, metrics, *_ = loss_of(copy.deepcopy(model).train(), model, random_pairs(), tuned=True)
    assert metrics["reward_chosen"] == metrics["reward_rejected"] == 0


def test_the_balancing_loss_does_not_depend_on_the_cut():
    models, batch = two_models("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), random_pairs()
    whole = {key: batch[key] for key in ("input_ids", "targets")}
    parts = [{key: value[pair::3] for key, value in whole.items()} for pair in range(3)]
    together, *apart = (loss_of(*models, each, tuned=True)[1]["aux_loss"] for each in (whole, *parts))
    assert together > 0.1 and together == pytest.approx(sum(apart) / 3, abs=1e-6)
