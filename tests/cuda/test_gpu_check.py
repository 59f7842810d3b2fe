"""scripts/gpu-check runs at toy size, counts only proof as met, and survives its parts."""

import sys
import zlib
from importlib import metadata

import psutil
import pytest

from scripts.benchmarks.gpu import PARTS, fine_tuning, parity, results, speed
from scripts.benchmarks.gpu.bench import Bench
from scripts.gpu_wheels import MOST_MIB, needed_versions
from shardtrain.distributed.session import rank_session
from shardtrain.training.inputs import open_recipe_data
from shardtrain.verify import comparison
from tests.pretend_cuda import DEVICE_NAME, pretend_environment
from tests.support.ranks import ROOT, finish, start


def gpu_check(out, *arguments, env=None):
    environment = {"PYTHON": sys.executable} | (env or {})
    return start(ROOT / "scripts" / "gpu-check", f"--out={out}", *arguments, env=environment)


@pytest.mark.slow
def test_every_part_runs_on_one_of_two_pretend_devices_and_meets_no_speed_target_there(tmp_path):
    status, output = finish(gpu_check(tmp_path, "--toy", env=pretend_environment(gpus=2)), 400)
    assert status == 0, output + (tmp_path / "log.txt").read_text()
    lines = results.read(tmp_path / "results.jsonl")
    assert tuple(dict.fromkeys(line["part"] for line in lines)) == PARTS
    assert output.startswith(f"1 × {DEVICE_NAME}")
    for line in lines:
        assert (line["device"], line["ranks"]) == (DEVICE_NAME, 1)
        if line["part"] in ("parity", "resume", "zero", "compile"):
            assert line["status"] == "met"
        else:
            assert line["status"] == "measured" and line["figures"]["value"] > 0
    mfu = next(line for line in lines if line["part"] == "mfu")
    assert mfu["figures"]["peak_memory_mb"] < 2  # the parity part, before it, needs over 10


@pytest.mark.slow
def test_a_part_that_is_killed_loses_neither_its_results_so_far_nor_the_next_part(tmp_path):
    supervisor = gpu_check(tmp_path, "--toy", "parity", "logits")
    assert supervisor.stdout.readline().startswith("1 × CPU")  # it comes with the first result
    (worker,) = psutil.Process(supervisor.pid).children()
    worker.kill()
    status, output = finish(supervisor)
    first, *_, killed, last = results.read(tmp_path / "results.jsonl")
    assert (status, first["status"], killed["status"], last["part"]) == (1, "met", "FAILED", "logits"), output
    assert "SIGKILL" in killed["summary"]


@pytest.fixture
def bench(tmp_path):
    with rank_session(timeout_s=60) as world:
        yield Bench(world, toy=True, scratch=tmp_path)


def outcomes(bench, recipe, *backends):
    checks = parity.compare(bench, "case", recipe, [[label] for label in backends])
    return [(check.status, check.summary.partition(";")[0]) for check in checks]


def test_an_overflow_is_not_met(bench):
    recipe = parity.small_recipe(bench, precision="fp16", loss_scale=2**24)
    assert outcomes(bench, recipe, "ddp") == [("UNPROVEN", "not checked")]


def test_a_comparison_that_rounding_swamps_is_not_met(bench):
    recipe = parity.small_recipe(bench, optimizer={"name": "demo", "lr": 0.1}, precision="bf16")
    assert outcomes(bench, recipe, "ddp") == [("UNPROVEN", "inconclusive")]


def test_an_engine_that_is_not_installed_is_not_met(bench, monkeypatch):
    monkeypatch.setattr(comparison, "find_spec", lambda name: None)
    assert outcomes(bench, parity.small_recipe(bench), "zero2") == [("UNPROVEN", "not checked")]


def test_a_backend_that_raises_fails_alone(bench):
    (failed, _), after = outcomes(bench, parity.small_recipe(bench), "no such backend", "ddp")
    assert (failed, after) == ("FAILED", ("met", "ok"))


class OneH100:
    def __init__(self, world):
        self.world, self.toy, self.machine = world, False, {"device": "NVIDIA H100 80GB HBM3"}


@pytest.mark.parametrize(
    ("value", "skipped_steps", "status"),
    [(0.5, 0, "met"), (0.49, 0, "MISSED"), (0.0, 0, "UNPROVEN"), (0.6, 1, "UNPROVEN")],
)
def test_a_speed_target_is_met_only_by_a_figure_from_whole_steps(bench, value, skipped_steps, status):
    figures = {"skipped_steps": skipped_steps}
    assert speed.against_target(OneH100(bench.world), "mfu", value, figures, at_least=0.5).status == status


def test_the_wheels_cover_what_the_check_imports_and_leave_torch_out():
    names = set(needed_versions("{}.{}".format(*sys.version_info), "x86_64"))
    assert names >= {"deepspeed", "hjson", "pydantic", "pydantic-core", "numpy", "transformers", "tokenizers"}
    assert not names & {"torch", "triton", "sympy", "pyarrow", "scipy"}


@pytest.mark.slow
def test_the_wheels_stay_under_their_limit():
    """A wheel is a zip archive, so its installed files tell its size without a download."""
    names = needed_versions("{}.{}".format(*sys.version_info), "x86_64")
    listed = (file for name in names for file in metadata.files(name))
    files = (file for file in listed if file.hash and file.suffix != ".pyc" and file.locate().is_file())
    headers = 76  # bytes of an entry, beside its name, which it holds twice
    size = sum(len(zlib.compress(file.read_binary())) + headers + 2 * len(str(file)) for file in files)
    assert 30 < size / 2**20 < MOST_MIB


def test_trainer_and_our_loop_are_given_the_same_chats_and_targets(bench):
    data = open_recipe_data(bench.plan(fine_tuning.chat_recipe(bench, "chats")).recipe)
    chats = [data.train[index] for index in range(len(data.train))]
    ours = data.collate(chats)["targets"]
    theirs = fine_tuning._padded([*map(fine_tuning.for_trainer, chats)], 8)["labels"][:, 1:]
    assert len({len(chat.tokens) for chat in chats}) > 3
    assert ours[ours >= 0].tolist() == theirs[theirs >= 0].tolist()
