"""`shardtrain eval` gives a run's own figures again, and changes nothing."""

import json
from pathlib import Path

import pytest

from tests.support.oracle import plain_loop
from tests.support.ranks import AWKWARD, TASKS, recipe, shardtrain, write_recipe

CONTENT = recipe(train={"eval_every": 2, "checkpoint_every": 2})


def evaluations(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "eval_loss" in line]


def evaluated(cli, *arguments):
    result = cli("eval", *map(str, arguments), "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_a_run_a_checkpoint_and_an_export_score_as_they_did(train_with_cli, cli, tmp_path):
    file, run = train_with_cli(CONTENT)
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    early, late = evaluations(run)
    assert late["eval_loss"] == pytest.approx(plain_loop(AWKWARD).eval_loss, rel=1e-5)
    assert evaluated(cli, file) == evaluated(cli, file, "--weights", run / "final") == late
    assert evaluated(cli, file, "--weights", run / "checkpoints" / "step-00000002") == early
    assert f"{late['eval_loss']:.6g}" in cli("eval", str(file)).out
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


@pytest.mark.slow
def test_more_ranks_than_the_batch_suits_give_the_same_line(train_with_cli, warm):
    file, run = train_with_cli(recipe(batch={"train_batch_size": 5}))
    status, output = shardtrain("eval", file, "backend.name=fsdp", "--nproc", 2, "--json", env=warm)
    assert status == 0, output
    (line,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert line == pytest.approx(evaluations(run)[-1], rel=1e-5)


def test_a_recipe_for_many_replicas_is_evaluated_on_one_rank(train_with_cli, cli, tmp_path):
    _, run = train_with_cli(AWKWARD)
    file = write_recipe(
        tmp_path, recipe(backend={"replicas": 4}, sync={"name": "diloco", "every": 2}), "many"
    )
    assert evaluated(cli, file, "--weights", run) == evaluations(run)[-1]


def test_what_cannot_be_evaluated_is_one_message(train_with_cli, cli, tmp_path):
    file, run = train_with_cli(CONTENT)
    text = CONTENT | {"model": {"name": "gpt"}, "data": {"format": "text", "train": TASKS}}
    other = str(write_recipe(tmp_path, text, "other"))
    for arguments, words in {
        (str(file), "--weights", "absent"): "absent does not exist",
        (other, "--weights", str(run)): "nothing held out",
        (other, "--weights", str(run), "data.eval_fraction=0.1"): "missing: positions.weight",
    }.items():
        result = cli("eval", *arguments)
        assert (result.status, result.out) == (2, "") and words in result.err


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


WORDS = ("a", "bc", "def", "ghij", "klmno", "pq")
TASK_DATA = {
    "labelled": [{"text": word, "label": "odd" if len(word) % 2 else "even"} for word in WORDS],
    "preferences": [{"prompt": word, "chosen": word.upper(), "rejected": word * 2} for word in WORDS],
    "pairs": [{"anchor": word, "positive": word.upper()} for word in WORDS],
}
NEW_LLAMA = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["whole", "lora"])
@pytest.mark.parametrize("data_format", TASK_DATA)
def test_each_task_and_folder_scores_as_in_its_run(train_with_cli, cli, tmp_path, data_format, lora):
    pytest.importorskip("peft")
    rows = write_rows(tmp_path / "rows.jsonl", TASK_DATA[data_format])
    held_out = write_rows(tmp_path / "held.jsonl", TASK_DATA[data_format][::-1])
    first = {
        "model": {"architecture": "llama", "args": NEW_LLAMA | {"vocab_size": 260}},
        "data": {"format": "text", "train": TASKS, "seq_len": 16},
        "batch": {"train_batch_size": 3},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 2},
    }
    second = recipe(
        first,
        model={"init_from": str(train_with_cli(first, "first")[1]), "lora": lora},
        task={"name": "contrastive" if data_format == "pairs" else None},
        data={"format": data_format, "train": rows, "eval": held_out},
        train={"ema": 0.5, "best": {"metric": "eval_loss"}},
    )
    file, run = train_with_cli(second)
    (line,) = evaluations(run)
    for weights in (run, run / "final", run / "best"):
        found = evaluated(cli, file, "--weights", weights)
        assert found == pytest.approx({key: line[key] for key in found}, rel=1e-5)
    assert evaluated(cli, file, "--weights", run / "ema")["eval_loss"] == pytest.approx(
        line["eval_ema_loss"], 1e-5
    )
    if data_format == "labelled":
        Path(rows).write_text(Path(rows).read_text().replace("odd", "all"))
        Path(held_out).write_text(Path(rows).read_text())
        assert "tells the classes even, odd apart" in cli("eval", str(file)).err
        (run / "final" / "classes.txt").unlink()  # as if transformers had saved it
        assert "is for even, odd, not all, even" in cli("eval", str(file)).err
