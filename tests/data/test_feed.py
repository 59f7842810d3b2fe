import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from shardtrain.errors import UserError
from tests.data.support import REPOSITORY, data_of, feed_of, own, real, steps_of

NOISY = own("Noisy", size=11) | {"collate": "tests.data.user_code:noisy_collate"}


def over_ranks(ranks, **keys):
    """The global batch of each step, put together from what the ranks get."""
    per_rank = [list(feed_of(rank=rank, ranks=ranks, **keys).train()) for rank in range(ranks)]
    batches = []
    for of_ranks in zip(*per_rank, strict=True):
        assert len({(len(step.micro_batches), step.epoch, step.samples_seen) for step in of_ranks}) == 1
        batch = []
        for micro_batch in (micro for step in of_ranks for micro in step.micro_batches if micro.samples):
            assert (micro_batch.offset, micro_batch.samples) == (len(batch), len(micro_batch.data))
            batch += micro_batch.data.tolist()
        batches.append(batch)
    return batches


def test_three_epochs_see_each_sample_three_times_in_the_planned_steps():
    feed = feed_of(batch=4, micro=2, epochs=3, **own("numbers", size=9))
    steps = steps_of(feed)
    assert len(steps) == 3 * feed.steps_per_epoch == 9
    assert sorted(itertools.chain(*steps)) == sorted([*range(9)] * 3)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_augmented_batches_are_the_same_on_any_rank_count(ranks):
    assert over_ranks(ranks, batch=8, epochs=2, **NOISY) == over_ranks(1, batch=8, epochs=2, **NOISY)


def test_augmentation_differs_by_sample_epoch_and_seed():
    runs = [steps_of(feed_of(epochs=2, seed=seed, **own("Noisy"))) for seed in (0, 1)]
    assert len({noise for run in runs for step in run for _, noise in step}) == 2 * 2 * 10


def test_a_resume_inside_the_second_epoch_continues_the_unbroken_run():
    assert steps_of(feed_of(epochs=3, **NOISY), 4) == steps_of(feed_of(epochs=3, **NOISY))[4:]


def test_without_epochs_the_feed_goes_on():
    steps = list(itertools.islice(feed_of(epochs=None, **own("numbers", size=3)).train(), 50))
    assert (steps[-1].epoch, steps[-1].samples_seen) == (50, 150)


def test_a_rank_without_samples_gets_a_real_micro_batch_at_weight_zero():
    (step,) = feed_of(batch=8, rank=3, ranks=4, shuffle=False, **own("numbers", size=3)).train()
    assert [(batch.samples, batch.data.tolist()) for batch in step.micro_batches] == [(0, [0, 1])]


@pytest.mark.parametrize(("ranks", "parts"), [(1, 1), (2, 1), (4, 1), (4, 2)])
def test_evaluation_counts_each_sample_once_in_equal_passes(ranks, parts):
    keys = own("numbers", eval_size=5)
    passes = [list(feed_of(8, 2, rank, ranks, parts=parts, **keys).evaluation()) for rank in range(ranks)]
    assert len(set(map(len, passes))) == 1
    assert real(itertools.chain(*passes)) == [0, 1, 2, 3, 4]


def test_every_evaluation_is_augmented_alike():
    feed = feed_of(**NOISY)
    assert real(feed.evaluation()) == real(feed.evaluation())


@pytest.mark.parametrize(
    "keys", [own("halves"), own("subset_loader"), own("numbers") | {"eval_fraction": 0.3}]
)
def test_held_out_samples_are_not_trained_on(keys):
    feed = feed_of(**keys)
    assert sorted([*itertools.chain(*steps_of(feed)), *real(feed.evaluation())]) == list(range(10))


def test_the_fingerprint_follows_the_samples_and_ignores_noise_that_cannot_be_seeded():
    def fingerprint(name, seed=0, **args):
        return data_of(seed, **own(name, **args)).fingerprint

    assert fingerprint("Noisy") == fingerprint("Noisy") != fingerprint("Noisy", size=11)
    assert fingerprint("halves", seed=0) != fingerprint("halves", seed=1)
    assert fingerprint("Noisy", unseeded=True) == fingerprint("Noisy", unseeded=True)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"batch_size": 5}, "batch_size=5 by micro-batches of 2"),
        ({"shuffle": True}, "shuffle=True by the dataset's own order"),
        ({"distributed": True}, "its DistributedSampler by"),
        ({"drop_last": True}, "drop_last=True by False"),
        ({}, None),
    ],
)
def test_what_is_overridden_in_a_dataloader_is_said(options, said, warnings):
    feed = feed_of(shuffle=False, **own("plain_loader", **{"batch_size": 2} | options))
    assert steps_of(feed) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [said in warning for warning in warnings] == ([True] if said else [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (own("returning", what="none"), "for 'train', .* returned None"),
        (own("returning", what="empty"), "no samples"),
        (own("returning", what="pair"), "returned a tuple"),
        (own("returning", what="batches"), "batch_size=None"),
        (own("returning", what="other"), "raised KeyError"),
        (
            own("Noisy", broken=3),
            r"data.factory: .* raised KeyError: 'no such record' \(.*user_code.py:\d+\)$",
        ),
        (own("Noisy", broken=3) | {"workers": 1}, r"^data.factory: [^\n]*no such record[^\n]*$"),
        (own("Noisy") | {"collate": "tests.data.user_code:broken_collate"}, "data.collate: .*cannot stack"),
        (own("Noisy") | {"eval_fraction": 0.5}, "has an 'eval' split already"),
        (own("Noisy") | {"already_sharded": True}, "IterableDataset only"),
        (own("numbers", size=1) | {"eval_fraction": 0.1}, "leaves none to train on"),
    ],
)
def test_a_fault_in_the_users_data_is_one_message(keys, message):
    with pytest.raises(UserError, match=message):
        steps_of(feed_of(**keys))


@pytest.mark.slow
def test_workers_change_nothing():
    assert steps_of(feed_of(epochs=2, workers=2, **NOISY)) == steps_of(feed_of(epochs=2, **NOISY))


@pytest.mark.slow
def test_a_dataloader_keeps_its_workers_their_set_up_and_each_splits_collate():
    feed = feed_of(**own("worker_loader"))
    handles, pids = zip(*itertools.chain(*steps_of(feed)), strict=True)
    assert set(handles) == {0, 1}
    assert len(set(pids)) == 2
    assert not any(map(psutil.pid_exists, set(pids)))
    assert all(pid < 0 for _, pid in real(feed.evaluation()))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [own("numbers"), own("stream", size=10**9, by_worker=True)])
def test_closing_the_steps_ends_the_workers(keys):
    others = set(multiprocessing.active_children())
    with closing(feed_of(epochs=None, workers=2, **keys).train()) as steps:
        next(steps)
        assert len(set(multiprocessing.active_children()) - others) == 2
    assert set(multiprocessing.active_children()) <= others


RANK = """
import signal, sys
from tests.data.support import feed_of, own, real

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
steps = feed_of(epochs=None, **own("worker_loader")).train()
while sys.stdin.readline():
    print(*{pid for _ in range(10) for _, pid in real(next(steps).micro_batches)}, flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sigtimedwait")
@pytest.mark.parametrize("killed", [False, True])
def test_workers_outlast_signals_to_the_job_but_not_their_rank(killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", RANK], cwd=REPOSITORY, start_new_session=True, **pipes
    ) as rank:

        def train():
            os.write(rank.stdin.fileno(), b"\n")
            return {psutil.Process(int(pid)) for pid in rank.stdout.readline().split()}

        try:
            workers = train()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                os.killpg(rank.pid, number)
            assert len(workers) == 2
            assert train() == workers
            rank.kill() if killed else rank.stdin.close()
            assert rank.wait(timeout=20) == (-signal.SIGKILL if killed else 0)
        finally:
            rank.kill()
    _, left = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)


def test_a_sampler_may_choose_samples_and_may_not_weight_them():
    assert list(data_of(**own("sampled", weighted=False)).train) == [2, 5, 7]
    with pytest.raises(UserError, match="WeightedRandomSampler draws some samples more often"):
        data_of(**own("sampled", weighted=True))
