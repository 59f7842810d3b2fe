"""Tiny models of many architectures, in files that transformers saved, with a recipe and a loss for each."""

import json

import tokenizers
import torch
import transformers
from torch.nn.functional import cross_entropy, normalize

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz"]
PAIRS = [("a b c d", "e f"), ("g h", "i j k"), ("l m n", "o"), ("p q r s t", "u v w")]
LABELS = [0, 1, 1, 0]
IDS = torch.randint(4, 24, (4, 6), generator=torch.Generator().manual_seed(0))

TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = TOKENS | LAYERS | {"max_position_embeddings": 32, "initializer_range": 0.2}
DENSE = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
TIED = DENSE | {"tie_word_embeddings": True}
LOCAL_EXPERTS = DENSE | {"num_local_experts": 3, "num_experts_per_tok": 2}
EXPERTS = DENSE | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
ROUTED |= {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
LATENT = dict.fromkeys(
    ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
)
BART = TOKENS | {"d_model": 16, "max_position_embeddings": 32, "init_std": 0.2, "decoder_start_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
T5 = TOKENS | {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
QWEN_VISION |= {"patch_size": 2}
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
LINEAR |= {f"linear_{key}": 4 for key in ("key_head_dim", "value_head_dim")}
LINEAR |= {f"linear_num_{key}_heads": 2 for key in ("key", "value")}
PER_LAYER = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
PER_LAYER |= {"global_head_dim": 16, "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4}

ARCHITECTURES = {
    "AutoModelForCausalLM": {
        "llama": DENSE,
        "phi3": DENSE,
        "gpt_neox": ENCODER,
        "olmo2": DENSE,
        "gpt2": ENCODER,
        "bloom": ENCODER,
        "opt": ENCODER | {"ffn_dim": 24, "word_embed_proj_dim": 16},
        "qwen3": TIED,
        "gemma2": TIED,
        "gemma3_text": TIED,
        "gemma4_text": TIED | PER_LAYER,
        "mixtral": LOCAL_EXPERTS,
        "gpt_oss": LOCAL_EXPERTS,
        "granitemoe": LOCAL_EXPERTS,
        "llama4_text": LOCAL_EXPERTS | {"intermediate_size_mlp": 24},  # its router is a subclass of Linear
        "qwen3_moe": EXPERTS,
        "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 8},
        "deepseek_v3": ENCODER | ROUTED | LATENT | {"num_key_value_heads": 2},
    },
    "AutoModelForImageTextToText": {
        "gemma3": {"text_config": TIED, "vision_config": VISION, "mm_tokens_per_image": 1},
        "llava": {"text_config": DENSE, "vision_config": VISION, "image_token_index": 31},
        "qwen2_5_vl": {"text_config": DENSE | M_ROPE, "vision_config": QWEN_VISION},
        "qwen3_vl_moe": {"text_config": EXPERTS | M_ROPE, "vision_config": QWEN_VISION},
        "qwen3_5": {"text_config": DENSE | LINEAR, "vision_config": QWEN_VISION},
    },
    "AutoModelForSequenceClassification": {
        "bert": ENCODER,
        "distilbert": ENCODER | {"hidden_dim": 24},
        "electra": ENCODER | {"embedding_size": 8},
        "modernbert": ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
    },
    "AutoModelForSeq2SeqLM": {"t5": T5, "bart": BART, "mbart": BART, "marian": BART},
    "AutoModel": {"xlm-roberta": ENCODER, "nomic_bert": ENCODER, "qwen2": DENSE},
}
AUTO_CLASSES = {name: auto for auto, some in ARCHITECTURES.items() for name in some}


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        model_input_names=["input_ids", "attention_mask"],
        **dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False)),
    )


def save_source(folder, name, dtype=torch.float32, **changes):
    """Returns a recipe that trains it for a step, and evaluates on the same four samples."""
    auto = AUTO_CLASSES[name]
    config = transformers.AutoConfig.for_model(
        name, **json.loads(json.dumps(ARCHITECTURES[auto][name])) | changes
    )
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    getattr(transformers, auto).from_config(config).to(dtype).save_pretrained(source := folder / name)
    tokenizer().save_pretrained(source)
    rows = [{"source": text, "target": target} for text, target in PAIRS]
    data = {"format": "pairs", "train": str(file := folder / "rows.jsonl"), "eval": str(file), "seq_len": 16}
    if "Classification" in auto:
        rows = [{"text": text, "label": label} for (text, _), label in zip(PAIRS, LABELS, strict=True)]
        data["format"] = "labelled"
    file.write_text("\n".join(map(json.dumps, rows)))
    return {
        "model": {"hf": str(source)},
        "task": {"name": "contrastive"} if auto == "AutoModel" else {},
        "data": {"factory": f"{__file__}:samples"} if is_causal(name) else data,
        "batch": {"train_batch_size": 4, "micro_batch_size": 4},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "train": {"steps": 1},
    }


def is_causal(name):
    return AUTO_CLASSES[name] in ("AutoModelForCausalLM", "AutoModelForImageTextToText")


def samples(split):
    return [{"input_ids": ids} for ids in IDS]


def load(name, folder, **settings):
    model, report = getattr(transformers, AUTO_CLASSES[name]).from_pretrained(
        folder, output_loading_info=True, **settings
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def loss_of(name, model, folder):
    """By transformers alone, with the tokenizer of `folder`, on a padded batch."""
    if is_causal(name):
        return model.eval()(input_ids=IDS, labels=IDS).loss.item()
    own = transformers.AutoTokenizer.from_pretrained(folder)
    texts, targets = (own(list(some), padding=True, return_tensors="pt") for some in zip(*PAIRS, strict=True))
    if "Classification" in AUTO_CLASSES[name]:
        return model.eval()(**texts, labels=torch.tensor(LABELS)).loss.item()
    if AUTO_CLASSES[name] != "AutoModel":
        return model.eval()(
            **texts, labels=targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
        ).loss.item()

    def embedded(batch):
        states, mask = model.eval()(**batch).last_hidden_state.float(), batch.attention_mask
        return states[range(4), mask.sum(1) - 1] if name == "qwen2" else (states * mask[..., None]).sum(1)

    return retrieval_loss(embedded(texts), embedded(targets))


def retrieval_loss(anchors, positives):
    return cross_entropy(20 * normalize(anchors) @ normalize(positives).T, torch.arange(4)).item()
