"""The pretend device catches what it claims to. Every other CUDA test leans on that."""

import json
import sys
from types import SimpleNamespace

import pytest

from tests.pretend_cuda import build, pretend_environment, read_events
from tests.support.ranks import finish, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    pretend_environment()  # skips where there can be no device
    log = tmp_path_factory.mktemp("events")
    wrapper = (sys.executable, "-m", "tests.pretend_cuda", "--memory-mb", 3, "--log", log)
    status, output = finish(start(*wrapper, sys.executable, "-m", "tests.cuda.device_probes"))
    assert status == 0, output
    return SimpleNamespace(results=json.loads(output.splitlines()[-1]), events=read_events(log))


def test_its_name_is_no_gpus(probed):
    assert "not a GPU" in probed.results["name"]


def test_what_has_not_been_written_yet_reads_as_nan(probed):
    assert probed.results["unwritten memory"] is True
    assert probed.results["copy to the host"] == [True, 1.0]


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ("mixed devices", "same device"),
        ("another rank's device", "another rank's device"),
        ("freed storage", "illegal memory access"),
        ("too much memory", "out of memory"),
        ("too much storage", "out of memory"),
        ("int16 collective", "NCCL lacks Short"),
        ("strided collective", "must be contiguous"),
        ("fp32 attention", "fp16 and bf16"),
        ("odd head size", "multiple of 8"),
        ("large head size", "at most 256"),
        ("short maximum", "longer than the maximum"),
        ("int64 lengths", "int32"),
        ("lengths on the host", "cum_seq_q on cpu"),
        ("attention on the host", "'CPU' backend"),
    ],
)
def test_it_refuses_what_a_gpu_would(probed, probe, message):
    assert message in probed.results[probe]


def test_syncs_and_collectives_are_logged_in_order_with_their_cause(probed):
    events = [event for event in probed.events if event.mark == "syncs and collectives"]
    assert [(event.kind, event.what, event.dtype, event.bytes) for event in events] == [
        ("nccl", "c10d::allreduce_", "Float", 12),
        ("sync", "aten::_local_scalar_dense", "", 0),
        ("gloo", "c10d::allreduce_", "Long", 16),
        ("sync", "aten::nonzero", "", 0),
    ]
    assert {event.callers[0] for event in events} == {"cuda/device_probes.py:syncs_and_collectives"}


def test_ddp_reduces_its_gradients_without_a_sync(probed):
    events = [(event.kind, event.callers[0]) for event in probed.events if event.mark == "ddp backward"]
    assert events == [("nccl", "cuda/device_probes.py:ddp_pass")]


@pytest.mark.parametrize("probe", ["full attention", "causal attention", "sliding attention"])
def test_the_attention_kernel_agrees_with_masked_attention(probed, probe):
    assert probed.results[probe] < 4e-3  # half an fp16 step, for values up to 16
    kernels = [event.what for event in probed.events if event.mark == probe and event.kind == "kernel"]
    assert kernels == ["aten::_flash_attention_forward", "aten::_flash_attention_backward"]


def test_without_a_compiler_it_skips_with_the_reason(probed, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "CACHE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(build.Unavailable, match="needs a C\\+\\+ compiler"):
        pretend_environment()
