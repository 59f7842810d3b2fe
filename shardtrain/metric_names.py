"""Which keys of metrics.jsonl are the trainer's own. Any other is a metric of the task, or of the user."""

HELD_OUT = "eval_"
EMA_PREFIX = "eval_ema_"  # of the metrics of the averaged weights
LAYER_NORMS = ("weight_norm", "grad_norm", "update_norm")  # each is followed by a slash and a layer's name
SCHEDULED = "optimizer/"  # before the key of an option's schedule
SOURCES = "data/"  # before the name of a mixture's source
PHASES = ("data", "passes", "exchange", "optimizer", "hooks")  # of a step, each with a time of its own

OF_A_STEP = frozenset(
    {"step", "epoch", "loss", "grad_norm", "lr", "samples", "sync_bytes", "loss_scale", "skipped"}
    | {"skipped_replicas", "spike", "passed_over", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_mb"}
    | {f"{phase}_time_s" for phase in ("step", *PHASES)}
)
OF_AN_EVALUATION = frozenset({"eval_loss", "eval_samples"})
_PREFIXES = (SCHEDULED, SOURCES, *(f"{kind}/" for kind in LAYER_NORMS))


def is_ours(key: str) -> bool:
    return key in OF_A_STEP or key in OF_AN_EVALUATION or key.startswith(_PREFIXES)
