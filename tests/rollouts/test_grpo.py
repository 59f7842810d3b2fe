"""GRPO on one rank, beside TRL's on the same completions."""

import pytest
import torch
import transformers

from shardtrain.errors import UserError
from shardtrain.tasks import grouped_lm
from tests.support import rollouts as support
from tests.support.frozen import turn, write_rows
from tests.support.ranks import recipe, shardtrain, weights_in, write_recipe
from tests.support.rollouts import ROWS, grpo_recipe, lines_of, save_policy

CASES = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "temperature": 0.7, "mask_truncated_completions": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "clipped": {"num_iterations": 3, "beta": 0.3, "epsilon": 0.05, "epsilon_high": 0.1},
    "chats and a reward model": {"beta": 0.1, "mask_truncated_completions": True},
}
CHATS = [row | {"prompt": [turn("user", row["prompt"])]} for row in ROWS]


@pytest.fixture
def base(tmp_path):
    return grpo_recipe(tmp_path)


def distance(weights, expected, start):
    """As a share of how far the weights moved."""
    apart, moved = (
        torch.cat([(expected[name] - other[name]).flatten() for name in expected]).norm()
        for other in (weights, start)
    )
    return apart / moved


@pytest.mark.parametrize("case", CASES)
def test_the_update_and_the_metrics_are_trls(train_here, tmp_path, base, case):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    keys, rows, rewards, weights = CASES[case], ROWS, [support.has_letter, support.short], [1, 0.3]
    content = recipe(base, task=keys, train={"steps": (steps := 2 * keys.get("num_iterations", 1))})
    if "chats" in case:
        kind = transformers.AutoModelForSequenceClassification
        rows, judge = CHATS, save_policy(tmp_path / "judge", 1, kind, num_labels=1)
        rewards, weights = [*rewards, judge], [*weights, -2]
        content["task"]["rewards"].append({"model": judge, "weight": -2})
        write_rows(tmp_path / "prompts.jsonl", rows)
    run = train_here(content)
    sampled = iter(line["completion_ids"] for line in lines_of(run))

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [next(sampled) for _ in prompt_ids], None, None

    settings = trl.GRPOConfig(
        tmp_path / "trl",
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "shuffle_dataset": False},
        **{"num_generations": 4, "max_completion_length": 10, "reward_weights": weights, "max_steps": steps},
        **keys,
    )
    theirs = Replaying(base["model"]["hf"], rewards, settings, datasets.Dataset.from_list(rows))
    theirs.train()
    assert distance(run.weights, theirs.model.state_dict(), weights_in(tmp_path / "policy")) < 1e-5
    names = ["reward", "rewards/has_letter/mean", "rewards/short/mean", "frac_reward_zero_std"]
    for name in [*names, "completions/mean_length", "completions/clipped_ratio"]:
        assert run.column(name)[0] == pytest.approx(theirs.state.log_history[0][name], rel=1e-5), name
    assert 0 < run.column("completions/clipped_ratio")[0] < 1
    if case == "clipped":
        assert max(run.column("clip_ratio/region_mean")) > 0.05 and run.column("kl")[-1] > 0


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gpt"])
def test_sharing_the_prompts_changes_no_weight(train_here, base, monkeypatch, kind):
    model = {
        "architecture": kind,
        "args": support.SIZES | ({"num_key_value_heads": 2} if kind != "gpt2" else {}),
    }
    if kind == "gpt2":
        del model["args"]["intermediate_size"]
    if kind == "gpt":
        model = {"name": "gpt", "args": {"dim": 32, "layers": 2, "heads": 4}}
    content = recipe(base, task={"beta": 0.1}, data={"tokenizer": base["model"]["hf"]}) | {"model": model}
    shared = train_here(content, "shared")
    monkeypatch.setattr(grouped_lm, "WORTH_SHARING", 0)
    apart = train_here(content, "apart")
    torch.testing.assert_close(shared.weights, apart.weights, atol=2e-6, rtol=1e-5)
    tokens = [run.column("tokens_per_s")[0] / run.column("samples_per_s")[0] for run in (shared, apart)]
    assert tokens[0] < 0.8 * tokens[1]


def test_the_experts_balance_does_not_depend_on_the_micro_batch(train_here, base):
    experts = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
    model = {"architecture": "mixtral", "args": support.SIZES | experts | {"router_aux_loss_coef": 1.0}}
    content = recipe(base, task={"loss_type": "grpo"}, data={"tokenizer": base["model"]["hf"]}) | {
        "model": model
    }
    one, other = (train_here(recipe(content, batch={"micro_batch_size": n}), f"of-{n}") for n in (1, 5))
    torch.testing.assert_close(one.weights, other.weights, atol=2e-6, rtol=1e-5)


def test_on_policy_distillation_is_a_plain_loops_on_the_students_completions(train_here, tmp_path, base):
    teacher = save_policy(tmp_path / "teacher", seed=1, num_hidden_layers=1)
    task = {"name": "distill", "teacher": teacher, "temperature": 1.5, "max_completion_length": 10}
    run = train_here(
        recipe(base, batch={"train_batch_size": 6}, data={"eval_fraction": 0.2}) | {"task": task}
    )
    student, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, (base["model"]["hf"], teacher))
    tokenizer, optimizer = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "policy"),
        torch.optim.SGD(student.parameters(), 0.5),
    )
    for step in (1, 2):
        divergences = []
        for line in (line for line in lines_of(run) if line["step"] == step):
            ids = torch.tensor([tokenizer.encode(line["prompt"]) + line["completion_ids"][:-1]])
            own, taught = (
                torch.distributions.Categorical(
                    logits=model(ids).logits[0, -len(line["completion_ids"]) :] / 1.5
                )
                for model in (student, teacher)
            )
            divergences.append(torch.distributions.kl_divergence(taught, own))
        optimizer.zero_grad()
        (1.5**2 * torch.cat(divergences).mean()).backward()
        optimizer.step()
    assert distance(run.weights, student.state_dict(), weights_in(tmp_path / "policy")) < 1e-5
    assert run.column("eval_divergence")[0] > 0


def test_the_best_weights_have_the_best_held_out_reward(train_here, base):
    train = {"steps": 3, "eval_every": 1, "best": {"metric": "eval_reward", "mode": "max"}, "ema": 0.5}
    logging = {"prompts": ["abc"], "max_new_tokens": 5}
    run = train_here(
        recipe(
            base, task={"num_generations_eval": 3}, data={"eval_fraction": 0.3}, train=train, logging=logging
        )
    )
    rewards = run.column("eval_reward")
    for step, reward in enumerate(rewards, 1):
        own = [line["reward"] for line in lines_of(run, "eval") if line["step"] == step]
        assert len(own) == 9 and reward == pytest.approx(sum(own) / 9)
    assert run.column("eval_loss") == [-reward for reward in rewards]
    assert f"at step {1 + rewards.index(max(rewards))}. Those weights" in run.log

    model = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "final")
    ids = model.generate(torch.tensor([[0, 1, 2]]), max_new_tokens=5, do_sample=False)[0, 3:]
    text = transformers.AutoTokenizer.from_pretrained(run.folder / "final").decode(
        ids, skip_special_tokens=True
    )
    assert [line["step"] for line in lines_of(run, "fixed")] == [1, 2, 3]
    assert lines_of(run, "fixed")[-1]["completion"] == text


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise KeyError('boom')", "raised KeyError: 'boom'"),
        ("raise SystemExit(0)", "called exit(0)"),
        ("return ['1'] * 4", "returned '1', which is no finite number"),
        ("return [float('nan')] * 4", "returned nan, which is no finite number"),
        ("return 1.0", "must return a list of 4"),
    ],
)
def test_a_bad_reward_is_named_with_its_row_and_the_checkpoint_stays(
    train_here, tmp_path, base, ending, words
):
    (tmp_path / "bad.py").write_text(
        f"{'async ' * ('KeyError' in ending)}def bad(prompts, completions):\n"
        f"    if prompts[0] == {ROWS[4]['prompt']!r}:\n        {ending}\n"
        "    return list(map(len, completions))\n"
    )
    with pytest.raises(UserError) as error:
        train_here(recipe(base, task={"rewards": ["bad.py:bad"]}, train={"checkpoint_every": 1}))
    assert all(each in str(error.value) for each in ("bad.py:bad", "prompts.jsonl:5", words))
    assert (tmp_path / "run" / "checkpoints" / "step-00000001" / "manifest.json").exists()


@pytest.mark.slow
def test_a_reward_that_hangs_is_named_with_its_row(tmp_path, base, warm):
    (tmp_path / "stuck.py").write_text(
        "import time\n"
        "def stuck(completions, trainer_state):\n"
        "    time.sleep(1000 * trainer_state.global_step)\n"
        "    return list(map(len, completions))\n"
    )
    sections = {"backend": {"timeout_s": 3}, "train": {"checkpoint_every": 1}}
    path = write_recipe(tmp_path, recipe(base, task={"rewards": ["stuck.py:stuck"]}, **sections))
    status, output = shardtrain("run", path, env=warm, timeout=60)
    assert status and "stuck.py:stuck, for" in output and "prompts.jsonl:4" in output, output
    assert (tmp_path / "run" / "checkpoints" / "step-00000001" / "manifest.json").exists()


def test_rewards_get_every_column_of_a_table_and_may_log(train_here, tmp_path, base):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    rows = [row | {"tests": [[n, n + 1]]} for n, row in enumerate(CHATS)]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "own.py").write_text(
        "import numpy\n"
        "def own(prompts, completions, tests, log_metric, log_extra, **others):\n"
        "    log_metric('first', tests[0][0][0])\n"
        "    log_extra('others', [' '.join(sorted(others))] * len(prompts))\n"
        "    prompts[0].append(completions[0].pop())\n"
        "    return numpy.arange(len(prompts))\n"
    )
    run = train_here(recipe(base, task={"rewards": ["own.py:own"]}, data={"train": "rows.parquet"}))
    line = lines_of(run)[0]
    assert run.column("first") == [1, 4] and line["extra"] == {
        "others": "completion_ids letter trainer_state"
    }
    assert line["prompt"] == CHATS[0]["prompt"] and line["completion"][0]["role"] == "assistant"


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"batch": {"train_batch_size": 10}}, "Use 8 or 12"),
        ({"batch": {"train_batch_size": None, "micro_batch_size": 3}}, "no whole groups"),
        ({"task": {"rewards": None}}, "task.rewards"),
        ({"task": {"loss_type": "ipo"}}, "grpo takes dapo, grpo or dr_grpo"),
        (
            {"task": {"rewards": [f"{support.__file__}:text_of"]}},
            "takes `completion`, and the data has no such",
        ),
        ({"task": {"rewards": [{"model": "policy"}]}}, "Train it with task.name: reward_model"),
        ({"data": {"seq_len": 4}}, "11 prompts of 11 dropped"),
        ({"logging": {"prompts": ["a"]}}, "Give data.eval"),
    ],
)
def test_what_cannot_work_is_refused(train_here, base, sections, words):
    with pytest.raises(UserError, match=words):
        train_here(recipe(base, **sections))
