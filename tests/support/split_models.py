"""Tiny models to split, a plain loop for them, and a user's own model with its faults."""

import json
import shutil
from textwrap import indent

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import optim
from shardtrain.config.schema.model import ModelConfig
from shardtrain.hf.data_shape import DataShape
from shardtrain.models.build import build_blueprint
from tests.support.oracle import train

VOCABULARY, SEQ_LEN, BATCH, SAMPLES = 37, 7, 8, 19  # the third step is short, and leaves ranks idle
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 4,
    "initializer_range": 0.2,
    "pad_token_id": 30,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", {}),
    "moe": ("qwen3_moe", EXPERTS | {"tie_word_embeddings": True}),
    "sparse": ("qwen3_moe", EXPERTS | {"num_experts": 8, "num_experts_per_tok": 1}),
    "gemma2": ("gemma2", {"final_logit_softcapping": 3.0}),
    "olmo2": ("olmo2", {}),
    "apertus": ("apertus", {}),  # its own plan forgets its activation's weights
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "every_expert": ("qwen3_moe", EXPERTS | {"num_experts_per_tok": 4}),
}


def write_files(folder):
    import transformers

    torch.manual_seed(0)
    for name, (kind, settings) in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SIZES | settings)
        )
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.data.normal_(0, 0.2)
            if name == "sparse" and key.endswith("mlp.gate.weight"):  # the others never come first
                parameter.data[1], parameter.data[2:] = -parameter.data[0], 0
        model.save_pretrained(folder / name)
    np.save(folder / "tokens.npy", torch.randint(VOCABULARY, (SAMPLES * SEQ_LEN + 1,)).numpy())


def as_remote_code(llama, folder, method):
    """A copy of a saved Llama, whose class is a subclass with this method."""
    shutil.copytree(llama, folder)
    (folder / "own.py").write_text(
        f"import torch, transformers\nclass Own(transformers.LlamaForCausalLM):\n{indent(method, '    ')}"
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Own"}})
    )
    return str(folder)


def with_own_code(files):
    """A Llama whose code inherits a plan, and breaks it with a softmax over the MLP's features."""
    method = (
        "def __init__(self, config):\n"
        "    super().__init__(config)\n"
        "    self.model.layers[0].mlp.act_fn = torch.nn.Softmax(-1)\n"
    )
    return as_remote_code(files / "llama", files / "own-code", method)


def windows(files):
    return torch.from_numpy(np.load(files / "tokens.npy")).unfold(0, SEQ_LEN + 1, SEQ_LEN)


def initial_weights(recipe):
    """By name. Adapters are drawn from the recipe's seed."""
    return build_blueprint(ModelConfig(**recipe["model"]), DataShape(SEQ_LEN), seed=0).read_weight


def plain_loop(files, recipe, model):
    optimizer, initial = _optimizer(model, dict(recipe["optimizer"])), weights_of(model)

    def loss_of(rows):
        return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

    steps, clip = recipe["train"]["steps"], recipe["train"]["max_grad_norm"]
    expected = train(model, optimizer, windows(files).split(BATCH), steps, loss_of, clip)
    expected.initial, expected.weights = initial, weights_of(model)
    if "eval" in recipe["data"]:
        expected.eval_loss = loss_of(windows(files)).item()
    return expected


def weights_of(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def _optimizer(model, options):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if options.pop("factory", None):
        return torch.optim.Adafactor(trained.values(), **options)
    if (name := options.pop("name")) in ("adamw", "sgd"):
        return {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[name](trained.values(), **options)
    if name == "shampoo":
        return optim.Shampoo(trained.values(), stacked=True, **options)
    ends = ("embed_tokens", "lm_head", "bias", "norm")
    rest = [trained.pop(key) for key in list(trained) if any(end in key for end in ends)]
    groups = [{"params": list(trained.values())}, {"params": rest, "use_muon": False}]
    return optim.Muon(groups, stacked=True, ns_precision="fp32", **options)


class Attending(nn.Module):
    """A user's model. With `fixed_heads`, it takes its number of heads from a setting."""

    def __init__(self, fixed_heads=False):
        super().__init__()
        self.heads = (4, -1) if fixed_heads else (-1, 4)
        self.embed, self.out = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.query, self.value, self.mix = nn.Linear(6, 16), nn.Linear(6, 16), nn.Linear(16, 6)
        self.norm, self.gain = nn.LayerNorm(4), nn.Parameter(torch.tensor(1.5))
        nn.init.zeros_(self.mix.weight)

    def forward(self, ids):
        hidden = self.embed(ids)
        query, value = (f(hidden).unflatten(-1, self.heads).transpose(1, 2) for f in (self.query, self.value))
        query = self.norm(query) if query.shape[-1] == 4 else query
        mixed = F.scaled_dot_product_attention(query, query, value).transpose(1, 2).flatten(2)
        return self.out(hidden + self.gain * self.mix(mixed))


def sequences(split, stream=False):
    rows = torch.randint(11, (SAMPLES, 5), generator=torch.Generator().manual_seed(0))
    return (_Stream(rows) if stream else list(rows)) if split == "train" else None


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def reversing_loss(model, batch):
    return F.cross_entropy(model(batch).flatten(0, 1), batch.flip(1).flatten())
