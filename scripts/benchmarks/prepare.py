"""Does `shardtrain prepare` get quicker with the cores? Needs Linux, two cores and the `hf` extra.

It tokenizes .jsonl files with a byte-level BPE, in processes that are bound to one core or to two. The times
are without importing torch and transformers, which takes the same few seconds for any corpus. The serial
part is the CPU time of the one process that forks the workers and joins their pieces.
"""

import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from scripts.benchmarks.common import ROOT, Figures, Ratio, Settings, Skipped
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.opening import open_data
from shardtrain.data.preparing.tokenizer import open_tokenizer

FILES = 4
RATIOS = [
    Ratio("speed: two cores / one", "seconds, 1 core", "seconds, 2 cores", at_least=1.8),
    Ratio("serial part", "serial CPU seconds", "seconds, 1 core", at_most=0.01),
]


def measure(settings: Settings) -> Figures:
    if not hasattr(os, "sched_setaffinity") or len(os.sched_getaffinity(0)) < 2:
        raise Skipped("needs Linux and two cores")
    megabytes, rounds = (0.3, 1) if settings.toy else (12, 2)
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), int(megabytes * 1e6))
        return json.loads(
            subprocess.check_output(
                [sys.executable, "-m", __name__, folder, str(rounds)], cwd=ROOT, timeout=900
            )
        )


def write_inputs(folder: Path, bytes_per_file: int) -> None:
    try:
        from tokenizers import ByteLevelBPETokenizer
    except ImportError:
        raise Skipped("needs the hf extra") from None

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text, generator = "".join(path.read_text(encoding="utf-8") for path in sources), random.Random(0)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [text[:bytes_per_file]], 8000, special_tokens=["<eos>"], show_progress=False
    )
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(config))
    for number in range(FILES):
        starts = (generator.randrange(len(text)) for _ in range(bytes_per_file // 4000))
        rows = (json.dumps({"text": text[start : start + 4000]}) + "\n" for start in starts)
        (folder / f"{number}.jsonl").write_text("".join(rows))


def in_turns(folder: Path, rounds: int) -> Figures:
    figures, cores = defaultdict(list), sorted(os.sched_getaffinity(0))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    open_tokenizer(str(folder / "tokenizer"), None, False).encode(["imports transformers"])
    for turn, count in enumerate([1, 2] * rounds):
        os.sched_setaffinity(0, cores[:count])
        config = DataConfig(
            format="text",
            train=str(folder / "*.jsonl"),
            tokenizer=str(folder / "tokenizer"),
            cache_dir=str(folder / f"cache-{turn}"),
        )
        started, own = time.perf_counter(), time.process_time()
        open_data(config, ModelConfig(), TaskConfig(), seed=0)
        figures[f"seconds, {count} core{'s' * (count - 1)}"].append(time.perf_counter() - started)
        if count == 2:
            figures["serial CPU seconds"].append(time.process_time() - own)
    return figures


if __name__ == "__main__":
    print(json.dumps(in_turns(Path(sys.argv[1]), int(sys.argv[2]))))
