"""Help, and messages about input that is meant for something else."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from shardtrain.cli import COMMANDS, build_app
from shardtrain.cli.help import EXAMPLES
from tests.support.forked import Forked, command_line


def test_no_summary_is_cut_off(cli):
    assert "..." not in cli("--help").out.partition("Commands:")[2]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_no_python_types_and_an_example_that_parses(cli, command):
    text = cli(command, "--help").out
    assert not re.search(r"<[a-z]|x[<>]=|[{}]|\[(; |\])", text), text
    for example in EXAMPLES[command]:
        assert f"\n  shardtrain {example}\n" in text
        _, *arguments = shlex.split(example.partition(" > ")[0])
        typer.main.get_command(build_app([command])).commands[command].make_context(command, arguments)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"base_model": "org/model"}, "a config for axolotl"),
        ({"base_model": "org/model", "output_dir": "out"}, "a config for axolotl"),
        ({"model_name_or_path": "org/model"}, "a config for TRL"),
        ({}, "does not know 20 of these 22 keys"),
    ],
)
@pytest.mark.parametrize("command", ["check-config", "import-config"])
def test_another_trainers_config_gets_one_line(cli, command, keys, words):
    shared = {"bf16": True, "gradient_accumulation_steps": 4} | {f"option_{n}": n for n in range(20)}
    Path("theirs.yml").write_text(json.dumps(keys | shared))
    status, _, err = cli(command, "theirs.yml")
    assert status == 2 and words in err and err.count("\n") == 1


@pytest.mark.parametrize("key", ["backend.pipeline_parallel", "data.streaming", "backend.data_parallel"])
def test_a_feature_that_is_not_there_is_not_taken_for_a_typo(cli, key):
    status, _, err = cli("check-config", "small.yaml", f"{key}=2")
    assert status == 2 and key in err and "Did you mean" not in err


def test_lora_on_earlier_weights_is_not_said_to_be_on_random_ones(cli):
    arguments = "check-config", "small.yaml", "model.architecture=llama", "model.lora.r=4"
    assert "are random" in cli(*arguments).err
    assert "are random" not in cli(*arguments, "model.init_from=.").err


@pytest.mark.parametrize(
    "arguments",
    [
        "check-config small.yaml data.tokenizer=s3://bucket/tokenizer",
        "check-config small.yaml model.hf=s3://bucket/model",
    ],
)
def test_a_url_is_refused_and_makes_no_folder(cli, arguments):
    status, output = Forked(command_line, *arguments.split()).finish()
    assert status == 2 and "s3:// is not supported" in output and not Path("s3:").exists()


def test_a_misspelt_folder_is_not_taken_for_someone_elses_dataset(cli):
    Path("data").mkdir()
    status, _, err = cli("check-config", "small.yaml", "data.train=data/trian")
    assert status == 2 and "write hf:data/trian" in err


def test_a_report_survives_the_largest_numbers(cli):
    lines = [
        {"step": step, "loss": (-1) ** step * 1e308, "step_time_s": 1e308, "lr": 0.1}
        for step in range(1, 1300)
    ]
    Path("metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert cli("report", ".").status == 0
    Path("metrics.jsonl").write_text("[" * 10**5 + "\n{}\n")
    assert cli("report", ".")[::2] == (2, "metrics.jsonl:1  expected a JSON object with a step.\n")
