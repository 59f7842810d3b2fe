"""How the ranks form copies of the model, and the groups that split tensors, sequences and experts."""

from collections.abc import Iterator

from shardtrain.config.batch import BatchSizes
from shardtrain.config.files.document import refusal
from shardtrain.config.parallel_dims import ParallelDims, divisors
from shardtrain.config.problems import Problem, counted, listed, warning
from shardtrain.config.ranks import Ranks
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TASKS, task_spec

TENSORS, SEQUENCES, EXPERTS = (f"backend.{kind}_parallel" for kind in ("tensor", "context", "expert"))
_REPLICAS = "backend.replicas"
ONLY_LANGUAGE_MODELS = (
    "sequences are split only for the built-in losses of "
    f"{listed((name for name, spec in TASKS.items() if spec.splits_sequences), 'and')}.\n"
    "For others, use 1, with backend.activation_checkpointing or a smaller batch.micro_batch_size."
)


def sequence_problems(backend: BackendConfig, model: ModelConfig, task: str | None) -> Iterator[Problem]:
    has_own_loss = model.loss or model.batch_loss or model.predict
    if backend.context_parallel > 1 and (has_own_loss or not task_spec(task).splits_sequences):
        yield Problem(SEQUENCES, ONLY_LANGUAGE_MODELS)


def split_problems(backend: BackendConfig, ranks: Ranks) -> Iterator[Problem]:
    """Those that leave the batch without a meaning, and so come first."""
    tp, cp, ep = backend.tensor_parallel, backend.context_parallel, backend.expert_parallel
    for key, size in ((TENSORS, tp), (EXPERTS, ep)):
        if size > 1 and backend.name not in ("fsdp", "auto"):
            yield Problem(key, f"{backend.name} cannot split weights this way. Set backend.name: fsdp.")
    if ranks.size % tp:
        yield _does_not_divide(TENSORS, tp, ranks.size, counted(ranks.size, "rank"))
    elif tp > 1 and ranks.uneven_nodes:
        message = "a tensor group must stay inside a node. Start the same number of ranks on each."
        yield Problem(TENSORS, message)
    elif ranks.per_node and ranks.per_node % tp:
        node = f"a node's {counted(ranks.per_node, 'rank')}, and a tensor group must stay inside a node"
        yield _does_not_divide(TENSORS, tp, ranks.per_node, node)
    elif (groups := ranks.size // tp) % cp:
        described = counted(groups, "rank") if tp == 1 else f"{counted(groups, 'tensor group')} of {tp} ranks"
        yield _does_not_divide(SEQUENCES, cp, groups, described)


def resolve_replicas(backend: BackendConfig, apart: bool, ranks: Ranks) -> int:
    """`apart`: each replica keeps its own gradient."""
    never_shards = not backend.is_sharded and backend.zero_stage is None
    most = ranks.size // backend.ranks_per_sample if apart else ranks.size
    replicas = backend.replicas or (most if never_shards else min(most, ranks.nodes) if apart else 1)
    if never_shards and not apart and replicas != ranks.size:
        advice = f"Use auto or {ranks.size}, or shard with fsdp or deepspeed."
        message = f"under {backend.name} every rank is a replica. {advice}"
        raise refusal(None, message, _REPLICAS)
    if ranks.size % replicas:
        counts = listed(divisors(ranks.size))
        message = f"{replicas} does not divide {counted(ranks.size, 'rank')}. Use {counts}."
        raise refusal(None, message, _REPLICAS)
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
            _REPLICAS, f"with one replica {method} saves nothing: it works only between replicas. {how}."
        )
    if ranks.per_node and ranks.nodes > 1 and ranks.per_node % (ranks.size // replicas):
        yield warning(
            _REPLICAS,
            f"replicas of {ranks.size // replicas} ranks straddle nodes of {ranks.per_node}, so whole "
            f"gradients cross the network. Use {ranks.nodes}: one replica on each node.",
        )


def replica_problems(backend: BackendConfig, ranks: Ranks, replicas: int, apart: bool) -> Iterator[Problem]:
    """`apart`: each replica keeps its own gradient, and so needs its samples whole."""
    tp, ep, size = backend.tensor_parallel, backend.expert_parallel, ranks.size // replicas
    if size % (together := backend.ranks_per_sample if apart else tp):
        message = (
            f"a replica of {counted(size, 'rank')} cannot hold whole groups of the {together} that share "
            f"a sample. Use {listed(divisors(ranks.size // together))}."
        )
        yield Problem(_REPLICAS, message)
    elif backend.name in ("fsdp", "auto") and size % ep:
        yield _does_not_divide(EXPERTS, ep, size, f"a replica's {counted(size, 'rank')}")
    elif backend.context_parallel > 1 and ranks.per_node and ranks.per_node % backend.ranks_per_sample:
        message = "its groups straddle nodes, so every attention layer waits for the network."
        yield warning(SEQUENCES, message)


def describe_splits(dims: ParallelDims) -> list[tuple[str, str]]:
    parts = [
        dims.tp > 1 and f"each tensor over {dims.tp} ranks",
        dims.cp > 1 and f"each sequence over {dims.cp} ranks",
        dims.ep > 1 and f"each layer's experts over {dims.ep} ranks",
    ]
    return [("splits", ", ".join(part for part in parts if part))] if any(parts) else []


def _does_not_divide(key: str, size: int, whole: int, described: str) -> Problem:
    return Problem(key, f"{size} does not divide {described}. Use {listed(divisors(whole))}.")
