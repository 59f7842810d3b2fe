"""A job on one machine can be reached from that machine only."""

import ipaddress
import json
import sys

import pytest

from tests.support.forked import free_port
from tests.support.ranks import finish, recipe, start, write_recipe
from tests.training.test_lost_work import BASE

pytestmark = pytest.mark.slow

WATCH = """
import json, os, psutil

class Sockets:
    def on_step(self, run):
        me = psutil.Process()
        ours = [me, me.parent()] if "SHARDTRAIN_LAUNCHER" in os.environ else [me]
        found = [each.laddr.ip for one in ours for each in one.net_connections() if each.status == "LISTEN"]
        (run.output_dir / f"sockets-{run.rank}.json").write_text(json.dumps(found))
"""


@pytest.mark.parametrize("how", ["alone", "nproc", "variables"])
def test_the_store_and_the_collectives_listen_on_loopback_only(tmp_path, how, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    (code := tmp_path / "watch.py").write_text(WATCH)
    content = recipe(BASE, batch={"micro_batch_size": 4}, callbacks=[{"factory": f"{code}:Sockets"}])
    command = [
        sys.executable,
        "-m",
        "shardtrain",
        "run",
        write_recipe(tmp_path, content),
        "backend.name=fsdp",
    ]
    if how == "variables":
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
        processes = [start(*command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    else:
        processes = [start(*command, f"--nproc={1 if how == 'alone' else 2}")]
    for status, output in [*map(finish, processes)]:
        assert status == 0, output
    found = [json.loads(path.read_text()) for path in (tmp_path / "run").glob("sockets-*.json")]
    assert len(found) == (1 if how == "alone" else 2) and all(found)
    assert all(ipaddress.ip_address(address).is_loopback for of_rank in found for address in of_rank), found
