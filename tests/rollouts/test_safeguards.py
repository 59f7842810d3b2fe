"""Where the tasks that sample meet a reward model's run, the check for ruin, DiLoCo and unusual models."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
import transformers

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.data.formats.prompts import Prompt, collate_completions
from shardtrain.distributed.session import rank_session
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.losses.token_scores import token_scores
from shardtrain.sizing import size_job
from shardtrain.tasks.grouped_lm import GroupedLM
from shardtrain.training.lifecycle import RunOptions, run_recipe
from shardtrain.verify.comparison import Comparison, Verdict
from tests.support.fork_server import ENGINES
from tests.support.forked import on_ranks
from tests.support.frozen import write_rows
from tests.support.ranks import recipe, write_recipe
from tests.support.rollouts import ROWS, SIZES, grpo_recipe, lines_of, save_policy

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("kind", "changes", "is_shared"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 10}, False),
        ("minimax", {"head_dim": 8, "block_size": 4}, False),  # every other layer is recurrent
        ("roberta", {"is_decoder": True}, False),  # its positions start at 2
    ],
)
def test_a_prompt_is_read_once_only_where_that_changes_nothing(kind, changes, is_shared):
    settings = SIZES | {"vocab_size": 40, "num_key_value_heads": 2, "initializer_range": 0.2} | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    completions = [[5, 9], [6, 8, 7], [4]]
    batch = collate_completions([Prompt(list(range(10, 19)), "", 3)] * 3, completions, completions)
    task = GroupedLM(model.eval())
    expected = task.read_logits(task.to_device(batch, CPU), token_scores)[0]
    task.may_share_prompts = True
    task.tune(CPU, lambda function: function)
    moved = task.to_device(batch, CPU)
    torch.testing.assert_close(task.read_logits(moved, token_scores)[0], expected)
    assert ("shared_prefixes" in moved) == is_shared


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_reward_model_scores_completions_as_it_was_trained_to(train_here, tmp_path, lora):
    base = grpo_recipe(tmp_path)
    pair = {"prompt": "aaaa", "chosen": "ab", "rejected": "kk"}
    data = {"format": "preferences", "train": write_rows(tmp_path / "pairs.jsonl", [pair] * 12)}
    scoring = recipe(base, model={"lora": lora}) | {"task": {"name": "reward_model"}, "data": data}
    scorer = train_here(scoring, "scorer")
    content = recipe(base, task={"rewards": [{"model": str(scorer.folder)}]}, train={"steps": 1})
    line = next(line for line in lines_of(train_here(content, "policy-run")) if line["completion"])

    held_out = write_rows(tmp_path / "held.jsonl", [pair | {"chosen": line["completion"]}])
    again = train_here(recipe(scoring, data={"eval": held_out}), "again")
    assert line["prompt"] == pair["prompt"]
    assert line["reward"] == pytest.approx(again.column("eval_reward_chosen")[-1], abs=1e-5)

    def weights(content):
        plan = plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(2))
        return size_job(plan, None).memory["fsdp"]["weights"]

    kind = transformers.AutoModelForSequenceClassification
    parameters = kind.from_pretrained(base["model"]["hf"], num_labels=1).num_parameters()
    assert weights(content) - weights(base) == 4 * parameters

    with pytest.raises(UserError, match=r"task\.rewards\.0\.model: .* own output_dir"):
        train_here(content, "scorer", resume="never")
    assert any((scorer.folder / "final").glob("*.safetensors"))


def test_a_reward_model_with_no_row_for_its_padding_is_told_the_size(train_here, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 12)
    content = recipe(grpo_recipe(tmp_path), model={"hf": save_policy(tmp_path / "bytes", vocab_size=256)})
    data = {"format": "preferences", "train": pairs, "tokenizer": "bytes"}
    with pytest.raises(UserError, match=r"pads with token 258.*vocab_size: 259"):
        train_here(content | {"task": {"name": "reward_model"}, "data": data})


def rising_penalty(completion_ids, trainer_state):
    return [-len(ids) * (1e3 if trainer_state.global_step else 1e-3) for ids in completion_ids]


def test_a_policy_is_ruined_by_its_weights_and_not_by_its_loss(train_here, tmp_path):
    task = {"rewards": [f"{__file__}:rising_penalty"], "scale_rewards": "none"}
    content = recipe(grpo_recipe(tmp_path), task=task, train={"steps": 3})
    run = train_here(recipe(content, optimizer={"name": "adamw", "lr": 1e-4}), "sound")
    assert run.column("loss")[-1] > 100 and (run.folder / "final").is_dir()
    with pytest.raises(ShardtrainError, match="ended ruined: the weights have grown"):
        train_here(recipe(grpo_recipe(tmp_path), optimizer={"name": "adamw", "lr": 3}), "wrecked")


def verifies_and_runs(path):
    with rank_session(timeout_s=60) as world:
        plan = plan_recipe(path, [], detect_ranks())
        check = Comparison(plan, world, steps=2).check("ddp")
        run_recipe(plan.with_keys("train", steps=3), world, RunOptions())
    assert check.verdict is Verdict.OK, check


@pytest.mark.slow
def test_verify_and_the_log_follow_replicas_that_each_keep_their_rollouts(tmp_path):
    apart = {"sync": {"name": "diloco"}, "backend": {"replicas": 2}, "batch": {"train_batch_size": 16}}
    data = {"eval": write_rows(tmp_path / "held.jsonl", ROWS[:3])}
    path = write_recipe(
        tmp_path, recipe(grpo_recipe(tmp_path), task={"num_iterations": 2}, data=data, **apart)
    )
    statuses, output = on_ranks(2, verifies_and_runs, path, preload=ENGINES)
    assert statuses == [0, 0], output
    run = SimpleNamespace(folder=tmp_path / "run")
    assert [(line["step"], line["index"]) for line in lines_of(run)] == [*product((1, 3), range(16))]
    assert [line["index"] for line in lines_of(run, "eval")] == [*range(12)]
