"""How the ranks form copies of the model."""

from collections.abc import Iterator

from shardtrain.config.batch import BatchSizes
from shardtrain.config.files.document import refusal
from shardtrain.config.parallel_dims import divisors
from shardtrain.config.problems import Problem, counted, listed, warning
from shardtrain.config.ranks import Ranks
from shardtrain.config.schema.backend import BackendConfig

_KEY = "backend.replicas"


def resolve_replicas(backend: BackendConfig, apart: bool, ranks: Ranks) -> int:
    """`apart`: each replica keeps its own gradient."""
    never_shards = not backend.is_sharded and backend.zero_stage is None
    most = ranks.size // backend.ranks_per_sample if apart else ranks.size
    replicas = backend.replicas or (most if never_shards else min(most, ranks.nodes) if apart else 1)
    if never_shards and not apart and replicas != ranks.size:
        advice = f"Use auto or {ranks.size}, or shard with fsdp or deepspeed."
        message = f"under {backend.name} every rank is a replica. {advice}"
        raise refusal(None, message, _KEY)
    if ranks.size % replicas:
        counts = listed(divisors(ranks.size))
        message = f"{replicas} does not divide {counted(ranks.size, 'rank')}. Use {counts}."
        raise refusal(None, message, _KEY)
    return replicas


def slow_link_warnings(
    method: str, replicas: int, ranks: Ranks, batch: BatchSizes | None
) -> Iterator[Problem]:
    for key, size in batch.by_key.items() if batch else ():
        if size < replicas:
            yield warning(key, f"a batch of {size} leaves some of the {replicas} replicas without a sample.")
    if replicas == 1:
        how = "Run on several nodes, or set backend.replicas" if ranks.size > 1 else "Run on more ranks"
        yield warning(
            _KEY, f"with one replica {method} saves nothing: it works only between replicas. {how}."
        )
    if ranks.per_node and ranks.nodes > 1 and ranks.per_node % (ranks.size // replicas):
        yield warning(
            _KEY,
            f"replicas of {ranks.size // replicas} ranks straddle nodes of {ranks.per_node}, so whole "
            f"gradients cross the network. Use {ranks.nodes}: one replica on each node.",
        )
