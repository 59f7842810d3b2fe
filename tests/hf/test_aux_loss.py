"""A model's extra terms are found by what it does, and taking them leaves the model as it was."""

import sys

import pytest
import torch

from shardtrain.errors import UserError
from shardtrain.hf import dry_run
from shardtrain.hf.aux_loss import extra_terms_alone, has_extra_terms

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
MIXTRAL = SIZES | {"num_key_value_heads": 1, "num_local_experts": 4, "output_router_logits": True}
IDS = torch.arange(12).view(2, 6)


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    monkeypatch.setattr(dry_run, "_seen", {})


@pytest.fixture
def recipe(tmp_path):
    (text := tmp_path / "text.txt").write_text("one two three four\n" * 20, encoding="utf-8")
    return {
        "model": {"architecture": "mixtral", "args": MIXTRAL | {"router_aux_loss_coef": 0.01}},
        "data": {"format": "text", "train": str(text), "eval": str(text), "seq_len": 16},
        "batch": {"train_batch_size": 4},
        "train": {"steps": 1},
    }


def mixtral(**changes):
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=37, **MIXTRAL | changes))


def own_loss(model, batch):
    ids = batch["input_ids"]
    return model(ids, labels=ids).loss.expand(len(ids))


def mean(losses):
    return {"own": losses.mean()}


def test_predict_gets_the_models_whole_loss(train_here, recipe):
    recipe["model"] |= {"predict": f"{__file__}:own_loss", "score": f"{__file__}:mean"}
    run = train_here(recipe)
    assert run.column("eval_own") == pytest.approx(run.column("eval_loss"), rel=1e-4)


def test_a_renamed_balancing_function_is_refused(train_here, recipe, monkeypatch):
    monkeypatch.setattr("shardtrain.hf.internals._BALANCING_LOSS", "as_it_was_once_called")
    with pytest.raises(UserError, match="balancing loss of mixtral cannot be taken for each sample"):
        train_here(recipe)


def test_nothing_stays_patched_after_an_error():
    model = mixtral()
    code = vars(sys.modules[type(model).__module__])
    before = dict(vars(model)), dict(code)
    with pytest.raises(IndexError), extra_terms_alone(model, {"input_ids": IDS}):
        model(IDS + 99, labels=IDS)
    assert (vars(model), code) == before


def test_a_dry_run_draws_nothing_and_leaves_nothing_registered():
    model, state = mixtral(router_jitter_noise=0.1), torch.get_rng_state()
    names = set(transformers.AttentionInterface())
    assert dry_run.behaviour_of(model) == dry_run.Behaviour(True, True, False)
    assert torch.equal(torch.get_rng_state(), state) and set(transformers.AttentionInterface()) == names
    assert not has_extra_terms(mixtral(output_router_logits=False))


def test_a_model_whose_pass_cannot_be_followed_keeps_its_mask_and_its_whole_loss(monkeypatch):
    monkeypatch.setattr(dry_run, "_observe", lambda model: torch.empty((), device="meta").item())
    model = mixtral()
    assert has_extra_terms(model) and not dry_run.behaviour_of(model).describes_masks
    with extra_terms_alone(model, {"input_ids": IDS}):
        extra = model(IDS, labels=IDS).loss
    torch.testing.assert_close(extra, model.router_aux_loss_coef * model(IDS).aux_loss)
