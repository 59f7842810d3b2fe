"""The default losses on models and batches that a user's factories have put together."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.config.schema.optimizer import MuonConfig
from shardtrain.errors import UserError
from shardtrain.hf.attention import MasklessAttention
from shardtrain.hf.causality import sees_later_tokens
from shardtrain.models.gpt import GPT
from shardtrain.preflight.harness import enforce
from shardtrain.preflight.packing import try_packing
from shardtrain.terminal import log, warn_once
from shardtrain.update.groups import group_options
from tests.hf.test_architectures import (
    SAMPLES,
    TINY,
    assert_agrees,
    batch_of,
    build,
    by_transformers,
    gradients,
    total_of,
    tuned,
)

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
pytestmark = pytest.mark.slow

CHATS = batch_of([[ids] for ids in SAMPLES])
IDS = torch.stack([ids[:4] for ids in SAMPLES])


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.WARNING, log.name)
    warn_once.cache_clear()
    return lambda: [record.message for record in caplog.records if record.name == log.name]


def tiny(name, auto=transformers.AutoModelForCausalLM, **args):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(name, **TINY | args)).eval()


def with_lora(model):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, settings).eval()


def subclassed(model):
    model.__class__ = type("Mine", (type(model),), {})
    return model


@pytest.mark.parametrize("wrap", [with_lora, subclassed])
def test_the_balancing_loss_survives_a_wrapper(wrap):
    model = wrap(build("mixtral"))
    assert_agrees(tuned(model), CHATS, by_transformers(model, SAMPLES))


@pytest.mark.parametrize("wrap", [with_lora, lambda model: model])
def test_a_model_with_no_blocks_is_recomputed(wrap):
    model = wrap(build("mixtral"))
    assert_agrees(
        tuned(model, blocks=[], activation_checkpointing=True), CHATS, by_transformers(model, SAMPLES)
    )


def test_a_loss_that_other_code_returns_is_named(warnings):
    class Mine(transformers.MixtralForCausalLM):
        def forward(self, input_ids, **options):
            return super().forward(input_ids, **options)

    model = build("mixtral")
    model.__class__ = Mine
    total_of(tuned(model), CHATS)
    assert ["`aux_loss`" in message for message in warnings()] == [True]


def test_a_field_goes_to_the_model_or_is_named_once(warnings):
    model, batch = build("gpt2"), {"input_ids": IDS, "labels": IDS, "token_type_ids": IDS % 2}
    total = 9 * model(**batch).loss
    expected = total.detach(), gradients(total, model)
    for _ in range(2):
        assert_agrees(tuned(model), batch | {"loss_mask": IDS > 9}, expected)
    assert ["reads loss_mask of a batch" in message for message in warnings()] == [True]


def test_labels_that_are_shifted_already_get_a_warning(warnings):
    total_of(tuned(build("llama")), {"input_ids": IDS[:, :-1], "labels": IDS[:, 1:]})
    assert ["call them `targets`" in message for message in warnings()] == [True]


def test_a_model_that_takes_an_image_before_its_tokens_is_refused():
    class Captioner(nn.Embedding):
        def forward(self, pixel_values, input_ids):
            return super().forward(input_ids) + pixel_values

    with pytest.raises(UserError, match="Captioner takes pixel_values there"):
        total_of(tuned(Captioner(32, 32)), {"input_ids": IDS, "pixel_values": torch.zeros(())})


def test_logits_that_are_not_the_tokens_own_are_refused():
    settings = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    with pytest.raises(UserError, match="one row of logits for each of the 21 tokens"):
        total_of(tuned(peft.get_peft_model(build("llama"), settings)), CHATS)


def test_an_encoder_learns_any_targets_but_the_next_tokens():
    model = tiny("bert", transformers.AutoModelForMaskedLM)
    with pytest.raises(UserError, match="in BertForMaskedLM each token sees those after it"):
        total_of(tuned(model), CHATS)
    expected = F.cross_entropy(model(IDS).logits.mT, IDS, reduction="sum")
    torch.testing.assert_close(total_of(tuned(model), {"input_ids": IDS, "targets": IDS}), expected)


def test_cpmant_counts_as_an_encoder():
    model = tiny("cpmant", dim_head=8, dim_ff=8)
    assert not torch.allclose(model(IDS).logits[:, 0], model(IDS[:, :2]).logits[:, 0], atol=1e-3)
    assert sees_later_tokens(model)


def test_a_head_of_ones_own_on_a_transformers_body_predicts_the_next_token():
    class Mine(transformers.LlamaModel):
        def forward(self, input_ids, **options):
            return super().forward(input_ids, **options).last_hidden_state @ self.embed_tokens.weight.T

    model = Mine(transformers.LlamaConfig(**TINY))
    expected = F.cross_entropy(model(IDS)[:, :-1].mT, IDS[:, 1:], reduction="sum")
    torch.testing.assert_close(total_of(tuned(model), {"input_ids": IDS, "labels": IDS}), expected)


def test_a_language_model_has_its_classes_last_even_with_as_many_positions():
    model, ids = GPT(8, 1, 1, vocab_size=4, context=4), IDS % 4
    expected = F.cross_entropy(model(ids).mT, ids, reduction="sum")
    torch.testing.assert_close(total_of(tuned(model), [ids, ids]), expected)


def test_only_an_unaltered_causal_model_is_taken_to_use_the_same_parameters_in_every_pass():
    class Routed(nn.ModuleList):
        def forward(self, x):
            return self[x.shape[1] % 2](x)

    model = build("llama")
    assert tuned(model).assumed.is_fixed
    model.model.layers[0].mlp = Routed(nn.Linear(16, 16) for _ in range(2))
    assert not tuned(model).assumed.is_fixed
    assert tuned(build("mixtral")).assumed.self_contained
    # It has weights for global attention, which only some batches ask for.
    assert not tuned(tiny("longformer", transformers.AutoModelForMaskedLM)).assumed.is_fixed


def probe(model):
    objective = tuned(model)
    return try_packing(objective.model, lambda batch: total_of(objective, batch).backward())


def test_packing_is_refused_where_it_would_change_the_positions():
    with pytest.raises(UserError, match="does not count a packed chat's positions"):
        enforce(probe(tiny("roberta", is_decoder=True)))  # its own start after the padding's id


def test_the_packing_probe_does_not_vouch_for_a_model_whose_layers_start_at_zero():
    model = build("lfm2")
    nn.init.zeros_(model.lm_head.weight)
    finding = probe(model)
    assert finding.problem and not finding.is_certain


def test_a_model_whose_blocks_drop_their_keywords_keeps_its_mask():
    assert MasklessAttention.of(tiny("nemotron", num_key_value_heads=2)) is None


def test_muon_leaves_the_experts_biases_and_a_classifiers_head_to_adamw():
    muon = MuonConfig(name="muon", weight_decay=0.1)
    options, experts = group_options(build("gpt_oss"), muon), "model.layers.0.mlp.experts"
    assert options[f"{experts}.down_proj"] == {"use_muon": True, "stacked": True}
    assert options[f"{experts}.down_proj_bias"] == {"use_muon": False, "weight_decay": 0.0}
    for name, head in {"bert": "classifier", "llama": "score"}.items():
        model = tiny(name, transformers.AutoModelForSequenceClassification)
        assert not group_options(model, muon)[f"{head}.weight"]["use_muon"]
