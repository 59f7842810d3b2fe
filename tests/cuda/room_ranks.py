"""Run on one pretend device by test_room.py. It prints what it finds as JSON."""

import json
import sys
from pathlib import Path

import torch
from torch.nn import attention

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.session import rank_session
from shardtrain.models.attention_kernels import use_quickest_flash_attention
from shardtrain.verify.comparison import Comparison


def flash_version(dropout, installed):
    layer = torch.nn.Module()
    layer.is_causal, layer.attention_dropout = True, dropout
    for version in installed:
        attention.register_flash_attention_impl(
            version, register_fn=lambda: torch.nn.Module().register_forward_hook(id)
        )
    use_quickest_flash_attention(layer, torch.device("cuda"))
    if chosen := attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()
    return chosen


if __name__ == "__main__":
    found = {}
    with rank_session(timeout_s=120) as world:
        for path in map(Path, sys.argv[1:]):
            comparison = Comparison(plan_recipe(path, [], detect_ranks(1)), world, steps=2)
            found[path.stem] = [comparison.check("fsdp").verdict, " ".join(comparison.notes)]
    cases = (0.0, []), (0.0, ["FA4"]), (0.0, ["FA3"]), (0.1, [])
    print(json.dumps(found | {"flash": [flash_version(*case) for case in cases]}))
