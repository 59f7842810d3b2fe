import itertools
import json
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from shardtrain.errors import RunError, UserError
from tests.data.support import feed_of, own, real, steps_of
from tests.support.forked import Forked, finish_all

RANKS = 3
WHOLE = own("stream", size=23, noisy=True) | {"batch": 7, "epochs": 2}
UNEQUAL = own("stream_of_rank", ids=[[*range(9)], [20, 21, 22], []]) | {"batch": 9, "shuffle": False}


def flat(steps):
    return list(itertools.chain(*steps))


def position_after(step, **keys):
    return json.loads(json.dumps(list(feed_of(**keys).train())[step - 1].position))


def test_a_stream_is_read_in_its_own_order_for_each_epoch():
    feed = feed_of(epochs=2, shuffle=False, **own("stream"))
    assert feed.steps_per_epoch is None
    assert steps_of(feed) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2
    assert [(step.epoch, step.samples_seen) for step in feed.train()][2:4] == [(1, 10), (2, 14)]


def test_shuffle_and_drop_last_are_honoured():
    first, second = steps_of(feed_of(batch=1500, micro=1500, epochs=2, **own("stream", size=1500)))
    assert sorted(first) == sorted(second) == list(range(1500))
    assert sorted(first) != first != second
    assert steps_of(feed_of(shuffle=False, drop_last=True, **own("stream"))) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_streams_randomness_is_apart_from_the_models():
    steps = []
    for step in feed_of(shuffle=False, **WHOLE).train():
        steps.append(real(step.micro_batches))
        torch.manual_seed(0)
    assert steps == steps_of(feed_of(shuffle=False, **WHOLE))


@pytest.mark.parametrize("step", [1, 4, 6, 8])
def test_a_resumed_stream_continues_the_unbroken_run(step):
    assert (
        steps_of(feed_of(**WHOLE), step, position_after(step, **WHOLE)) == steps_of(feed_of(**WHOLE))[step:]
    )


def test_a_stream_that_does_not_repeat_itself_is_not_resumed():
    keys = own("stream", unseeded=True)
    with pytest.raises(UserError, match="not where the checkpoint left it"):
        steps_of(feed_of(**keys), 1, position_after(1, **keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (own("stream", size=0), "yields no sample"),
        (own("stream", size=3) | {"drop_last": True}, "does not fill one batch of 4"),
        (own("stream") | {"eval_fraction": 0.1}, "a stream has no length"),
        (own("OneShot") | {"epochs": None}, "no batch in epoch 2"),
        (own("BrokenStream"), "raised ConnectionError: the source went away"),
        (own("BrokenStream") | {"workers": 1}, r"^data.factory: [^\n]*the source went away[^\n]*$"),
    ],
)
def test_a_stream_that_cannot_be_trained_on_is_refused(keys, message):
    # A source that went away may be back after a restart.
    with pytest.raises(RunError if "went away" in message else UserError, match=message):
        steps_of(feed_of(**keys))


@pytest.mark.slow
def test_workers_that_would_repeat_each_other_are_cut_to_one(warnings):
    assert steps_of(feed_of(workers=2, **WHOLE)) == steps_of(feed_of(**WHOLE))
    assert ["so one is used" in warning for warning in warnings] == [True]


@pytest.mark.slow
def test_a_stream_that_splits_by_worker_keeps_its_workers_and_resumes(warnings):
    keys = own("stream", size=101, by_worker=True) | {"workers": 2, "batch": 10, "shuffle": False}
    steps = steps_of(feed_of(**keys))
    assert sorted(flat(steps)) == list(range(101)) != flat(steps)
    assert steps_of(feed_of(**keys), 5, position_after(5, **keys)) == steps[5:]
    assert not warnings


@pytest.mark.slow
def test_a_datasets_stream_is_told_its_epoch_and_split_over_workers():
    pytest.importorskip("datasets")
    keys = own("hub_stream") | {"collate": "tests.data.user_code:ids", "workers": 2, "shuffle": False}
    first, second = steps_of(feed_of(batch=80, epochs=2, **keys))
    assert sorted(first) == sorted(second) == list(range(80))
    assert first != second


def run_cases(rank, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=RANKS, rank=rank)

    def train(*resume, **keys):
        try:
            return list(feed_of(rank=rank, ranks=RANKS, **keys).train(*resume))
        except UserError as error:
            return str(error)

    def evaluate(**keys):
        return list(feed_of(rank=rank, ranks=RANKS, **keys).evaluation())

    unequal = train(epochs=2, **UNEQUAL)
    alike_at_first = [[*range(50)], [*range(50)], [*range(44)]]
    results = {
        "whole": train(**WHOLE),
        "whole, resumed from one rank": train(5, position_after(5, **WHOLE), **WHOLE),
        "one shot": train(**own("OneShot")),
        "split beforehand": train(
            **own("stream_of_rank", ids=[[*range(r, 16, RANKS)] for r in range(RANKS)])
        ),
        "unequal": unequal,
        "unequal, resumed": train(2, unequal[1].position, epochs=2, **UNEQUAL),
        "unseeded": train(**own("stream", unseeded=True)),
        "unseeded, declared whole": train(already_sharded=False, **own("stream", unseeded=True)),
        "alike at first": train(shuffle=False, **own("stream_of_rank", ids=alike_at_first)),
        "two alike": train(**own("stream_of_rank", ids=[[0], [0], [1]])),
        "batch below ranks": train(**UNEQUAL | {"batch": 2}),
        "evaluation, whole": evaluate(**own("stream", size=7)),
        "evaluation, unequal": evaluate(**UNEQUAL),
    }
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Each case's result on every rank, from one launch."""
    folder = tmp_path_factory.mktemp("ranks")
    statuses, output = finish_all([Forked(run_cases, rank, folder) for rank in range(RANKS)])
    assert statuses == [0] * RANKS, output
    results = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]
    return {case: [of_rank[case] for of_rank in results] for case in results[0]}


def global_batches(per_rank):
    batches = []
    for steps in zip(*per_rank, strict=True):
        assert len({(len(step.micro_batches), step.samples_seen, str(step.position)) for step in steps}) == 1
        assert all(len(batch.data) for step in steps for batch in step.micro_batches)
        batches.append(real(batch for step in steps for batch in step.micro_batches))
    return batches


@pytest.mark.slow
class TestOnThreeRanks:
    def test_a_whole_stream_gives_the_batches_of_one_rank_also_after_a_resume(self, on_ranks):
        alone = steps_of(feed_of(**WHOLE))
        assert global_batches(on_ranks["whole"]) == alone
        assert global_batches(on_ranks["whole, resumed from one rank"]) == alone[5:]

    def test_comparing_the_ranks_uses_up_no_sample(self, on_ranks):
        assert sorted(flat(global_batches(on_ranks["one shot"]))) == list(range(10))

    def test_a_stream_that_is_split_beforehand_is_not_split_again(self, on_ranks):
        assert sorted(flat(global_batches(on_ranks["split beforehand"]))) == list(range(16))

    def test_ranks_with_unequal_streams_end_together_and_lose_nothing(self, on_ranks):
        epoch = [[0, 1, 2, 20, 21, 22], [3, 4, 5], [6, 7, 8]]
        assert global_batches(on_ranks["unequal"]) == epoch * 2
        assert global_batches(on_ranks["unequal, resumed"]) == (epoch * 2)[2:]

    def test_a_sharded_stream_is_not_resumed_on_another_rank_count(self, on_ranks):
        with pytest.raises(UserError, match="Resume on 3"):
            steps_of(feed_of(**UNEQUAL), 1, on_ranks["unequal"][0][0].position)

    def test_a_stream_that_is_declared_whole_may_have_noise_of_its_own(self, on_ranks):
        samples = flat(global_batches(on_ranks["unseeded, declared whole"]))
        assert sorted(index for index, _ in samples) == list(range(10))

    @pytest.mark.parametrize(
        ("case", "message"),
        [
            ("unseeded", "cannot be compared"),
            ("alike at first", "differ after 44 samples"),
            ("two alike", "only some ranks"),
            ("batch below ranks", "Use 3 or more"),
        ],
    )
    def test_what_cannot_be_exact_is_refused_on_every_rank(self, on_ranks, case, message):
        assert all(message in result for result in on_ranks[case])

    @pytest.mark.parametrize(
        ("case", "ids"), [("evaluation, whole", range(7)), ("evaluation, unequal", [*range(9), 20, 21, 22])]
    )
    def test_evaluation_counts_each_sample_once_in_equal_passes(self, on_ranks, case, ids):
        assert len(set(map(len, on_ranks[case]))) == 1
        assert sorted(real(flat(on_ranks[case]))) == list(ids)
