"""With no micro-batch stated, dropout belongs to the sample, and any other tie between samples is found."""

import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from safetensors.torch import load_file

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.models.dropout import RowsAreNotSamples, SampleDropout
from shardtrain.preflight import stand_in
from shardtrain.preflight.batch_invariance import try_together_and_apart
from shardtrain.training.inputs import open_task
from tests.hf.test_architectures import ARCHITECTURES, TINY
from tests.pretend_cuda import pretend_environment
from tests.support import frozen
from tests.support import supervised as tiny
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all, write_recipe

CPU = torch.device("cpu")
TWELVE = {"train_batch_size": 12}


def masks(shape, keys, p=0.3, seed=0):
    torch.manual_seed(seed)
    with SampleDropout(CPU).applied([keys]):
        return F.dropout(torch.ones(shape), p)


def test_a_samples_mask_does_not_depend_on_its_neighbours_or_its_padding():
    alone = masks((1, 2, 5, 9), [22])
    assert masks((3, 2, 8, 20_000), [11, 22, 33])[1, :, :5, :9].equal(alone[0])
    assert masks((4, 5, 9), [11, 22]).equal(masks((4, 7, 9), [11, 22])[:, :5])  # heads in the first axis
    assert alone.unique().tolist() == pytest.approx([0, 1 / 0.7])


def test_masks_are_as_random_as_torchs():
    keys = torch.randint(2**62, (64,), generator=torch.Generator().manual_seed(0)).tolist()
    kept = torch.stack([masks((64, 48, 96), keys, seed=seed) > 0 for seed in range(16)]).float()
    assert kept.mean().item() == pytest.approx(0.7, abs=1e-3)
    for axis in range(4):  # calls, samples, tokens and features: no two go together
        rows = kept.movedim(axis, 0).flatten(1)
        correlations = torch.corrcoef(rows).fill_diagonal_(0)
        assert correlations.abs().max() < 5 * rows.shape[1] ** -0.5
    assert kept.sum(-1).var().item() == pytest.approx(96 * 0.7 * 0.3, rel=0.05)


@pytest.mark.parametrize("kind", ["none", "causal", "flags", "added", "grouped"])
def test_attention_is_torchs_with_the_same_mask(kind):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, 2 if n and kind == "grouped" else 4, 6, 8) for n in range(3))
    flags = (torch.rand(2, 1, 6, 6) > 0.4).index_fill(2, torch.tensor([3]), False)  # one row sees nothing
    options = {
        "causal": {"is_causal": True, "scale": 0.2},
        "flags": {"attn_mask": flags},
        "added": {"attn_mask": torch.randn(2, 4, 6, 6).masked_fill(~flags, -torch.inf)},
        "grouped": {"enable_gqa": True},
    }.get(kind, {})
    identity = torch.eye(6).expand(*key.shape[:2], 6, 6)
    weights = F.scaled_dot_product_attention(query, key, identity, **options) * masks((2, 4, 6, 6), [1, 5])
    torch.manual_seed(0)
    with SampleDropout(CPU).applied([[1, 5]]):
        ours = F.scaled_dot_product_attention(query, key, value, dropout_p=0.3, **options)
    torch.testing.assert_close(ours, weights @ value.repeat_interleave(4 // value.shape[1], 1))


def test_torchs_functions_are_back_after_a_pass_that_fails():
    usual = F.dropout, F.scaled_dot_product_attention
    with pytest.raises(RowsAreNotSamples):
        masks((5, 4), [1, 2])
    assert (F.dropout, F.scaled_dot_product_attention) == usual


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("dropout"), tiny.rows(30, 0)

    def trained(name, model, data_format, task=None, **columns):
        data = {"format": data_format, "train": tiny.write_rows(folder / f"{name}.jsonl", rows, **columns)}
        return {
            "model": {"hf": tiny.saved(folder / name, model, tiny.tokenizer())},
            "data": data,
            "batch": TWELVE,
            "optimizer": {"name": "sgd", "lr": 0.1},
            "train": {"steps": 4},  # the third is short
        } | ({"task": {"name": task}} if task else {})

    def classifier(family, **settings):
        config = transformers.AutoConfig.for_model(family, **sizes, **settings, num_labels=3, pad_token_id=0)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        return trained(family, model, "labelled", text="text", label="label")

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 18}
    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    t5 = transformers.T5ForConditionalGeneration(
        type(c := tiny.t5().config)(**c.to_dict() | {"dropout_rate": 0.1})
    )
    gpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=256)
    )
    bases = frozen.base_recipes(folder)
    chats = {"data": bases["distill"]["data"], "batch": TWELVE, "optimizer": {"name": "sgd", "lr": 0.1}}
    chats["train"] = {"steps": 4}
    lora = {"r": 2, "dropout": 0.3}
    return {
        "bert": trained("bert", tiny.bert(num_labels=3, **rates), "labelled", text="text", label="label"),
        "t5": trained("t5", t5, "pairs", "seq2seq", source="text", target="second"),
        "embedder": trained(
            "embedder",
            tiny.bert(**rates).bert,
            "pairs",
            "contrastive",
            anchor="text",
            positive="second",
            negative="text",
        ),
        "gpt2": chats | {"model": {"hf": tiny.saved(folder / "gpt2", gpt2)}},
        "gpt": chats
        | {"model": {"name": "gpt", "args": {"dim": 16, "layers": 2, "heads": 2, "dropout": 0.2}}},
        "lora": chats | {"model": bases["distill"]["model"] | {"lora": lora}},
        "dpo": recipe(bases["dpo"] | {"batch": TWELVE}, model={"lora": lora}),
        "fnet": classifier("fnet", intermediate_size=24, hidden_dropout_prob=0.0),
        "convbert": classifier("convbert", intermediate_size=24, embedding_size=16),
    }


PER_SAMPLE = ("bert", "t5", "embedder", "gpt2", "gpt", "lora", "dpo")
COUPLED = ("fnet", "convbert")
LAYOUTS = {
    2: {"backend": BACKENDS["zero3"] | {"activation_checkpointing": True}},
    3: {"backend": BACKENDS["fsdp"], "batch": {"grad_accum_steps": 2}},
}


@pytest.fixture(scope="module")
def on_ranks(recipes, tmp_path_factory):
    def cases(ranks):
        some = {name: recipe(recipes[name], **LAYOUTS[ranks]) for name in PER_SAMPLE}
        some |= {name: recipe(recipes[name], backend=LAYOUTS[ranks]["backend"]) for name in COUPLED}
        some["stopped"] = recipes["bert"] | {"options": {"stop_after": 2}}
        if ranks == 2:
            some["compiled"] = recipe(
                recipes["gpt2"], backend={"compile": "aot_eager", "activation_checkpointing": "selective"}
            )
            some["fitted"] = recipe(
                recipes["bert"], batch={"micro_batch_size": "fit"}, backend={"name": "auto"}
            )
            some["split"] = recipe(recipes["gpt"], backend={"context_parallel": 2})
        return some

    return {ranks: train_all(tmp_path_factory.mktemp("ranks"), ranks, cases(ranks)) for ranks in LAYOUTS}


def weights_of(run):
    assert run.error is None, run.error
    return load_file(next((run.folder / "final").glob("*.safetensors")))


@pytest.mark.slow
@pytest.mark.parametrize("name", PER_SAMPLE)
def test_dropout_gives_the_same_weights_on_any_ranks_as_for_each_sample_alone(
    recipes, on_ranks, train_here, name
):
    unpadded = {"micro_batch_size": 1, "dropout_per": "sample"}
    alone = weights_of(train_here(recipe(recipes[name], batch=unpadded), "alone"))
    for run in (train_here(recipes[name]), on_ranks[2][name], on_ranks[3][name]):
        assert largest_gap(weights_of(run), alone) < 1e-5 and "idle" not in run.log
    stated = train_here(recipe(recipes[name], batch={"micro_batch_size": 12}), "stated")
    assert largest_gap(weights_of(stated), alone) > 1e-4  # torch's own draws


@pytest.mark.slow
@pytest.mark.parametrize("name", COUPLED)
def test_a_model_that_reads_its_padding_gets_one_micro_batch_on_any_ranks(
    recipes, on_ranks, train_here, name
):
    stated = train_here(recipe(recipes[name], batch={"micro_batch_size": 12}), "stated").weights
    for run in (train_here(recipes[name]), on_ranks[2][name], on_ranks[3][name]):
        assert largest_gap(run.weights, stated) < 1e-5
    assert "2 of 3 ranks will idle. batch.micro_batch_size: 4 would use them all" in on_ranks[3][name].log


@pytest.mark.slow
@pytest.mark.parametrize(("name", "plain"), [("compiled", "gpt2"), ("fitted", "bert")])
def test_compiling_and_fitting_keep_the_masks(recipes, on_ranks, train_here, name, plain):
    assert largest_gap(on_ranks[2][name].weights, train_here(recipes[plain]).weights) < 1e-5


@pytest.mark.slow
def test_a_split_that_would_change_the_masks_is_refused(on_ranks):
    assert "backend.context_parallel: the model draws random numbers" in on_ranks[2]["split"].error


@pytest.mark.slow
def test_a_resume_keeps_the_masks_whatever_its_micro_batch(recipes, on_ranks, train_here):
    stopped, unbroken = str(on_ranks[3]["stopped"].folder), train_here(recipes["bert"]).weights
    for name, batch in {"derived": {}, "stated": {"micro_batch_size": 3}}.items():
        assert (
            largest_gap(
                train_here(recipe(recipes["bert"], batch=batch), name, resume=stopped).weights, unbroken
            )
            < 1e-5
        )
    with pytest.raises(Exception, match="dropout_per: sample -> micro_batch"):
        train_here(recipe(recipes["bert"], batch={"dropout_per": "micro_batch"}), "other", resume=stopped)


def test_the_recipe_that_a_run_writes_trains_the_same_model(recipes, train_here):
    run = train_here(recipes["gpt"])
    written = yaml.safe_load((run.folder / "recipe.yaml").read_text())
    del written["output_dir"]
    assert largest_gap(train_here(written, "again").weights, run.weights) == 0


def finding(folder, content):
    plan = plan_recipe(write_recipe(folder, content), [], detect_ranks(1))
    data, blueprint = open_task(plan.recipe)
    return try_together_and_apart(plan.recipe, blueprint, data, CPU)


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_the_trial_finds_no_tie_where_there_is_none(recipes, tmp_path, monkeypatch, family):
    monkeypatch.setattr(stand_in, "SMALL", 300)  # as in a large model, most weights are noise
    sizes = TINY | ARCHITECTURES[family] | {"vocab_size": 256, "max_position_embeddings": 128}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    assert (
        finding(tmp_path, recipes["gpt"] | {"model": {"hf": tiny.saved(tmp_path / "model", model)}}).problem
        is None
    )


def test_the_trial_of_a_deep_model_skips_blocks_and_still_finds_a_tie(recipes, tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in, "SHALLOW_ABOVE", 0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 6, "num_attention_heads": 2}
    data = recipes["bert"]["data"] | {"tokenizer": "bytes"}
    for family, is_tied in {"bert": False, "convbert": True}.items():
        content = recipes["bert"] | {"model": {"architecture": family, "args": sizes}, "data": data}
        assert bool(finding(tmp_path, content).problem) == is_tied


@pytest.mark.slow
def test_on_a_gpu_the_masks_are_the_same_on_any_ranks(recipes, tmp_path_factory):
    on_device = {"backend": {"precision": "fp32"}, "data": {"workers": 0}}
    # Long enough for attention to be recomputed.
    text = {
        "format": "text",
        "train": "builtin:python-stdlib",
        "tokenizer": "bytes",
        "seq_len": 300,
    }
    cases = {
        "bert": recipe(recipes["bert"], **on_device),
        "gpt2": recipe(recipes["gpt2"] | {"data": text}, **on_device),
        "fnet": recipe(recipes["fnet"], **on_device),
    }
    one, two = (
        train_all(tmp_path_factory.mktemp("gpu"), n, cases, env=pretend_environment()) for n in (1, 2)
    )
    for name in cases:
        assert largest_gap(one[name].weights, two[name].weights) < 1e-5 and "cuda" in two[name].log
        assert ("will idle" in two[name].log) == (name == "fnet"), two[name].log
