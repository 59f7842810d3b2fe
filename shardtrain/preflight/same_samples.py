"""Whether the ranks that split a sample have loaded the same one."""

from shardtrain.data.feed import MicroBatch
from shardtrain.data.samples import content_hash
from shardtrain.distributed.mesh import Mesh
from shardtrain.preflight.harness import Finding


def check_same_samples(micro_batches: list[MicroBatch], mesh: Mesh) -> Finding:
    """Users' code is seeded, but may have a generator of its own, or ask for its rank."""
    if (sharing := mesh.dims.ranks_per_sample) == 1:
        return Finding()
    ranks = mesh.in_step
    hashes = dict(zip(ranks.ranks, ranks.gather(content_hash([m.data for m in micro_batches])), strict=True))
    for rank, hashed in hashes.items():
        if hashed != hashes[first := rank - rank % sharing]:
            return Finding(
                f"data: ranks {first} and {rank} split the same samples, but loaded different ones. Draw "
                "random numbers from the global generators, which are seeded for each sample."
            )
    return Finding()
