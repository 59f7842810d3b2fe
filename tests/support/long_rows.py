"""Tiny language models and ragged rows for them, and a plain loop that reads one document at a time."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import IterableDataset

from shardtrain.models.gpt import GPT
from tests.support.oracle import _optimizer, in_batches, train

VOCABULARY = 37
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MODELS = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "window": ("mistral", {"sliding_window": 3}),
    "longrope": (
        "phi3",
        {
            "head_dim": 4,
            "max_position_embeddings": 64,
            "original_max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [4.0] * 2},
        },
    ),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "sinks": ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "six_heads": ("llama", {"hidden_size": 12, "num_attention_heads": 6}),
}


def build(name):
    torch.manual_seed(0)
    if name == "gpt":
        return GPT(dim=16, layers=2, heads=4, vocab_size=VOCABULARY, context=32)
    if name == "token_shift":  # no class gives this away, and at first it does nothing
        model = build("llama")
        model.model.layers[1].mlp = nn.Sequential(_TokenShift(), model.model.layers[1].mlp)
        return model
    if name == "own_positions":
        model = build("llama")
        rotary = model.model.rotary_emb.forward
        model.model.rotary_emb.forward = lambda x, position_ids: rotary(x, torch.arange(x.shape[1])[None])
        return model
    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    # The pretend device lacks an operator of the grouped experts.
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


class _TokenShift(nn.Module):
    def __init__(self):
        super().__init__()
        self.share = nn.Parameter(torch.zeros(1))

    def forward(self, hidden):
        return hidden + self.share * F.pad(hidden, (0, 0, 1, -1))


def rows(split, documents=1, shortest=2):
    """Each is a list of documents. Few lengths divide by four, and some rows are shorter than that."""
    generator = torch.Generator().manual_seed(len(split))
    lengths = torch.randint(
        shortest, 14 // documents + 2, (11 if split == "train" else 3, documents), generator=generator
    )
    return [[torch.randint(VOCABULARY, (n,), generator=generator) for n in row] for row in lengths.tolist()]


class stream(IterableDataset):
    def __init__(self, split, by_rank=False):
        self.rows = rows(split)[torch.distributed.get_rank() :: 4] if by_rank else rows(split)

    def __iter__(self):
        return iter(self.rows)


def packed(batch):
    ids = [torch.cat(row) for row in batch]
    labels = [torch.cat([F.pad(document[1:], (1, 0), value=-100) for document in row]) for row in batch]
    longest = max(map(len, ids))
    positions = [
        torch.cat([*(torch.arange(len(document)) for document in row), torch.arange(longest - len(joined))])
        for row, joined in zip(batch, ids, strict=True)
    ]
    return {
        "input_ids": _padded(ids),
        "labels": _padded(labels, -100),
        "position_ids": torch.stack(positions),
    }


def padded(batch, side="right"):
    ids = [document for (document,) in batch]
    return {
        "input_ids": _padded(ids, side=side),
        "labels": _padded([F.pad(document[1:], (1, 0), value=-100) for document in ids], -100, side),
        "attention_mask": _padded([torch.ones_like(document) for document in ids], side=side),
    }


def padded_left(batch):
    return padded(batch, "left")


def with_own_noise(batch):
    return padded(
        [[(document + np.random.default_rng().integers(99, size=len(document))) % 9] for (document,) in batch]
    )


def _padded(tensors, value=0, side="right"):
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


def _mean_loss(model, batch):
    total = count = 0
    for document in (document[None] for row in batch for document in row):
        targets = document.shape[1] - 1
        if isinstance(model, GPT):
            mean = F.cross_entropy(model(document)[0, :-1], document[0, 1:])
        else:
            mean = model(document, labels=document).loss
        total, count = total + mean * targets, count + targets
    return total / count


def plain_loop(recipe):
    model, size = build(recipe["model"]["args"]["name"]), recipe["batch"]["train_batch_size"]
    data, held_out = (rows(split, **recipe["data"].get("args", {})) for split in ("train", "eval"))
    optimizer, (steps, clip) = (
        _optimizer(model, recipe["optimizer"]),
        map(recipe["train"].get, ("steps", "max_grad_norm")),
    )
    expected = train(
        model, optimizer, in_batches(data, size), steps, lambda batch: _mean_loss(model, batch), clip
    )
    expected.eval_loss = _mean_loss(model.eval(), held_out).item()
    return expected
