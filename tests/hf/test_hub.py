"""The ranks of a node ask the hub for a model once between them."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.hub import serving

transformers = pytest.importorskip("transformers")

# Forked, so that the libraries are imported once.
NODES = """
import multiprocessing, sys, time, urllib.request
import accelerate, transformers.models.llama.modeling_llama
from shardtrain.config.schema.model import ModelConfig
from shardtrain.models.build import DataShape, build_blueprint

def rank(together):
    together.wait()
    for _ in range(2):  # as for a reference model
        blueprint = build_blueprint(ModelConfig(hf="org/tiny"), DataShape(8), seed=0)
        assert all(blueprint.read_weight(name).eq(0.5).all() for name in blueprint.shapes)

context = multiprocessing.get_context("fork")
for count in (3, 1, 3):
    together = context.Barrier(count)
    ranks = [context.Process(target=rank, args=(together,)) for _ in range(count)]
    [process.start() for process in ranks], [process.join() for process in ranks]
    assert not any(process.exitcode for process in ranks)
    urllib.request.urlopen(sys.argv[1] + "/next-job")
    time.sleep(1.1)  # a process's start is known to the second
"""


@pytest.mark.slow
def test_three_ranks_ask_no_more_than_one(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    model.save_pretrained(repository := tmp_path / "tiny", max_shard_size="1KB")
    jobs = [Counter()]

    def answer(method, path):
        jobs[-1][method, path] += 1
        file = repository / path.rpartition("/")[2]
        body = file.read_bytes() if file.is_file() else None
        if path.startswith("/api/models/org/tiny"):
            body = b'{"id": "org/tiny", "sha": "%b"}' % (b"a" * 40)
        elif path == "/next-job":
            body = b""
            jobs.append(Counter())
        # A mirror's files may be ahead of its description of the repository.
        return ("b" if "/main/" in path else "a") * 40, body

    with serving(answer, tmp_path / "home") as hub:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub
        command = [sys.executable, "-c", NODES, hub["HF_ENDPOINT"]]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    _, one_rank, three_ranks, _ = jobs
    assert three_ranks == one_rank
    assert one_rank.total() > 1  # a later job asks again, and so sees a new revision
