"""`rank_main`, with each step marked in the pretend device's log, and a head that is chunked at any size."""

import sys
from pathlib import Path

from shardtrain.losses import head_loss
from shardtrain.training import loop
from tests.pretend_cuda import mark
from tests.support import rank_main

if __name__ == "__main__":
    accumulate = loop.accumulate

    def marked(job, micro_batches, step):
        mark(f"{Path(job.plan.recipe.output_dir).name} {step}")
        return accumulate(job, micro_batches, step)

    loop.accumulate, head_loss.FEW_LOGITS = marked, 0
    rank_main.main(Path(sys.argv[1]))
