"""What a transformers model adds to its cross-entropy, such as the loss that balances its experts.

The model is given labels and a cross-entropy of zero, so that the loss it returns is the rest, with its own
coefficients. The balancing loss is no sum over tokens, so it would depend on how the batch is cut. It is
taken for each sample alone, and weighted as the sample's cross-entropy is.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.tasks.cross_entropy import IGNORED

_BALANCE = "load_balancing_loss_func"


class Sample(NamedTuple):
    """Where one lies in the flattened batch."""

    start: int
    stop: int
    targets: int


def has_extra_terms(model: Any) -> bool:
    names = inspect.unwrap(type(model).forward).__code__.co_names
    if _BALANCE in names:
        return bool(getattr(model.config.get_text_config(), "output_router_logits", False))
    coefficients = [name for name in names if "loss" in name and name != "loss_function"]
    return "loss_function" in names and any(getattr(model, name, 0) for name in coefficients)


def find_samples(batch: Mapping[str, Tensor], targets_BT: Tensor) -> list[Sample]:
    """Without an attention mask, padding is what follows the last token that a sample must write."""
    length, samples = targets_BT.shape[1], []
    for row, is_scored in enumerate(targets_BT != IGNORED):
        starts = [0]
        if "attention_mask" in batch:
            seen = batch["attention_mask"][row].nonzero().flatten().tolist() or [0]
            edges = [seen[0], seen[-1] + 1]
        else:
            if "position_ids" in batch:
                starts += (1 + (batch["position_ids"][row, 1:] == 0).nonzero().flatten()).tolist()
            edges = [*starts, length]
        for start, stop in pairwise(edges):
            if scored := is_scored[start:stop].nonzero().flatten().tolist():
                end = stop if "attention_mask" in batch else min(stop, start + scored[-1] + 2)
                samples.append(Sample(row * length + start, row * length + end, len(scored)))
    return samples


@contextmanager
def extra_terms_alone(model: Any, batch: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the model's loss is its extra terms, as a mean over the batch's targets."""
    code, ids = sys.modules[type(model).forward.__module__], batch["input_ids"]
    theirs = getattr(code, _BALANCE, None)
    samples = batch.get("samples", [Sample(0, ids.numel(), 1)])

    def balance(of_layers: tuple[Tensor, ...], *arguments: Any) -> Tensor:
        assert theirs is not None
        if any(logits.shape[:-1].numel() != ids.numel() for logits in of_layers):
            raise UserError(
                f"model: the balancing loss of {model.config.model_type} cannot be taken for each sample. "
                "Set model.args.output_router_logits: false, or give a model.loss."
            )
        logits_LNE = torch.stack([logits.flatten(0, -2) for logits in of_layers])
        unmasked = [None if isinstance(argument, Tensor) else argument for argument in arguments]
        total = logits_LNE[:, :0].sum()  # keeps the routers in the graph, also with no sample
        for start, stop, targets in samples:
            total = total + targets * theirs((logits_LNE[:, start:stop].flatten(0, 1),), *unmasked)
        return total / max(1, sum(sample.targets for sample in samples))

    model.loss_function = lambda *_, **__: torch.zeros((), device=ids.device)
    if theirs is not None:
        setattr(code, _BALANCE, balance)
    try:
        yield
    finally:
        if theirs is not None:
            setattr(code, _BALANCE, theirs)
