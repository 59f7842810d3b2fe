"""`compile`: one graph for each block, which stays compiled however long the run."""

import logging
import warnings
from functools import partial

import torch

from shardtrain.transforms import Compiler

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
