"""A revision pins a model's weights, config and tokenizer, and a dataset's rows."""

import json
from itertools import pairwise

import pytest

from shardtrain.checkpoint.reader import Checkpoint
from tests.hf.test_loading import DECODER, TEXT, loss_of, newest, on, on_text, saved
from tests.support.hub import serving
from tests.support.ranks import recipe, train_all

transformers = pytest.importorskip("transformers")

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves `tmp_path/COMMIT/` on loopback. Yields its branches, and an environment that points to it."""
    branches = {"main": NEW, "v1": OLD}

    def answer(_method, path):
        parts = path.partition("?")[0].split("/")
        asked = next((b for a, b in pairwise(parts) if a in ("resolve", "revision")), "main")
        file = tmp_path / (commit := branches.get(asked, asked)) / parts[-1]
        if parts[1] == "api":
            return commit, json.dumps([] if "tree" in parts else {"id": "org/tiny", "sha": commit}).encode()
        return commit, file.read_bytes() if file.is_file() else None

    with serving(answer, tmp_path / "home") as environment:
        yield branches, environment


@pytest.mark.slow
def test_a_run_and_its_adapter_keep_the_commit(hub, tmp_path):
    (branches, environment), losses = hub, {}
    for commit, activation in ((OLD, "relu"), (NEW, "silu")):
        settings = DECODER | {"hidden_act": activation, "initializer_range": 0.3 if commit == OLD else 0.2}
        losses[commit] = loss_of(saved(tmp_path, transformers.AutoModelForCausalLM, "llama", **settings))
        (tmp_path / "base").rename(tmp_path / commit)
    for file in (tmp_path / "words").iterdir():  # only the old one has a tokenizer
        file.rename(tmp_path / OLD / file.name)
    main = recipe(on_text(tmp_path), model={"hf": "org/tiny", "lora": {"r": 2}}, data={"tokenizer": None})
    cases = {"v1": recipe(main, model={"revision": "v1"}), "main": main | {"options": {"stop_after": 1}}}
    runs = train_all(tmp_path, 1, cases, environment)
    branches["main"] = OLD
    runs |= train_all(tmp_path, 1, {"main": main}, environment)
    for name, commit in (("v1", OLD), ("main", NEW)):
        final = (run := runs[name]).folder / "final"
        assert run.error is None
        assert run.column("loss")[0] == pytest.approx(losses[commit], rel=1e-5)
        assert Checkpoint(newest(run)).manifest.identity["model.revision"] == commit
        adapter = json.loads((final / "adapter_config.json").read_bytes())
        assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/tiny", commit)
        assert (final / "tokenizer.json").exists() == (commit == OLD)


def test_a_dataset_is_asked_for_at_its_revision(train_here, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")

    def load_dataset(name, subset, revision, streaming):
        assert (name, subset, revision) == ("org/rows", "small", "refs/pr/1")
        return {"dev": datasets.Dataset.from_dict({"text": [TEXT]}).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    data = {"format": "text", "train": "hf:org/rows@refs/pr/1:small:dev", "seq_len": 4}
    assert train_here(on(tmp_path, [{}], "text") | {"model": {"name": "gpt"}, "data": data}).column("loss")
