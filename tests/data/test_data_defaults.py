"""What a run does with the data keys that its recipe leaves out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import UserError
from shardtrain.training.inputs import open_task
from tests.data.support import write_jsonl
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, train_all, write_recipe

transformers = pytest.importorskip("transformers")

from tests.support import supervised as tiny  # noqa: E402

RELEASED = Path(__file__).parents[1] / "fixtures" / "former-data-defaults"
GPT = {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def recipe_of(model, **data):
    return tiny.recipe_for(model, {key: str(v) if isinstance(v, Path) else v for key, v in data.items()})


@pytest.fixture
def opened(tmp_path):
    return lambda content: open_task(plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(1)).recipe)


@pytest.fixture
def chats(tmp_path):
    """Of 40, 200 and 400 bytes."""
    rows = [{"instruction": "q", "output": "a" * (size - 22)} for size in (40, 200, 400)]
    return write_jsonl(tmp_path / "chats.jsonl", rows)


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        (GPT, [40, 200, 400]),
        ({"name": "gpt", "args": GPT["args"] | {"context": 300}}, [40, 200, 300]),
        ({"architecture": "llama", "args": SIZES | {"max_position_embeddings": 8192}}, [40, 200, 400]),
        ({"architecture": "llama", "args": SIZES | {"max_position_embeddings": 100}}, [40, 100, 100]),
    ],
)
def test_rows_stay_whole_up_to_the_context_and_are_not_padded_to_it(opened, chats, model, lengths):
    data, _ = opened(recipe_of(model, format="chat", train=chats))
    assert [data.collate([data.train[index]])["input_ids"].numel() for index in range(3)] == lengths
    assert [data.tokens_per_sample, *(len(chat.tokens) for chat in data.longest)] == [max(lengths)] * 2

    packed, _ = opened(recipe_of(model, format="chat", train=chats, pack=True))
    packs = [packed.collate([packed.train[index]])["input_ids"].numel() for index in range(len(packed.train))]
    assert (max(packs), sum(packs)) == (max(lengths), sum(lengths))


def test_an_encoder_that_keeps_positions_for_itself_gets_what_it_can_take(train_here, opened, tmp_path):
    config = transformers.RobertaConfig(**SIZES, vocab_size=18, max_position_embeddings=12, pad_token_id=0)
    folder = tiny.saved(tmp_path / "roberta", transformers.RobertaModel(config), tiny.tokenizer())
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": "red " * 20 * n + "cat", "label": n} for n in (0, 1)])
    content = recipe_of({"hf": folder}, format="labelled", train=rows)
    assert opened(content)[0].tokens_per_sample == 11
    assert "1 of 2 texts are cut to 11 tokens. That is the most" in train_here(content).log


def test_a_later_stage_of_gpt_keeps_the_context_of_its_weights(train_here, chats, tmp_path):
    first = train_here(recipe_of(GPT, format="chat", train=chats), "first")
    short = write_jsonl(tmp_path / "short.jsonl", [{"instruction": "q", "output": "a"}])
    second = train_here(
        recipe_of(GPT | {"init_from": str(first.folder)}, format="chat", train=short), "second"
    )
    assert [len(run.weights["positions.weight"]) for run in (first, second)] == [400, 400]


def test_a_text_that_spells_the_end_token_trains_a_classifier_that_pools_it(train_here, opened, tmp_path):
    half = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in half.items()}
    model = {"architecture": "bart", "args": sizes | {"d_model": 8}}
    texts = ["<s>struck</s> out", "plain"]
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "label": n} for n, text in enumerate(texts)])
    content = recipe_of(model, format="labelled", train=rows)
    data, _ = opened(content)
    assert len(data.train[0].ids) == len(texts[0]) + 2
    assert torch.tensor(train_here(content).column("loss")).isfinite().all()

    write_jsonl(rows, [{"text": "a", "label": 0}, {"text": "a", "text_pair": "b", "label": 1}])
    with pytest.raises(UserError, match=r"a.jsonl:2: some rows have a 'text_pair' and others none"):
        opened(content)


@pytest.mark.slow
def test_whole_rows_and_their_split_are_the_same_on_two_ranks_and_across_a_resume(train_here, tmp_path):
    rows = [{"instruction": f"q{n % 7}", "output": "ab" * 10 * n} for n in range(1, 15)]
    path = write_jsonl(tmp_path / "chats.jsonl", rows)
    content = recipe_of(GPT, format="chat", train=path, eval_fraction=0.3, cache_dir=tmp_path / "cold")
    (folder := tmp_path / "ranks").mkdir()
    stopped = {
        "backend": BACKENDS["fsdp"],
        "output_dir": str(folder / "resumed"),
        "options": {"stop_after": 2},
    }
    resumed = train_all(folder, 2, {"stopped": content | stopped, "resumed": content})["resumed"]
    alone = train_here(content)
    assert len(alone.weights["positions.weight"]) > 300 and "Resuming after step 2" in resumed.log
    assert largest_gap(resumed.weights, alone.weights) < 1e-5
    assert resumed.column("eval_loss")[-1] == pytest.approx(alone.column("eval_loss")[-1])


@pytest.fixture
def released(tmp_path):
    """Runs that the last release stopped after step 3. A `-final` file is where it took one by step 6.

    Never make these again.
    """
    return shutil.copytree(RELEASED, tmp_path / "released")


@pytest.mark.parametrize("name", ["chat", "text", "labelled", "preferences"])
def test_a_run_of_the_last_release_goes_on_with_its_own_length_bos_and_split(
    train_here, released, tmp_path, name
):
    shutil.copytree(released / name, tmp_path / "run")
    run = train_here({"extends": str(released / f"{name}.yaml")})
    assert "Resuming after step 3" in run.log
    assert largest_gap(run.weights, load_file(released / f"{name}-final.safetensors")) < 1e-6
    expected = json.loads((released / "eval-losses.json").read_text())[name]
    assert run.column("eval_loss")[-1] == pytest.approx(expected)

    data = {"group_copies": name != "text"}  # all of its documents are in the held-out end
    anew = train_here({"extends": str(released / f"{name}.yaml"), "data": data}, "anew")
    assert anew.column("eval_loss")[-1] != pytest.approx(expected)


def test_a_run_that_was_trained_on_its_test_file_must_allow_the_change(train_here, released, tmp_path):
    shutil.copytree(released / "splits", tmp_path / "run")
    with pytest.raises(UserError, match=r"data \(its fingerprint\).*\n.*--allow-changes"):
        train_here({"extends": str(released / "splits.yaml")})
