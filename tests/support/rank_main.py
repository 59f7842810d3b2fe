"""One rank of `train_all`."""

import gc
import io
import json
import logging
import sys
from pathlib import Path

import torch

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.session import rank_session
from shardtrain.errors import ShardtrainError
from shardtrain.sizing.choice.for_ranks import choose_and_run
from shardtrain.terminal import log
from shardtrain.training.lifecycle import RunOptions, run_recipe
from shardtrain.weights import blueprint


def main(orders):
    results = {}
    blueprint.WORTH_SHARING = 50  # so that tiny models have tensors on both sides of it
    log.setLevel(logging.INFO)
    log.propagate = False
    with rank_session(timeout_s=120) as world:
        for name, case in json.loads(orders.read_text()).items():
            if world.is_first:
                print(name, flush=True)
            log.handlers = [logging.StreamHandler(lines := io.StringIO())]
            plan, error = plan_recipe(Path(case["recipe"]), [], detect_ranks()), None
            try:
                train = choose_and_run if plan.recipe.leaves_layout_open else run_recipe
                train(plan, world, RunOptions(**case["options"]))
            except ShardtrainError as refusal:  # only for errors that every rank raises alike
                error = str(refusal)
            results[name] = {"folder": plan.recipe.output_dir, "log": lines.getvalue(), "error": error}
            torch.compiler.reset()  # or the cases share one limit on recompiling, and run eagerly past it
            gc.collect()
            gc.freeze()  # ZeRO-3's set-up collects several times, and would walk every import for each case
        if world.is_first:
            orders.with_name("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
