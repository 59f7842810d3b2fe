"""The stored format, with all ranks played in one process: any range comes back, at the cost of a share."""

import tempfile
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from shardtrain.checkpoint import checksums
from shardtrain.checkpoint.checksums import Damaged
from shardtrain.checkpoint.export.weights import Export
from shardtrain.checkpoint.format import INDEX, STATE, WEIGHT, rank_file
from shardtrain.checkpoint.manifest import AdapterRecord, Manifest, ModelRecord
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Placement, Snapshot
from shardtrain.checkpoint.writer import Receipt, complete
from shardtrain.distributed.shard import Range, Shard, even_range
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.safetensors_file import DTYPES, TensorFile


def save(folder, weights, ranks, add, adapters=None):
    """`add(snapshot, rank)` says what each rank contributes."""
    folder.mkdir(exist_ok=True)
    receipts = []
    for rank in range(ranks):
        add(snapshot := Snapshot(rank, ranks), rank)
        receipts.append(Receipt.of(snapshot, snapshot.write(folder / rank_file(rank)), lambda _: True))
    model = ModelRecord({name: list(weight.shape) for name, weight in weights.items()}, {}, adapters or {})
    complete(folder, Manifest({}, model, list(weights), ranks), receipts)
    return Checkpoint(folder)


def shards(weights, index, parts):
    ranges = {name: even_range(weight.numel(), index, parts) for name, weight in weights.items()}
    return [
        Shard(name, weights[name].shape, start, weights[name].view(-1)[start:stop])
        for name, (start, stop) in ranges.items()
    ]


def sharded(folder, weights, ranks, adapters=None):
    def add(snapshot, rank):
        snapshot.add_shards(WEIGHT, shards(weights, rank, ranks), Placement(shard=rank))

    return save(folder, weights, ranks, add, adapters)


def random_weights(count, *shape):
    generator = torch.Generator().manual_seed(0)
    return {f"w{number}": torch.randn(shape, generator=generator) for number in range(count)}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    cuts=st.lists(st.sampled_from([0, 1, 4, 7, 8, 12, 16, 20, 24]), max_size=6),
    wanted=st.sets(st.integers(0, 24), min_size=2, max_size=2),
)
def test_any_range_of_an_elementwise_state_comes_back_however_it_was_cut(cuts, wanted):
    def state(start, stop):
        values = torch.arange(start, stop)
        return {"step": torch.tensor(3.0), "moments": (values.float(), [values.bfloat16(), -values]), "n": 2}

    ranges, (start, stop) = list(pairwise([0, *sorted(cuts), 24])), sorted(wanted)

    def add(snapshot, rank):
        first, last = ranges[rank]
        snapshot.add_ranges(STATE, {Range("w", first, last): state(first, last)}, Placement(rank))

    with tempfile.TemporaryDirectory() as folder:
        found = save(Path(folder), {}, len(ranges), add).read_range("w", start, stop, STATE)
    torch.testing.assert_close(found, state(start, stop), rtol=0, atol=0)


def test_a_range_that_no_rank_wrote_is_damage_and_not_stale_memory(tmp_path):
    weights = random_weights(1, 9)
    checkpoint = save(
        tmp_path,
        weights,
        2,
        lambda snapshot, rank: snapshot.add_shards(WEIGHT, shards(weights, rank, 3), Placement(rank)),
    )
    with pytest.raises(Damaged, match="each element of the weight of w0"):
        checkpoint.read_weight("w0")


def test_replicas_that_differ_are_all_stored_beside_a_section_of_a_components_own(tmp_path):
    weights = random_weights(3, 5)

    def add(snapshot, rank):
        replica, shard = divmod(rank, 2)
        own = {name: weight + replica for name, weight in weights.items()}
        snapshot.add_shards(WEIGHT, shards(own, shard, 2), Placement(shard, replica, replicas=3))
        snapshot.add_shards("average", shards(weights, shard, 2), Placement(shard, writer=replica, writers=3))

    checkpoint = save(tmp_path, weights, 6, add)
    assert [checkpoint.replicas(section) for section in (WEIGHT, "average", "absent")] == [3, 1, 0]
    for name, weight in weights.items():
        assert torch.equal(checkpoint.read_range(name, 1, 5, replica=2), weight[1:] + 2)
        assert torch.equal(checkpoint.read_range(name, 0, 5, "average"), weight)
        torch.testing.assert_close(checkpoint.read_weight(name), weight + 1)


def test_the_index_grows_with_the_tensors_plus_the_ranks(tmp_path):
    weights = random_weights(50, 1021)
    sizes = [(sharded(tmp_path / str(n), weights, n).path / INDEX).stat().st_size for n in (2, 64)]
    assert sizes[1] < sizes[0] + 64 * 100


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="counts bytes as Linux does")
@pytest.mark.parametrize(("before", "after"), [(8, 8), (2, 16), (16, 3)])
def test_a_rank_reads_twice_its_share_and_the_index_from_few_files(tmp_path, monkeypatch, before, after):
    monkeypatch.setattr(checksums, "SMALLEST_BLOCK", block := 2**14)
    weights = random_weights(20, 48_000)
    sharded(tmp_path, weights, before)
    share = sum(path.stat().st_size for path in tmp_path.glob("rank-*")) / after
    index = sum(path.stat().st_size for path in tmp_path.glob("*.json"))
    process = psutil.Process()
    for rank in range(after):
        read, opened = process.io_counters().read_chars, process.num_fds()
        checkpoint = Checkpoint(tmp_path)
        checkpoint.verify(rank, after)
        for shard in shards(weights, rank, after):
            assert torch.equal(checkpoint.read_range(shard.name, shard.start, shard.stop), shard.weight)
        assert process.io_counters().read_chars - read <= 2 * share + 1.2 * index + block
        assert process.num_fds() - opened <= before // after + 1
        checkpoint.close()


@pytest.mark.parametrize("ranks", [1, 2, 7, 200])
def test_exactly_one_rank_finds_a_flipped_bit_wherever_it_is(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(checksums, "SMALLEST_BLOCK", 500)
    checkpoint = sharded(tmp_path, random_weights(2, 900), 3)

    def objects(rank):
        try:
            checkpoint.verify(rank, ranks)
        except Damaged:
            return True
        return False

    assert not any(map(objects, range(ranks)))
    for path in (tmp_path / name for name in checkpoint.manifest.files):
        whole = path.read_bytes()
        for place in (0, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            assert sum(map(objects, range(ranks))) == 1
        path.write_bytes(whole)


def test_more_files_than_may_be_open_are_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (4, 4))
    weights, opened = random_weights(2, 30), psutil.Process().num_fds()
    checkpoint = sharded(tmp_path, weights, 10)
    torch.testing.assert_close({name: checkpoint.read_weight(name) for name in weights}, weights)
    assert psutil.Process().num_fds() - opened <= 3


def test_the_library_reads_every_kind_of_tensor_that_is_written_in_pieces(tmp_path):
    tensors = {code: torch.arange(15).view(3, 5).to(dtype).T for code, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "spread": torch.ones(1).expand(3)}
    file = TensorFile({key: LazyTensor.of(tensor) for key, tensor in tensors.items()})
    pieces = (chunk for start in range(0, file.size, 24) for chunk in file.chunks(start, start + 24))
    (path := tmp_path / "all.safetensors").write_bytes(b"".join(pieces))
    found = load_file(path)
    assert {key: (t.dtype, t.tolist()) for key, t in found.items()} == {
        key: (t.dtype, t.tolist()) for key, t in tensors.items()
    }


@pytest.mark.parametrize("transposed", [False, True])
def test_an_adapter_is_merged_into_any_range_of_its_layer(tmp_path, transposed):
    up, down = torch.arange(14.0).view(7, 2), torch.arange(10.0).view(2, 5)
    base = torch.ones((5, 7) if transposed else (7, 5))
    weights = {"q.base_layer.weight": base, "q.lora_A.default.weight": down, "q.lora_B.default.weight": up}
    checkpoint = sharded(tmp_path, weights, 2, {"q": AdapterRecord(0.5, transposed, "q.base_layer.weight")})
    (file,) = Export(checkpoint, merge=True).files.values()
    pieces = (chunk for start in range(0, file.size, 24) for chunk in file.chunks(start, start + 24))
    (path := tmp_path / "merged.safetensors").write_bytes(b"".join(pieces))
    assert torch.equal(load_file(path)["q.weight"], base + 0.5 * ((up @ down).T if transposed else up @ down))
