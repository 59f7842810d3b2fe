"""distilgpt2 on 16 chats beside transformers' Trainer: from the command to the first step, and a step's time.

A step is all the chats, so both do the same work. Each is tried without padding and with larger passes, and
its faster setting counts.
"""

import json
import sys
import time
from pathlib import Path

from scripts.benchmarks.common import Figures, Ratio, Settings, column, finish, run_command, scratch, start

RATIOS = [
    Ratio(
        "start-up: Trainer / ours", "Trainer to the first step, s", "ours to the first step, s", at_least=1.5
    ),
    Ratio("tokens a second: ours / Trainer", "Trainer best step, s", "ours best step, s", at_least=1.1),
]
CHATS, SEQ_LEN = 16, 512
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
OURS = {"singly": {}, "packed": {"pack": True}}
THEIRS = {
    "singly": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": CHATS},
    "by length": {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": CHATS // 2,
        "train_sampling_strategy": "group_by_length",
    },
}


def measure(settings: Settings) -> Figures:
    figures: Figures = {}
    with scratch() as folder:
        model = toy_model(folder) if settings.toy else download("distilbert/distilgpt2")
        chats = _write_chats(folder, settings)
        for index in range(1 if settings.toy else 3):
            for side, run, choices in (("ours", _ours, OURS), ("Trainer", _theirs, THEIRS)):
                results = {
                    name: run(model, chats, folder / f"{side}-{name}-{index}", choices[name])
                    for name in list(choices)[settings.toy :]
                }
                start_ups, steps = zip(*results.values(), strict=True)
                found = {f"{side} {name}, s": step for name, (_, step) in results.items()}
                found |= {f"{side} best step, s": min(steps), f"{side} to the first step, s": min(start_ups)}
                for name, value in found.items():
                    figures.setdefault(name, []).append(value)
    return figures


def _ours(model: str, chats: Path, output_dir: Path, choice: dict[str, bool]) -> tuple[float, float]:
    data = {"format": "chat", "train": str(chats), "seq_len": SEQ_LEN, "chat_template": TEMPLATE}
    recipe = {
        "model": {"hf": model},
        "data": data | choice | {"cache_dir": str(chats.with_name("cache"))},
        "batch": {"train_batch_size": CHATS, "micro_batch_size": 1},
        "train": {"steps": 2, "max_grad_norm": 1.0},
    }
    started, process = time.time(), start(run_command(recipe, output_dir))
    assert process.stdout is not None
    for line in process.stdout:
        if line.startswith("steps "):  # the last that it says before the first step
            break
    start_up = time.time() - started
    finish(process)
    return start_up, column(output_dir, "step_time_s")[1]


def _theirs(model: str, chats: Path, output_dir: Path, choice: dict[str, object]) -> tuple[float, float]:
    arguments = json.dumps(choice | {"output_dir": str(output_dir), "max_steps": 2})
    command = [
        sys.executable,
        "-m",
        "scripts.benchmarks.trainer_peer",
        model,
        str(chats),
        str(SEQ_LEN),
        arguments,
    ]
    started = time.time()
    times = next(json.loads(line) for line in finish(start(command)).splitlines() if line.startswith("[1"))
    return times[0] - started, times[3] - times[2]


def download(model_id: str) -> str:
    """A local folder, so that neither side's start-up waits for the hub."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model_id, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def toy_model(folder: Path) -> str:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0, "word": 1}, unk_token="word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(
        folder / "toy"
    )
    config = transformers.LlamaConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "toy")
    return str(folder / "toy")


def _write_chats(folder: Path, settings: Settings) -> Path:
    if settings.data:
        lines = (settings.data / "self_instruct.jsonl").read_text(encoding="utf-8").splitlines()[:CHATS]
    else:
        turns = [{"user": "word " * (20 + 7 * n), "assistant": "word " * (120 - 5 * n)} for n in range(CHATS)]
        lines = [
            json.dumps({"messages": [{"role": r, "content": c} for r, c in turn.items()]}) for turn in turns
        ]
    (path := folder / "chats.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return path
