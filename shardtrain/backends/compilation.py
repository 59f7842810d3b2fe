"""`compile`: one graph for each block, which stays compiled however long the run."""

import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardtrain.tasks.base import Compiler

# Of one function. Kinds of layer, training and evaluation, and fixed, free and unit sizes multiply.
MOST_VERSIONS = 64
VERSIONS_FOR_EACH_BLOCK = 8  # torch's own limit, which all of a model's layers would share


def compiler_for(setting: bool | str, blocks: int) -> Compiler:
    if not setting:
        return lambda function: function
    from torch._dynamo import config

    # It cuts a graph at each of DDP's buckets, to overlap their sums. Separate blocks do that already.
    config.optimize_ddp = not blocks
    config.recompile_limit = max(config.recompile_limit, MOST_VERSIONS, VERSIONS_FOR_EACH_BLOCK * blocks)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, config.recompile_limit)
    # A block that notes something, such as its router's logits, would otherwise run uncompiled if recomputed.
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # it warns of every policy
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")  # in transformers
    return partial(torch.compile, backend="inductor" if setting is True else setting)


def collecting_outputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Lets transformers' hooks inside a compiled block collect what they do, such as the router's logits.

    They find their lists in a `ContextVar`, which breaks the graph, unless the whole model is compiled. This
    tells them that it is, and hands them empty lists, whose length would otherwise make each layer a version.
    """
    collector: Any = getattr(
        sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None
    )
    if not hasattr(collector, "global_var"):
        return compiled

    def forward(*arguments: Any, **keywords: Any) -> Any:
        collected, before = collector.get() or {}, (collector.compiling, collector.global_var)
        # The hook for hidden states reads its list, to tell the first layer.
        own: dict[str, list[Any]] = {key: [] for key in collected if "hidden_states" not in key}
        collector.compiling, collector.global_var = True, collected | own
        try:
            result = compiled(*arguments, **keywords)
        finally:
            collector.compiling, collector.global_var = before
        for key, outputs in own.items():
            collected[key] += outputs
        return result

    return forward
