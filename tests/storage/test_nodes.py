"""Nodes with nothing but a bucket in common."""

import json
import re
import tempfile
import time
from collections import Counter

import numpy as np
import pytest
import torch.distributed as dist

from shardtrain.storage import lease
from tests.support.forked import Forked, command_line, finish_all, rank_variables
from tests.support.oracle import largest_gap
from tests.support.ranks import Run, recipe, write_recipe

pytestmark = pytest.mark.slow

SEQ_LEN, BATCH, STEPS, CACHE_BYTES = 32, 6, 12, 16_000
RECIPE = {
    "model": {"name": "gpt", "args": {"dim": 64, "layers": 1, "heads": 2, "vocab_size": 64}},
    "data": {"format": "tokens", "seq_len": SEQ_LEN, "read_ahead": CACHE_BYTES, "eval_fraction": 0.002},
    "batch": {"train_batch_size": BATCH, "micro_batch_size": 1},
    "optimizer": {"name": "adamw", "lr": 0.003, "eps": 1e-6},
    "train": {"steps": STEPS, "checkpoint_every": 4},
}


def node(*arguments):
    import s3fs

    s3fs.S3FileSystem.retries = 1
    lease.RENEW_EVERY_S, lease.EXPIRES_AFTER_S = 0.5, 1.5
    tempfile.tempdir = None
    command_line(*arguments)


def start_nodes(count, folder, content, *arguments):
    """Each has its own working folder, cache and temporary files."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    nodes = []
    for rank, variables in enumerate(rank_variables(count, per_node=1)):
        (home := folder / f"node-{rank}").mkdir(parents=True)
        variables |= {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        variables |= {"TMPDIR": home, "XDG_CACHE_HOME": home}
        nodes.append(
            Forked(node, arguments[0], write_recipe(home, content), *arguments[1:], env=variables, cwd=home)
        )
    return store, nodes


def test_nodes_lose_the_store_are_killed_in_an_upload_and_resume_as_more(bucket, train_here, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for number in range(4):  # ten times the cache
        ids = np.random.default_rng(number).integers(0, 64, 10 * CACHE_BYTES // 8, np.uint16)
        np.save(shards / f"{number}.npy", ids)
    local = train_here(recipe(RECIPE, data={"train": str(shards)}), "local")
    content = recipe(RECIPE, data={"train": bucket.put(shards, "shards")}, output_dir=f"{bucket.url}/run")
    relay = bucket.relay

    def manifests():
        return [name for name in bucket.names("run") if "manifest" in name]

    cut = relay.fail_for(1.0, once_asked="PUT .*step-00000004/rank")
    outage = relay.rule
    relay.rule = lambda line: outage(line) or (re.match("PUT .*step-00000008/rank-00001", line) and "hold")
    _store, nodes = start_nodes(2, tmp_path / "first", recipe(content, backend={"name": "fsdp"}), "run")
    try:
        is_uploading, deadline = relay.holds.wait(90), time.monotonic() + 30
        while not manifests() and time.monotonic() < deadline:  # rank 0 may be a checkpoint behind
            time.sleep(0.1)
    finally:
        for each in nodes:
            each.process.kill()
    output = finish_all(nodes)[1]
    assert is_uploading and cut and "Trying again" in output, output
    assert manifests() == ["checkpoints/step-00000004/manifest.json"]

    relay.fail_for(0)
    relay.requests.clear()
    checkpoint_bytes = bucket.fs.du(f"{bucket.url}/run/checkpoints/step-00000004")
    _store, nodes = start_nodes(3, tmp_path / "second", recipe(content, backend={"name": "fsdp"}), "run")
    statuses, output = finish_all(nodes)
    assert statuses == [0] * 3 and "Resuming after step 4" in output, output
    remote = Run(bucket.get("run", tmp_path / "fetched"))
    assert largest_gap(remote.weights, local.weights) < 1e-5
    assert remote.column("step") == list(range(1, STEPS + 1))
    assert remote.column("loss") == pytest.approx(local.column("loss"), abs=1e-5)

    # Once to check it and once to load it, between them.
    assert sum(len(span) for _, span in relay.ranges_read("step-00000004/rank")) <= 2 * checkpoint_bytes
    windows = Counter(read for read in relay.ranges_read("shards/") if len(read[1]) == 2 * (SEQ_LEN + 1))
    again = [read for read, times in windows.items() if times > 1]
    assert len(again) <= 2 * BATCH  # the few that each rank tries the model on
    assert (STEPS - 4) * BATCH <= len(windows) <= (STEPS - 4) * BATCH + 3 * CACHE_BYTES // (16 * SEQ_LEN) + 20

    _store, nodes = start_nodes(2, tmp_path / "third", content, "eval", "--json")
    statuses, output = finish_all(nodes)
    assert statuses == [0] * 2, output
    [scores] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert scores["eval_loss"] == pytest.approx(local.column("eval_loss")[-1], abs=1e-5)
