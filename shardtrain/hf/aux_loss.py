"""What a transformers model adds to its cross-entropy, such as the loss that balances its experts.

The model is given labels and a cross-entropy of zero, so that the loss it returns is the rest, with its own
coefficients. The balancing loss is no sum over tokens, so it would depend on how the batch is cut. It is
taken for each sample alone, and weighted as the sample's cross-entropy is.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.hf import internals
from shardtrain.hf.dry_run import behaviour_of
from shardtrain.hf.traits import is_no_causal_lm, runs_transformers_code
from shardtrain.losses.cross_entropy import IGNORED

AddUp = Callable[[Tensor], Tensor]


class Sample(NamedTuple):
    """Where one lies in the flattened batch."""

    start: int
    stop: int
    targets: int


def has_extra_terms(model: Any) -> bool:
    if not runs_transformers_code(model) or is_no_causal_lm(model):
        return False
    behaviour = behaviour_of(model)
    return behaviour.balances_experts or behaviour.adds_other_terms


def adds_only_the_usual_balance(model: Any) -> bool:
    """Whether `_balance_of_slices` is all of its extra terms."""
    if (theirs := internals.balancing_loss(model)) is None or behaviour_of(model).adds_other_terms:
        return False
    logits_LNE = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    ours = _balance_of_slices(logits_LNE, [Sample(0, 9, 1)], 2, lambda whole: whole)
    return torch.allclose(theirs(tuple(logits_LNE), 4, 2), ours)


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
def extra_terms_alone(model: Any, batch: Mapping[str, Any], add_up: AddUp | None = None) -> Iterator[None]:
    """Inside, the model's loss is its extra terms, as a mean over the batch's targets.

    `add_up` sums over the ranks, if each has a slice of the samples.
    """
    ids, theirs, called = batch["input_ids"], internals.balancing_loss(model), set[object]()
    samples = batch.get("samples", [Sample(0, ids.numel(), 1)])

    def balance(of_layers: tuple[Tensor, ...], *arguments: Any) -> Tensor:
        assert theirs is not None
        called.add(balance)
        if any(logits.shape[:-1].numel() != ids.numel() for logits in of_layers):
            raise _not_by_sample(model)
        logits_LNE = torch.stack([logits.flatten(0, -2) for logits in of_layers])
        unmasked = [None if isinstance(argument, Tensor) else argument for argument in arguments]
        total = logits_LNE[:, :0].sum()  # keeps the routers in the graph, also with no sample
        if add_up is not None and samples:
            total = _balance_of_slices(logits_LNE, samples, arguments[1], add_up)
        for start, stop, targets in samples if add_up is None else ():
            total = total + targets * theirs((logits_LNE[:, start:stop].flatten(0, 1),), *unmasked)
        return total / max(1, sum(sample.targets for sample in samples))

    def no_cross_entropy(*_: Any, **__: Any) -> Tensor:
        called.add(no_cross_entropy)
        return torch.zeros((), device=ids.device)

    with internals.with_cross_entropy(model, no_cross_entropy), internals.with_balancing_loss(model, balance):
        yield
    if no_cross_entropy not in called:
        raise UserError(
            f"model: what {model.config.model_type} adds to its loss cannot be told from its cross-entropy. "
            "Give a model.loss."
        )
    if balance not in called and behaviour_of(model).balances_experts:
        raise _not_by_sample(model)


def _not_by_sample(model: Any) -> UserError:
    return UserError(
        f"model: the balancing loss of {model.config.model_type} cannot be taken for each sample. "
        "Set model.args.output_router_logits: false, or give a model.loss."
    )


def _balance_of_slices(logits_LNE: Tensor, samples: list[Sample], top_k: int, add_up: AddUp) -> Tensor:
    """The Switch Transformer's loss, from two sums for each sample and expert, so that no logits travel."""
    shares_LNE = logits_LNE.softmax(-1)
    chosen_LNE = torch.zeros_like(shares_LNE).scatter_(2, shares_LNE.topk(top_k).indices, 1)
    both_2NE = torch.stack([shares_LNE.float().sum(0), chosen_LNE.float().sum(0)])
    shares_SE, chosen_SE = add_up(
        torch.stack([both_2NE[:, start:stop].sum(1) for start, stop, _ in samples], 1)
    )
    chosen_SE = chosen_SE.detach()
    losses_S = (shares_SE * chosen_SE).sum(1) * logits_LNE.shape[2] / (chosen_SE.sum(1) / top_k).square()
    return torch.stack([loss * sample.targets for loss, sample in zip(losses_S, samples, strict=True)]).sum()
