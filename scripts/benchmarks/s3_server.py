"""A real S3 server on loopback, for the tests and the benchmark: SeaweedFS's `weed`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

KEY, SECRET, BUCKET = "made-up-key", "made-up/Secret1234", "bucket"
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def why_unavailable() -> str | None:
    if find_spec("s3fs") is None:
        return "s3fs is not installed"
    return None if _program() else "SeaweedFS's `weed` is neither on the PATH nor in .venv/seaweedfs/bin"


def client_variables(port: int) -> dict[str, str]:
    """Made-up keys and the endpoint, and no search for other credentials."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def client(port: int) -> Any:
    """s3fs itself. `client_variables` must be set."""
    import s3fs

    endpoint = f"http://127.0.0.1:{port}"
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)


@contextmanager
def s3_server() -> Iterator[int]:
    """Yields its port, once it listens."""
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as folder:
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        with ExitStack() as stack:
            ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for name in _PORTS
            }
        options = ports | {
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # the other kind takes 15 s to elect its only member
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "dir": folder,
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{folder}/s3.sock",
            "filer.localSocket": f"{folder}/filer.sock",
        }
        command = [str(_program()), "server", *(f"-{name}={value}" for name, value in options.items())]
        with (log := Path(folder, "log")).open("w") as output:
            server = subprocess.Popen(command, cwd=folder, env={"HOME": folder}, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 90
            while not _listens(ports["s3.port"]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.05)
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()
            for name, port in ports.items():  # it puts these here whatever it is told
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _program() -> str | None:
    return shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin"))


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
