"""Each source of a mixture keeps its own position, whatever happens to the weights and the other sources."""

import json
import shutil
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from shardtrain.config.schema.recipe import TrainConfig
from shardtrain.data.feed import Saved
from shardtrain.data.order.mixture import Mixture
from shardtrain.errors import UserError
from tests.data.support import data_of, feed_of, write_jsonl
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all

RELEASED = Path(__file__).parents[1] / "fixtures" / "former-orders"
GPT = {
    "model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}},
    "batch": {"train_batch_size": 6, "micro_batch_size": 2},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "train": {"steps": 6},
}
SIZES = {"a": 40, "b": 25, "c": 30}


@pytest.fixture
def sources(tmp_path):
    """The recipe keys for sources by their weights. The samples of `a` are 0 to 39, of `b` from 100 on."""
    for number, (name, size) in enumerate(SIZES.items()):
        np.save(tmp_path / f"{name}.npy", 100 * number + np.arange(size + 1))

    def keys(alone=None, **weights):
        mixture = [{"train": tmp_path / f"{name}.npy", "weight": weight} for name, weight in weights.items()]
        files = {"train": tmp_path / f"{alone}.npy"} if alone else {"mixture": mixture}
        return {"format": "tokens", "seq_len": 1, **files}

    return keys


def legs(*stretches):
    """The samples and the last batch of a run that is resumed for each `(keys, batch size, steps)`."""
    samples, saved = [], None
    for keys, size, steps in stretches:
        feed = feed_of(size, size, epochs=None, **keys)
        if saved:
            feed.resume(saved)
        with closing(feed.train(saved.step if saved else 0)) as batches:
            for batch in islice(batches, steps):
                samples += batch.micro_batches[0].data["input_ids"].flatten().tolist()
        position = json.loads(json.dumps(batch.position))
        saved = Saved(steps + (saved.step if saved else 0), position, size, data_of(**keys).fingerprint)
    assert batch.samples_seen == len(samples)
    return samples, batch


def assert_none_is_repeated_or_skipped(samples):
    for number, size in enumerate(SIZES.values()):
        own = [sample for sample in samples if sample // 100 == number]
        laps = [own[start : start + size] for start in range(0, len(own), size)]
        assert [len(set(lap)) for lap in laps] == list(map(len, laps))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.integers(2, 30), st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any)))
def test_under_any_schedule_a_source_gives_its_samples_in_the_same_order(schedule):
    mixture = Mixture([range(size) for size in SIZES.values()], [1, 1, 1])
    changing = mixture.scheduled(mixture.stages[0], {1: [1, 1, 1]} | schedule, lambda step: 10 * (step - 1))
    steady, drawn = mixture.draw(np.arange(1000), seed=1), changing.draw(np.arange(300), seed=1)
    steady_sources, sources = (np.searchsorted([40, 65], each, side="right") for each in (steady, drawn))
    for source in range(3):
        own = drawn[sources == source].tolist()
        assert own == steady[steady_sources == source][: len(own)].tolist()
        assert changing.taken(300)[source] == len(own)
    for step, weights in schedule.items():
        counts = np.bincount(sources[10 * (step - 1) : 10 * step], minlength=3)
        assert abs(counts - 10 * np.array(weights) / sum(weights)).max() < 2


def test_a_schedule_gives_what_a_resume_with_those_weights_does_and_resumes_anywhere(sources):
    scheduled = sources(a={1: 3, 6: 1}, b=1, c={6: 2})
    whole, last = legs((scheduled, 4, 40))
    assert Counter(sample // 100 for sample in whole[:20]) == {0: 15, 1: 5}
    assert Counter(sample // 100 for sample in whole[20:60]) == {0: 10, 1: 10, 2: 20}
    assert_none_is_repeated_or_skipped(whole)
    assert legs((sources(a=3, b=1, c=0), 4, 5), (sources(a=1, b=1, c=2), 4, 35))[0] == whole
    for step in (4, 5, 6, 24):
        assert legs((scheduled, 4, step), (scheduled, 4, 40 - step))[0] == whole
    of_b = sum(sample // 100 == 1 for sample in whole)
    assert (last.metrics["data/b/tokens"], last.metrics["data/b/epochs"]) == (of_b, of_b / 25)


def test_sources_may_come_go_and_change_places_at_a_resume(sources):
    samples, _ = legs(
        (sources("a"), 6, 9),
        (sources(b=1, a=1), 4, 5),
        (sources(a=1, c=2), 7, 3),
        (sources("b"), 3, 2),
        (sources(c=1, b=1, a=1), 5, 40),
    )
    assert_none_is_repeated_or_skipped(samples)


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"epochs": 0.5}, 4),
        ({"epochs": 1.3}, 10),
        ({"epochs": 2.0}, 14),
        ({"tokens": 41}, 8),
        ({"tokens": "0.04k"}, 7),
    ],
)
def test_a_length_in_tokens_or_fractions_of_an_epoch(sources, length, steps):
    assert feed_of(6, 6, **sources("a")).last_step(TrainConfig(**length)) == steps


def test_a_fraction_of_an_epoch_and_a_count_of_tokens_hold_across_another_batch_size(sources):
    feed = feed_of(2, 2, **sources("a"))
    feed.resume(Saved(2, {}, 6))
    assert feed.last_step(TrainConfig(epochs=0.5)) == feed.last_step(TrainConfig(tokens=20)) == 2 + 4


@pytest.fixture
def mixed(tmp_path):
    (tmp_path / "web.txt").write_text("Plain text, in which every token gets a loss. " * 3)
    chats = [{"instruction": f"q{n}", "output": "ab" * n} for n in range(1, 9)]
    web, chats = str(tmp_path / "web.txt"), str(write_jsonl(tmp_path / "chats.jsonl", chats))
    (tmp_path / "other.txt").write_text("Held-out text of another length. " * 4)
    asked = write_jsonl(tmp_path / "asked.jsonl", [{"instruction": "q", "output": "ba"}])
    return {
        "format": "text",
        "seq_len": 40,
        "mixture": [{"train": web, "weight": {1: 2, 3: 1}}, {"train": chats, "format": "chat"}],
        "eval": {"web": str(tmp_path / "other.txt"), "chat": {"files": str(asked), "format": "chat"}},
    }


@pytest.mark.parametrize("pack", [False, True])
def test_a_batch_of_text_and_chats_has_the_loss_of_its_samples_alone(mixed, pack):
    from shardtrain.models.gpt import GPT

    torch.manual_seed(0)
    model, data = GPT(vocab_size=256, context=40, dim=8, layers=1, heads=1), data_of(**mixed, pack=pack)

    def loss(samples):
        batch = data.collate(samples)
        if "scored" in batch:
            assert batch["scored"].tolist() == np.flatnonzero(batch["targets"] != -100).tolist()
        logits = model(batch["input_ids"], position_ids=batch.get("position_ids"))
        return F.cross_entropy(logits.transpose(1, 2), batch["targets"], reduction="none").sum(1)

    samples = [data.train[index] for index in (3, 0, 5, 1)]
    assert {kind for kind, _ in samples} == {0, 1}
    torch.testing.assert_close(loss(samples), torch.cat([loss([sample]) for sample in samples]))


@pytest.mark.slow
def test_formats_a_schedule_and_named_sets_on_any_ranks_and_across_a_resume(mixed, train_here, tmp_path):
    content = recipe(GPT, data=mixed, train={"steps": None, "tokens": 1200}, schedule={"warmup_ratio": 0.3})
    alone = train_here(content)
    train_here(content, "resumed", stop_after=3)
    (folder := tmp_path / "ranks").mkdir()
    resumed = {"output_dir": str(tmp_path / "resumed"), "backend": BACKENDS["fsdp"]}
    runs = train_all(folder, 3, {"resumed": content | resumed, "ddp": content})
    for run in runs.values():
        assert largest_gap(run.weights, alone.weights) < 1e-5
        for key in ("eval_web_loss", "eval_chat_loss", "eval_loss", "data/chats/tokens"):
            assert run.column(key)[-1] == pytest.approx(alone.column(key)[-1], rel=1e-5)

    seen = np.add(alone.column("data/web/tokens"), alone.column("data/chats/tokens"))
    assert seen[-2] < 1200 <= seen[-1]
    assert alone.column("lr")[:3] == pytest.approx([0.05, 0.1, 0.1]) and len(seen) == 6
    (web,), (chat,), (pooled,) = (alone.column(f"eval_{name}loss") for name in ("web_", "chat_", ""))
    assert pooled == pytest.approx((120 * web + 4 * chat) / 124)
    only_web = train_here(recipe(content, data={"eval": mixed["eval"]["web"]}), "only-web")
    assert only_web.column("eval_loss") == pytest.approx([web])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mixture": [{"train": "a.txt", "weight": {5: 1}}]}, "at step 1, no source has a weight"),
        ({"mixture": [{"train": "a.txt", "weight": {0: 1}}]}, "steps that count from 1"),
        ({"mixture": [{"train": "a.txt"}, {"train": "a.txt", "format": "pairs"}]}, "can be mixed"),
        ({"mixture": [{"train": "a.txt", "token_dtype": "uint32"}]}, "has no effect on text"),
        ({"train": "a.txt", "eval": {"ema": "a.txt"}}, "is not ema"),
        ({"train": "a.txt", "eval": {"web": "b.txt"}}, r"data\.eval\.web: there is no file"),
    ],
)
def test_what_cannot_be_honoured_is_refused(train_here, tmp_path, keys, message):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(UserError, match=message):
        train_here(GPT | {"data": {"format": "text"} | keys})


@pytest.mark.parametrize("name", ["mixture", "stream", "tokens"])
def test_a_run_that_the_last_release_stopped_goes_on_with_the_same_samples(train_here, tmp_path, name):
    """It was stopped after step 3, and `-final` is where that release took it. Never make these again."""
    released = shutil.copytree(RELEASED, tmp_path / "released")
    (np.arange(200_000) ** 2 % 251).astype("<u2").tofile(released / "ids.bin")
    shutil.copytree(released / name, tmp_path / "run")
    content, final = (
        {"extends": str(released / f"{name}.yaml")},
        load_file(released / f"{name}-final.safetensors"),
    )
    assert "Resuming after step 3" in train_here(content, stop_after=4).log
    assert largest_gap(train_here(content).weights, final) < 1e-6
    assert largest_gap(train_here(content, "anew").weights, final) < 1e-6


def test_the_weights_of_a_released_mixture_can_change_without_a_repeat(sources):
    earlier, _ = legs((sources(a=3, b=1), 4, 5))
    feed = feed_of(4, 4, epochs=None, **sources(a=1, b=2, c=1))
    feed.resume(Saved(5, {}, 4, weights=[3.0, 1.0]))
    later = [step.micro_batches[0].data["input_ids"].flatten().tolist() for step in islice(feed.train(5), 40)]
    assert_none_is_repeated_or_skipped(earlier + [sample for step in later for sample in step])


@pytest.mark.parametrize("keys", [{"seq_len": 40, "pack": True}, {"seq_len": None}])
def test_text_keeps_its_position_when_chats_join_it(mixed, tmp_path, keys):
    (web := tmp_path / "web.txt").write_text("".join(map(str, range(1000))))
    alone = {"format": "text", "seq_len": keys["seq_len"], "train": web}
    feed = feed_of(4, 4, epochs=None, format="text", mixture=mixed["mixture"], **keys)
    feed.resume(Saved(3, {}, 4, data_of(**alone).fingerprint))
    assert next(feed.train(3)).metrics["data/web/tokens"] == (12 + 2) * (keys["seq_len"] or 128)


def test_sources_with_their_own_text_field_agree_on_the_classes(tmp_path):
    def files(name, field, labels):
        return write_jsonl(tmp_path / name, [{field: "some text", "label": label} for label in labels])

    data = data_of(
        format="labelled",
        mixture=[
            {"train": files("a.jsonl", "text", "xy")},
            {"train": files("b.jsonl", "review", "yz"), "text_field": "review"},
        ],
        eval={"other": {"files": files("c.jsonl", "body", "z"), "text_field": "body"}},
    )
    samples = [*(data.train[index] for index in range(4)), data.eval[0]]
    assert [data.classes[sample.label] for sample in samples] == [*"xyyzz"]
