"""The report shows what the model wrote, as text."""

import json

from shardtrain.reporting.report import read_run, render_report


def test_it_shows_the_first_and_last_completions_and_no_markup_of_theirs(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("")
    lines = [
        {"step": step, "split": split, "prompt": "Say it.", "completion": completion, "reward": 0.25}
        for step in range(1, 11)
        for split, completion in (
            ("train", f"<b>{step}</b>"),
            ("fixed", [{"role": "assistant", "content": "hi"}]),
        )
    ]
    (tmp_path / "completions.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 11, "sp')
    page = render_report([read_run(tmp_path)])
    assert [step for step in range(1, 11) if f"&lt;b&gt;{step}&lt;" in page] == [1, 4, 7, 10]
    assert "<b>" not in page and "assistant: hi" in page and "0.25" in page
