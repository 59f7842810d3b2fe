"""A step's samples are dealt to its passes by length, and the promise holds."""

import random

import pytest
import yaml

pytest.importorskip("transformers")

import transformers

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.data.order.batches import BatchLayout, even_share
from shardtrain.data.order.by_length import places_by_length
from shardtrain.errors import UserError
from tests.support import supervised as tiny
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all


@pytest.mark.parametrize(("samples", "micro", "parts"), [(24, 2, 1), (23, 3, 1), (29, 4, 2), (3, 2, 2)])
def test_the_passes_are_the_same_on_any_ranks_and_keep_to_their_replica(samples, micro, parts):
    lengths, dealings = random.Random(0).choices(range(50), k=samples), []
    for ranks in (parts, 2 * parts, 3 * parts):
        passes = []
        for rank in range(ranks):
            layout = BatchLayout(samples, micro, rank, ranks, parts)
            places = places_by_length(lengths, layout)
            own = [places[cut.start : cut.stop] for cut in layout.cuts(samples) if cut.samples]
            assert all(
                place in even_share(samples, parts, rank * parts // ranks) for some in own for place in some
            )
            passes += own
        dealings.append(sorted(passes))
    assert dealings[0] == dealings[1] == dealings[2]
    assert sorted(place for some in dealings[0] for place in some) == list(range(samples))


def test_the_ranks_of_a_turn_get_neighbours_in_length():
    layouts = [BatchLayout(8, 2, rank, 2) for rank in range(2)]
    places = places_by_length(range(8), layouts[0])
    passes = [[places[cut.start : cut.stop] for cut in layout.cuts(8)] for layout in layouts]
    assert passes == [[[7, 6], [1, 0]], [[5, 4], [3, 2]]]


@pytest.fixture(scope="module")
def stated(tmp_path_factory):
    """BERT with dropout, which is drawn for each micro-batch."""
    folder = tmp_path_factory.mktemp("bert")
    rows = tiny.write_rows(folder / "rows.csv", tiny.rows(tiny.ROWS, 0), text="text", label="label")
    model = tiny.saved(folder / "model", tiny.bert(num_labels=3, hidden_dropout_prob=0.2), tiny.tokenizer())
    return tiny.recipe_for({"hf": model}, {"format": "labelled", "train": rows})


def is_grouped(run):
    return yaml.safe_load((run.folder / "recipe.yaml").read_text())["batch"]["group_by_length"]


def test_with_dropout_for_each_sample_it_spares_padding_and_changes_nothing(stated, train_here, monkeypatch):
    from shardtrain.tasks.classification import Classification

    sizes, loss = [], Classification.loss
    monkeypatch.setattr(
        Classification,
        "loss",
        lambda task, batch, n: sizes.append(batch["input_ids"].numel()) or loss(task, batch, n),
    )
    content = recipe(stated, batch={"dropout_per": "sample"})
    grouped, tokens = train_here(content, "grouped"), sum(sizes[-10:])
    plain = train_here(recipe(content, batch={"group_by_length": False}), "plain")
    assert is_grouped(grouped) and tokens < sum(sizes[-10:])
    assert largest_gap(grouped.weights, plain.weights) < 1e-6


@pytest.mark.slow
def test_with_dropout_for_each_pass_it_is_the_same_on_any_ranks_and_across_a_resume(
    stated, train_here, tmp_path
):
    recipes = {
        "three": recipe(stated, backend=BACKENDS["fsdp"]),
        "stopped": recipe(stated, options={"stop_after": 1}),
    }
    runs, alone = train_all(tmp_path, 3, recipes), train_here(stated, "alone")
    resumed = train_here(stated, "resumed", resume=str(runs["stopped"].folder))
    assert is_grouped(alone)
    assert all(largest_gap(run.weights, alone.weights) < 1e-5 for run in (runs["three"], resumed))
    with pytest.raises(UserError, match="group_by_length: True -> False"):
        train_here(
            recipe(stated, batch={"group_by_length": False}), "other", resume=str(runs["stopped"].folder)
        )


def test_a_run_that_began_without_it_goes_on_without(stated, train_here):
    plain = recipe(stated, batch={"group_by_length": False})
    stopped = train_here(plain, stop_after=1)
    stored = Checkpoint(next(stopped.folder.glob("checkpoints/step-*"))).manifest.values
    assert "by_length" not in stored["batch_cut"]  # as in a release that had none
    assert largest_gap(train_here(stated).weights, train_here(plain, "unbroken").weights) == 0


def test_a_model_that_reads_its_padding_is_left_alone(stated, train_here, tmp_path):
    config = transformers.FNetConfig(vocab_size=18, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    fnet = tiny.saved(tmp_path / "fnet", transformers.FNetModel(config), tiny.tokenizer())
    assert is_grouped(train_here(recipe(stated, model={"hf": fnet}))) is False
