import json
from pathlib import Path

import pytest

from shardtrain.cli.init import Starter
from tests.support.ranks import shardtrain

DOWNLOADING = (Starter.classification, Starter.masked_lm, Starter.seq2seq, Starter.lora, Starter.distill)
DOWNLOADING += (Starter.qlora, Starter.multi_label, Starter.token_classification)


@pytest.mark.parametrize("kind", Starter)
def test_each_starter_is_valid_without_a_warning(cli, kind):
    assert cli("init", kind, "-o", "new/recipe.yaml").status == 0
    report = json.loads(cli("check-config", "new/recipe.yaml", "--world-size", "2", "--json").out)
    assert report["ok"] and not report["warnings"]


@pytest.mark.parametrize("existing", ["recipe.yaml", "task.py"])
def test_nothing_is_overwritten_or_half_written(cli, existing):
    Path(existing).write_text("mine")
    status, _, err = cli("init", "custom")
    assert status == 2 and existing in err
    assert {path.name for path in Path().iterdir()} == {"small.yaml", existing}
    assert Path(existing).read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in Starter if kind not in DOWNLOADING])
def test_each_starter_trains(cli, warm, kind):
    cli("init", kind)
    status, output = shardtrain("run", "recipe.yaml", "train.steps=2", env=warm)
    assert status == 0, output
    last = json.loads(Path(f"runs/{kind}/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 2 and last["eval_reward" if kind == Starter.grpo else "eval_loss"] > 0
