"""One rank's share of some parts. It leaves word of where it is, for the supervisor to find if it dies."""

import gc
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from scripts.benchmarks.gpu import fine_tuning, grpo, parity, qlora, results, speed
from scripts.benchmarks.gpu.bench import Bench
from scripts.benchmarks.gpu.results import Check
from shardtrain.distributed.session import rank_session

RUNNERS: dict[str, Callable[[Bench], Iterator[Check]]] = {
    "parity": partial(parity.on_backends, ["ddp", "fsdp"]),
    "zero": partial(parity.on_backends, ["zero0", "zero1", "zero2", "zero3"]),
    "compile": parity.compiled,
    "resume": parity.resumed_and_exported,
    "mfu": speed.utilisation,
    "trainer": speed.beside_trainer,
    "logits": speed.logits_memory,
    "qlora": qlora.beside_trl,
    "grpo": grpo.beside_trl,
    "fsdp": speed.fsdp_beside_ddp,
    "dropout": speed.dropout_for_each_sample,
    **{name: partial(fine_tuning.beside_trainer, name) for name in fine_tuning.LEAST_SPEED_OVER_TRAINER},
    **{name: partial(speed.optimizer_share, name) for name in speed.LARGEST_SHARES},
}


def main(parts: list[str], toy: bool, scratch: str, results_file: str) -> None:
    with rank_session(timeout_s=600) as world:
        bench = Bench(world, toy, Path(scratch))
        if not (toy or bench.on_gpu):
            sys.exit("There is no GPU here. --toy runs on a CPU.")

        def leave_word(**state: str) -> None:
            draft = Path(scratch, f"state-{world.rank}.json")
            draft.write_text(json.dumps(state | {"machine": bench.machine}))
            draft.replace(Path(scratch, "state.json"))

        for part in parts:
            leave_word(part=part)
            try:
                for check in RUNNERS[part](bench):
                    if world.is_first:
                        results.append(Path(results_file), part, check, bench.machine)
            except Exception as error:
                leave_word(part=part, error=results.in_a_line(error))
                raise
            gc.collect()
            gc.freeze()  # ZeRO-3's set-up collects several times, and would walk every import each time
            world.everyone.barrier()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
