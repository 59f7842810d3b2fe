"""Whether a model's sequences can be split: what its classes say, and what a probe finds.

They can if, attention aside, the model treats each token alone, and knows its place only from `position_ids`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardtrain.config.problems import listed
from shardtrain.errors import UserError
from shardtrain.hf import traits
from shardtrain.hf.attention import says_all_about_its_mask
from shardtrain.hf.aux_loss import adds_only_the_usual_balance, has_extra_terms
from shardtrain.models.gpt import GPT, Block

PROBED_TOKENS = 11  # on each rank. A prime, so that no other dimension is taken for theirs
_POISONED = PROBED_TOKENS // 2
_ROUNDING = 0.02  # between equal rows in 16 bits


def refusal(reason: str) -> UserError:
    return UserError(
        f"backend.context_parallel: {reason}.\n"
        "With context_parallel: 1, backend.activation_checkpointing also makes room for long sequences."
    )


def require_splittable(model: Any, ranks: int, tensor_ranks: int) -> None:
    if type(model) is GPT:
        _require_whole_heads(cast(Block, model.blocks[0]).heads, ranks, 1)  # `tp` leaves it every head
        return
    kind = type(model).__name__
    if not traits.runs_transformers_code(model) or traits.is_no_causal_lm(model):
        raise refusal(f"it splits the built-in gpt and transformers' causal language models, not {kind}")
    config, decoder = model.config.get_text_config(), model.get_decoder()
    for name, module in decoder.named_modules():
        if isinstance(module, nn.RNNBase) or (isinstance(module, nn.Conv1d) and module.kernel_size != (1,)):
            raise refusal(f"{kind} mixes tokens outside attention, in {name} ({type(module).__name__})")
        if getattr(module, "layerdrop", 0):
            raise refusal("each rank would drop other layers. Set the model's layerdrop to 0")
    if not says_all_about_its_mask(model) or "position_ids" not in traits.argument_names(model):
        raise refusal(f"{kind} attends in a way of its own, which cannot be split")
    if getattr(config, "attn_logit_softcapping", None):
        raise refusal(f"{kind} caps its attention scores, which split attention does not")
    if has_extra_terms(model) and not adds_only_the_usual_balance(model):
        raise refusal(f"{kind} adds a term to its loss that cannot be summed over slices. Turn it off")
    _require_whole_heads(config.num_attention_heads, ranks, tensor_ranks)


def has_learnt_positions(model: nn.Module) -> bool:
    return sum(isinstance(module, nn.Embedding) for module in model.modules()) > 1


def _require_whole_heads(heads: int, ranks: int, tensor_ranks: int) -> None:
    if (held := max(1, heads // tensor_ranks)) % ranks:
        left = f", of which tensor_parallel leaves a rank {held}" if tensor_ranks > 1 else ""
        sizes = listed(size for size in range(1, held + 1) if held % size == 0)
        raise UserError(
            f"backend.context_parallel: {ranks} does not divide the model's {heads} attention heads{left}. "
            f"Use {sizes}."
        )


def probe_batch(ranks: int) -> dict[str, Tensor]:
    """One token, over and over. Two rows, as a pair of replies needs."""
    ids = torch.full((2, PROBED_TOKENS * ranks), 2)
    return {"input_ids": ids, "targets": ids.clone()}


def why_slices_differ(model: nn.Module, run_pass: Callable[[], object]) -> str | None:
    """`run_pass` takes the model forward over `probe_batch`. None if the model can be split."""
    poisoned = _observe(model, run_pass, lambda positions: torch.ones_like(positions), poison=True)
    counted = _observe(model, run_pass, lambda p: torch.arange(p.shape[1], device=p.device).expand_as(p))
    untold = _observe(model, run_pass, lambda _: None)
    if poisoned.leaks:
        return f"the model mixes tokens outside attention, in {poisoned.leaks[0]}"
    if poisoned.options:
        return f"the model's attention takes {poisoned.options[0]}, which split attention does not"
    if not poisoned.inputs or poisoned.inputs[0].shape[1] != PROBED_TOKENS:
        return "the model does not hand its own tokens to transformers' attention function"
    alike = poisoned.inputs[0]
    if _differ(alike[:, 0], alike[:, -1]):
        return "the model does not take its positions from position_ids"
    if _differ(counted.inputs[0], untold.inputs[0]):
        return "the model does not count its positions from 0"
    return None


@dataclass(eq=False)
class _Observer:
    """Stands in for attention, and mixes no tokens."""

    inputs: list[Tensor] = field(default_factory=list)  # each token's queries and keys, layer by layer
    options: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)  # modules that spread the poison

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **unknown: Any) -> Tensor:
        self.options += unknown
        self.inputs.append(torch.cat([x.transpose(1, 2).flatten(2).float() for x in (query, key)], 2))
        own = query.mean(3, True) + key.mean((1, 3), True) + value.mean(1, True)
        return own.transpose(1, 2).to(value.dtype).contiguous()

    def inspect(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        for hidden in filter(_is_by_token, tree_leaves(output)):
            if hidden[:, :_POISONED].isnan().any() or hidden[:, _POISONED + 1 :].isnan().any():
                self.leaks.append(name)


def _observe(
    model: Any, run_pass: Callable[[], object], positions: Callable[[Tensor], Any], poison: bool = False
) -> _Observer:
    """The poison is a NaN, which gets through even weights that start at zero."""
    observer = _Observer()

    def call_with(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"split_attention": observer, "position_ids": positions(kwargs["position_ids"])}

    def spoil(_embedding: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.tensor([_POISONED], device=embedded.device), torch.nan)

    with ExitStack() as hooks:
        for module in model.modules():  # dropout would make equal tokens differ
            hooks.callback(setattr, module, "training", module.training)
        model.eval()
        hooks.enter_context(model.register_forward_pre_hook(call_with, with_kwargs=True))
        if poison:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(spoil))
            for name, module in model.named_modules():
                if name:
                    hooks.enter_context(module.register_forward_hook(partial(observer.inspect, name)))
        run_pass()
    return observer


def _is_by_token(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == PROBED_TOKENS


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() > _ROUNDING * one.norm())
