"""What transformers computes for a model, the tuned path computes: the loss and every gradient."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.hf.attention import MasklessAttention, masks_restored
from shardtrain.losses import head_loss
from shardtrain.ops.attention import sample_starts
from shardtrain.preflight.packing import try_packing
from shardtrain.tasks.inferred import Inferred

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TINY = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
WINDOW = GROUPED | {"sliding_window": 3}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8}
LOCAL_EXPERTS = BALANCED | {"num_local_experts": 4}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
ARCHITECTURES = {
    "apertus": GROUPED,
    "bamba": GROUPED | MAMBA | {"attn_layer_indices": [1]},
    "bloom": {},
    "cohere": GROUPED | {"logit_scale": 0.3},
    "cohere2": WINDOW,
    "deepseek_v3": {
        "num_key_value_heads": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        **dict.fromkeys(("n_group", "topk_group"), 1),
        **dict.fromkeys(
            ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
        ),
    },
    "exaone4": WINDOW,
    "falcon": {},
    "gemma": GROUPED,
    "gemma2": WINDOW | {"final_logit_softcapping": 0.7, "attn_logit_softcapping": 0.9},
    "gemma3_text": WINDOW | {"final_logit_softcapping": 0.7},
    "glm4": GROUPED,
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": WINDOW | LOCAL_EXPERTS,
    "gptj": {"rotary_dim": 4},
    "granite": GROUPED | {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "granitemoe": GROUPED | LOCAL_EXPERTS,
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "llama": GROUPED,
    "mamba": {},
    "mistral": WINDOW,
    "mixtral": WINDOW | LOCAL_EXPERTS,
    "olmo2": GROUPED,
    "olmo3": WINDOW,
    "olmoe": BALANCED | {"num_experts": 4},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "phi": {},
    "phi3": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen2_moe": WINDOW
    | BALANCED
    | EXPERTS
    | {"use_sliding_window": True, "shared_expert_intermediate_size": 8},
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | BALANCED | EXPERTS,
    "smollm3": GROUPED,
    "stablelm": GROUPED,
    "starcoder2": WINDOW,
}
CANNOT_PACK = {"bamba", "bloom", "lfm2", "mamba"}
NEED_A_MASK = {"bamba", "bloom", "falcon", "gemma2", "gpt_oss", "mamba", "qwen2_moe", "stablelm"}
SAMPLES = [torch.randint(3, 37, (n,), generator=torch.Generator().manual_seed(n)) for n in (7, 4, 6)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head_loss, "FEW_LOGITS", 0)


def build(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TINY | ARCHITECTURES[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def batch_of(rows):
    def padded(part, value=0):
        return pad_sequence([torch.cat([part(ids) for ids in row]) for row in rows], True, value)

    targets = padded(lambda ids: torch.cat([ids[1:], torch.tensor([-100])]), -100)
    batch = {"input_ids": padded(lambda ids: ids), "targets": targets}
    batch["scored"] = (targets.flatten() >= 0).nonzero().flatten()
    is_packed = any(len(row) > 1 for row in rows)
    return batch | ({"position_ids": padded(lambda ids: torch.arange(len(ids)))} if is_packed else {})


def gradients(total, model):
    model.zero_grad()
    total.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


def by_transformers(model, samples):
    total = sum((len(ids) - 1) * model(ids[None], labels=ids[None], use_cache=False).loss for ids in samples)
    return total.detach(), gradients(total, model)


def tuned(model, **backend):
    model = copy.deepcopy(model)
    return Objective(Inferred(model), BackendConfig(**backend), CPU)


def total_of(objective, batch):
    return objective(objective.task.to_device(batch, CPU), 1, 1.0)[0]


def assert_agrees(objective, batch, expected):
    total = total_of(objective, batch)
    torch.testing.assert_close((total, gradients(total, objective.model)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_plain_recomputed_packed_and_with_lora(name):
    model, alone, packed = (
        build(name),
        batch_of([[ids] for ids in SAMPLES]),
        batch_of([SAMPLES[:2], SAMPLES[2:]]),
    )
    expected = by_transformers(model, SAMPLES)
    assert_agrees(objective := tuned(model), alone, expected)
    assert_agrees(tuned(model, activation_checkpointing=True), alone, expected)

    finding = try_packing(objective.model, lambda batch: total_of(objective, batch).backward())
    leaks = "attend to each other" in (finding.problem or "")
    assert leaks or finding.problem is None
    assert leaks == (name in CANNOT_PACK)
    if not leaks:
        assert_agrees(objective, packed, expected)

    targets = (
        ["x_proj"] if "mamba" in name else ["q_proj"] if "moe" in name or name == "bamba" else "all-linear"
    )
    settings = peft.LoraConfig(
        r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=name == "gpt2"
    )
    peft.inject_adapter_in_model(settings, model)
    assert_agrees(tuned(model), alone, by_transformers(model, SAMPLES))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_that_attends_without_a_mask_sees_what_it_would_with_one(name):
    model, packed = build(name), batch_of([SAMPLES[:2], SAMPLES[2:]])
    ids, positions = packed["input_ids"], packed["position_ids"]
    masked = model(ids, use_cache=False).logits, model(ids, position_ids=positions, use_cache=False).logits
    attention = MasklessAttention.of(model)
    assert (attention is None) == (name in NEED_A_MASK)
    if attention:
        attention.use(True)
        starts = {"position_ids": positions, "sample_starts": sample_starts(positions, ids.shape)}
        torch.testing.assert_close(model(ids, use_cache=False).logits, masked[0])
        torch.testing.assert_close(model(ids, use_cache=False, **starts).logits, masked[1])


def test_a_padding_mask_counts_again_after_a_pass_without_one():
    model, ids = build("llama"), SAMPLES[0][None]
    mask = (torch.arange(7) > 2)[None]
    expected, attention = model(ids, attention_mask=mask).logits, MasklessAttention.of(model)
    with masks_restored(model):
        attention.use(True)
    torch.testing.assert_close(model(ids, attention_mask=mask).logits, expected)


def test_a_z_loss_is_kept():
    model, samples = build("bamba", z_loss_coefficient=0.1), [ids[:4] for ids in SAMPLES]
    assert_agrees(tuned(model), batch_of([[ids] for ids in samples]), by_transformers(model, samples))


def test_the_balancing_loss_is_logged_apart():
    model, ids = build("mixtral"), SAMPLES[0]
    objective = tuned(model)
    total, count = objective(objective.task.to_device(batch_of([[ids]]), CPU), 1, 1.0)[1].metrics["aux_loss"]
    torch.testing.assert_close(total / count, 0.5 * model(ids[None]).aux_loss)


def test_a_model_with_a_vision_tower_is_recomputed_past_its_window():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=TINY | WINDOW, vision_config=vision, mm_tokens_per_image=1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    batch = batch_of([[ids] for ids in SAMPLES])
    assert_agrees(tuned(model, activation_checkpointing=True), batch, by_transformers(model, SAMPLES))


def test_a_masked_language_model_keeps_its_own_loss():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**TINY)).eval()
    ids = torch.stack([sample[:4] for sample in SAMPLES])
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids % 2 == 0, -100)}
    loss = tuned(model)(batch, 3, 1.0)[1]
    torch.testing.assert_close(loss.total / loss.units, model(**batch).loss)
