import json
import re

import pytest

from shardtrain.errors import UserError
from shardtrain.reporting.report import MAX_POINTS, read_run, render_report, thinned


def write_run(folder, recipe="seed: 0", tail=""):
    folder.mkdir()
    lines = [
        {"step": 1, "loss": 3.0, "grad_norm": 1.0, "lr": 0.1, "samples": 8, "samples_per_s": 10.0},
        {"step": 2, "loss": float("nan"), "grad_norm": None, "lr": 0.1, "samples": 16, "samples_per_s": 30.0},
        {"step": 2, "eval_loss": 1.25, "eval_samples": 5},
        {"step": 3, "loss": 2.0, "grad_norm": 0.5, "lr": 0.1, "samples": 24, "samples_per_s": 20.0},
        {"step": 3, "eval_loss": 1.5, "eval_samples": 5},
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    (folder / "recipe.yaml").write_text(recipe)
    return folder


def test_a_live_run_is_read_up_to_its_partial_line(tmp_path):
    run = read_run(write_run(tmp_path / "live", tail='{"step": 4, "lo'))
    assert run.series["loss"] == {1: 3.0, 3: 2.0} and run.series["grad_norm"] == {1: 1.0, 3: 0.5}
    expected = {"Steps": 3, "Last held-out loss": 1.5, "Best held-out loss": 1.25, "Median samples/s": 20.0}
    assert run.summary().items() >= expected.items()


def test_damage_and_other_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"metrics\.jsonl:6"):
        read_run(write_run(tmp_path / "damaged", tail='oops\n{"step": 4}\n'))
    with pytest.raises(UserError, match="output_dir"):
        read_run(tmp_path)


def test_the_page_is_self_contained_escaped_and_shows_what_differs(tmp_path):
    first = write_run(tmp_path / "<script>$x^", "seed: 0\noptimizer: {lr: 0.5}\noutput_dir: a")
    second = write_run(tmp_path / "b", "seed: 0\noptimizer: {lr: 0.25, name: <b>}\noutput_dir: b")
    page = render_report([read_run(first), read_run(second)])

    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;$x^" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 5
    differing = page.partition("Recipe keys that differ")[2].partition("</table>")[0]
    assert re.findall(r"<tr><th>([\w.]+)</th><td>", differing) == ["optimizer.lr", "optimizer.name"]


def test_a_run_that_has_not_stepped_yet_still_gets_a_page(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert "No step has finished" in render_report([read_run(tmp_path)])


def test_thinning_a_long_run_keeps_its_spike():
    steps, means, least, most = thinned(dict.fromkeys(range(1, 60_001), 1.0) | {31_337: 101.0})
    assert len(steps) == MAX_POINTS
    assert (max(means), min(least), max(most)) == (2.0, 1.0, 101.0)
