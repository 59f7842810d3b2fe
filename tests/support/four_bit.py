"""Tiny models, and what transformers, peft and bitsandbytes make of them in 4 bits.

The functions that need bitsandbytes run in a process of their own: see `published`.
"""

import json
import sys

import numpy as np
import torch
import transformers

from shardtrain.extras import require
from tests.support import published

STEPS, RATE, SEQ_LEN, SAMPLES = 3, 0.1, 12, 6
TOKENS = torch.randint(96, (SAMPLES * SEQ_LEN + 1,), generator=torch.Generator().manual_seed(0))
WINDOWS = TOKENS.unfold(0, SEQ_LEN + 1, SEQ_LEN)
# No row is a whole number of blocks, and some weights end within one.
LLAMA = {
    "vocab_size": 96,
    "hidden_size": 40,
    "intermediate_size": 74,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "attention_bias": True,
    "initializer_range": 0.1,
}
EXPERTS = LLAMA | {"intermediate_size": 24, "num_local_experts": 4, "num_experts_per_tok": 2}
GPT2 = {"vocab_size": 96, "n_embd": 40, "n_layer": 2, "n_head": 2, "initializer_range": 0.1} | {
    f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")
}


def save_model(folder, model_type, settings, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.to(dtype).save_pretrained(folder)
    return folder


def on_tokens(base, **model):
    """Every step, and the held-out loss, take all of `WINDOWS`."""
    np.save(path := base.parent / "tokens.npy", TOKENS.numpy().astype(np.uint16))
    return {
        "model": {"hf": str(base), "lora": {"r": 4}} | model,
        "data": {"format": "tokens", "train": str(path), "eval": str(path), "seq_len": SEQ_LEN, "workers": 0},
        "batch": {"train_batch_size": SAMPLES, "micro_batch_size": 1},
        "optimizer": {"name": "sgd", "lr": RATE},
        "train": {"steps": STEPS, "max_grad_norm": None},
    }


def loss_of(model):
    logits = model(WINDOWS[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), WINDOWS[:, 1:].flatten())


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def with_bitsandbytes():
    """transformers and peft may have looked for it already."""
    import peft

    sys.path.append(str(published.FOLDER))
    require("bitsandbytes", "qlora")
    transformers.utils.is_bitsandbytes_available.cache_clear()
    peft.import_utils.is_bnb_available.cache_clear()


def in_four_bits(folder, kind="nf4", **options):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **options)
    return load(folder, quantization_config=settings, device_map="cpu")


def trained_by_peft(model, first_adapter):
    """Its losses, and its adapter at the end."""
    import peft

    model = peft.PeftModel.from_pretrained(model, first_adapter, is_trainable=True).train()
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE), []
    for _ in range(STEPS):
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def declare(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
