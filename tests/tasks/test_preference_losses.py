"""IPO, SimPO, ORPO and the reward model, beside TRL's trainers on whole batches."""

import pytest
import torch

pytest.importorskip("trl")

import datasets
import transformers
import trl
from trl.experimental import cpo, orpo

from shardtrain.config.schema.recipe import Recipe
from shardtrain.training.inputs import open_task
from tests.data.conftest import tokenizer_folder  # noqa: F401
from tests.support import supervised as tiny
from tests.support.frozen import HELD_OUT, RATE, SIZE, STEPS, TRAIN, load_model, save_model, turn, write_rows
from tests.support.oracle import assert_matches, in_batches, train
from tests.support.ranks import BACKENDS, recipe, train_all

SCORER = transformers.AutoModelForSequenceClassification
TASKS = {
    "ipo": {"loss_type": "ipo", "beta": 0.5},
    "simpo": {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.7},
    "orpo": {"loss_type": "orpo", "beta": 0.3},
    "text_reward": {"name": "reward_model"},
    "chat_reward": {"name": "reward_model", "center_rewards_coefficient": 0.1},
}
ON_RANKS = {
    "ipo-zero3": BACKENDS["zero3"],
    "simpo-fsdp": BACKENDS["fsdp"],
    "orpo-ddp": BACKENDS["ddp"],
    "orpo-split": {"name": "fsdp", "context_parallel": 2},
    "text_reward-zero3": BACKENDS["zero3"],
    "chat_reward-fsdp": BACKENDS["fsdp"],
}


def rows_of(name, pairs):
    if name != "chat_reward":
        return [{"prompt": ask, "chosen": f" {good}", "rejected": f" {bad}"} for ask, good, bad in pairs]
    return [
        {"chosen": [turn("user", ask), turn("assistant", good)], "margin": len(bad) / 10}
        | {"rejected": [turn("user", ask), turn("assistant", bad)]}
        for ask, good, bad in pairs
    ]


def trainer_of(name, folder, rows):
    settings = {"output_dir": folder / "unused", "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"gradient_checkpointing": False} | {k: v for k, v in TASKS[name].items() if k != "name"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    common = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if "reward" in name:
        return trl.RewardTrainer(SCORER.from_pretrained(folder), trl.RewardConfig(**settings), **common)
    tokenizer.pad_token = tokenizer.eos_token
    if name == "ipo":
        return trl.DPOTrainer(load_model(folder), load_model(folder), trl.DPOConfig(**settings), **common)
    if name == "simpo":
        return cpo.CPOTrainer(load_model(folder), args=cpo.CPOConfig(**settings, cpo_alpha=0), **common)
    del settings["loss_type"]
    return orpo.ORPOTrainer(load_model(folder), orpo.ORPOConfig(**settings), **common)


@pytest.fixture(scope="module")
def cases(tmp_path_factory, tokenizer_folder):  # noqa: F811
    """Each task's recipe, and what TRL's loss makes of it."""
    folder, made = tmp_path_factory.mktemp("preferences"), {}
    save_model(folder / "model", vocab_size=320)
    SCORER.from_pretrained(folder / "model", num_labels=1).save_pretrained(folder / "scorer")
    for name, task in TASKS.items():
        source = folder / ("scorer" if "reward" in name else "model")
        transformers.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(source)
        files = {
            split: write_rows(folder / f"{name}-{split}.jsonl", rows_of(name, pairs))
            for split, pairs in (("train", TRAIN), ("eval", HELD_OUT))
        }
        content = {
            "model": {"hf": str(source)},
            "task": task,
            "data": {"format": "preferences", "shuffle": False, **files},
            "batch": {"train_batch_size": SIZE, "micro_batch_size": 2, "uneven": True},
            "optimizer": {"name": "sgd", "lr": RATE},
            "train": {"steps": STEPS},
        }
        made[name] = content, trained_by(trainer_of(name, source, rows_of(name, TRAIN + HELD_OUT)))
    return made


def trained_by(trainer):
    model, samples = trainer.model.train(), list(trainer.train_dataset)

    def mean_loss(some):
        return trainer.compute_loss(model, trainer.data_collator(some))

    batches = in_batches(samples[: len(TRAIN)], SIZE)
    expected = train(model, torch.optim.SGD(model.parameters(), lr=RATE), batches, STEPS, mean_loss)
    expected.eval_loss = mean_loss(samples[len(TRAIN) :]).item()
    return expected


@pytest.fixture(scope="module")
def runs(cases, tmp_path_factory):
    recipes = {run: recipe(cases[run.partition("-")[0]][0], backend=how) for run, how in ON_RANKS.items()}
    for name in TASKS:
        recipes[name] = recipe(cases[name][0], backend=BACKENDS["zero2"], options={"stop_after": 2})
    return train_all(tmp_path_factory.mktemp("runs"), 2, recipes)


@pytest.mark.slow
@pytest.mark.parametrize("run", ON_RANKS)
def test_two_ranks_make_trls_updates(cases, runs, run):
    assert_matches(runs[run], cases[run.partition("-")[0]][1])


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_resume_on_one_rank_with_another_micro_batch_does_too(cases, runs, train_here, name):
    content, expected = cases[name]
    assert runs[name].error is None
    resumed = recipe(content, batch={"micro_batch_size": 3}, output_dir=str(runs[name].folder))
    train_here(resumed)
    assert_matches(runs[name], expected)


@pytest.mark.parametrize("name", ["ipo", "simpo", "orpo"])
def test_only_ipo_builds_a_reference(cases, name):
    _, blueprint = open_task(Recipe.model_validate(cases[name][0] | {"output_dir": "unused"}))
    assert (blueprint.frozen is not None) == (name == "ipo")


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_language_model_becomes_a_classifier_that_scores_alone_and_in_a_batch(cases, train_here, lora):
    run = train_here(recipe(cases["chat_reward"][0], model={**cases["ipo"][0]["model"], "lora": lora}))
    model = SCORER.from_pretrained(run.folder / "final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder / "final")

    def rewards(chats):
        return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]

    for side in ("chosen", "rejected"):
        chats = [row[side] for row in rows_of("chat_reward", HELD_OUT)]
        torch.testing.assert_close(rewards(chats), torch.cat([rewards([chat]) for chat in chats]))
        assert rewards(chats).mean().item() == pytest.approx(run.column(f"eval_reward_{side}")[-1], abs=1e-5)


def test_an_encoder_scores_a_text_between_its_special_tokens(tmp_path, train_here):
    rows = [{"prompt": "the", "chosen": f" {row['text']}", "rejected": " owl owl"} for row in tiny.rows(5, 0)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    model = {"hf": tiny.saved(tmp_path / "bert", tiny.bert("MaskedLM"), tiny.tokenizer())}
    data = {"format": "preferences", "train": path, "eval": write_rows(tmp_path / "held.jsonl", rows[:1])}
    run = train_here(tiny.recipe_for(model, data, task={"name": "reward_model"}))
    scorer = transformers.pipeline("text-classification", str(run.folder / "final"), device="cpu")
    assert scorer("the owl owl")[0]["score"] == pytest.approx(
        run.column("eval_reward_rejected")[-1], abs=1e-5
    )
