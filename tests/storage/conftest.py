import os
import tempfile
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import pytest

from scripts.benchmarks.s3_server import BUCKET, client, client_variables, s3_server, why_unavailable
from shardtrain.storage import store
from tests.support.bucket import Relay

os.environ["FSSPEC_CONFIG_DIR"] = os.devnull  # which is read on import, also by the server that forks ranks


@dataclass
class Bucket:
    """A test's own folder in the bucket. The product reaches it through `relay`, and `fs` directly."""

    url: str
    relay: Relay
    fs: Any

    def put(self, local, name):
        self.fs.put(str(local), f"{self.url}/{name}", recursive=True)
        return f"{self.url}/{name}"

    def get(self, name, local):
        self.fs.get(f"{self.url}/{name}", str(local), recursive=True)
        return local

    def names(self, folder=""):
        root = f"{self.url}/{folder}".removeprefix("s3://").rstrip("/")
        found = self.fs.find(root, detail=True)
        return [name.removeprefix(f"{root}/") for name, info in found.items() if info["type"] == "file"]


@pytest.fixture(scope="session")
def s3_port():
    if reason := why_unavailable():
        pytest.skip(reason)
    with s3_server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch, tmp_path):
    relay = Relay(s3_port)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    own = {"SHARDTRAIN_URL_CREDENTIALS": "{}", "SHARDTRAIN_STORE_PATIENCE_S": "30"}
    # The client's own retries would hide ours.
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    for name, value in (client_variables(relay.port) | own | {"AWS_MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("fsspec.config").conf.clear()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store._store_of_process.cache_clear()  # the endpoint is another
    if not (fs := client(s3_port)).exists(BUCKET):
        fs.mkdir(BUCKET)
    yield Bucket(f"s3://{BUCKET}/{uuid4().hex[:8]}", relay, fs)
    relay.shutdown()
    relay.server_close()
