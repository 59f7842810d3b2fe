"""`rank_main`, which also writes down what each case compiled and pinned, in `counts.json` of its folder."""

import json
import runpy
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from tests.support import rank_main


def counted(train):
    def run(plan, world, options):
        counters.clear()
        torch.cuda.most_pinned_since_last_asked()
        before = torch.cuda.most_pinned_since_last_asked()  # what earlier cases still hold
        train(plan, world, options)
        counts = {
            "graphs": counters["aot_autograd"]["total"],
            "breaks": list(counters["graph_break"]) + list(counters["unimplemented"]),
            "pinned": torch.cuda.most_pinned_since_last_asked() - before,
        }
        if world.is_first:
            Path(plan.recipe.output_dir, "counts.json").write_text(json.dumps(counts))

    return run


if __name__ == "__main__":
    rank_main.run_recipe = counted(rank_main.run_recipe)
    runpy.run_module("tests.cuda.step_ranks", run_name="__main__")
