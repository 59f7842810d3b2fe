"""What every part is given: the ranks, the size to run at, and made-up data that needs no download."""

import json
import random
import string
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.benchmarks.common import Recipe, write_recipe
from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.world import World

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@dataclass(frozen=True)
class Bench:
    world: World
    toy: bool
    scratch: Path  # the same for every rank and every part

    @property
    def on_gpu(self) -> bool:
        return self.world.device.type == "cuda"

    @property
    def machine(self) -> dict[str, Any]:
        device = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        return {"device": device, "ranks": self.world.size, "torch": torch.__version__, "toy": self.toy}

    def new_folder(self) -> Path:
        return Path(self.world.everyone.gather(tempfile.mkdtemp(dir=self.scratch))[0])

    def plan(self, recipe: Recipe) -> Plan:
        output_dir = self.new_folder() / "run"
        path = self.world.everyone.gather(self.world.is_first and write_recipe(recipe, output_dir))[0]
        return plan_recipe(path, [], Ranks(self.world.size, "gpu-check"))

    def tokens(self, samples: int, seq_len: int, vocabulary: int) -> dict[str, Any]:
        """A `data` section. The ids follow Zipf's law, as a text's do, so there is something to learn."""
        path = self.new_folder() / "tokens.npy"
        if self.world.is_first:
            ranks = np.random.default_rng(0).zipf(1.2, samples * seq_len + 1)
            np.save(path, (-ranks % vocabulary).astype(np.uint32))  # the last id is the commonest
        return self._data(path, format="tokens", seq_len=seq_len)

    def chats(self, samples: int, seq_len: int) -> dict[str, Any]:
        """A `data` section with several chats of different lengths packed into each sample."""
        path, draw = self.new_folder() / "chats.jsonl", random.Random(0)

        def turn(role: str) -> dict[str, str]:
            return {"role": role, "content": draw.choice("abcdefgh") * draw.randint(1, seq_len // 6)}

        if self.world.is_first:
            chats = ({"messages": [turn("user"), turn("assistant")]} for _ in range(6 * samples))
            path.write_text("\n".join(map(json.dumps, chats)))
        return self._data(path, format="chat", seq_len=seq_len, pack=True, chat_template=CHAT_TEMPLATE)

    def unpacked_chats(self, samples: int, seq_len: int) -> dict[str, Any]:
        """A `data` section. The lengths are log-normal, around a fifth of `seq_len`, and none is cut."""
        path, draw = self.new_folder() / "chats.jsonl", random.Random(0)

        def chat() -> dict[str, Any]:
            length = max(2, min(seq_len - 8, int(draw.lognormvariate(0, 0.8) * seq_len / 5)))
            text, asked = _letters(draw, length), draw.randint(1, length // 2)
            turns = {"user": text[:asked], "assistant": text[asked:]}
            return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

        if self.world.is_first:
            path.write_text("\n".join(json.dumps(chat()) for _ in range(samples)))
        return self._data(path, format="chat", seq_len=seq_len, chat_template=CHAT_TEMPLATE)

    def labelled_texts(self, samples: int, seq_len: int) -> dict[str, Any]:
        """A `data` section of two classes, whose texts take from half of `seq_len` to all of it."""
        path, draw = self.new_folder() / "texts.jsonl", random.Random(0)
        if self.world.is_first:
            texts = (_letters(draw, draw.randint(seq_len // 2, seq_len - 2)) for _ in range(samples))
            path.write_text("\n".join(json.dumps({"text": x, "label": n % 2}) for n, x in enumerate(texts)))
        return self._data(path, format="labelled", tokenizer="bytes", seq_len=seq_len)

    def _data(self, path: Path, **keys: Any) -> dict[str, Any]:
        self.world.everyone.barrier()
        return {"train": str(path), "cache_dir": str(self.scratch / "cache"), "workers": 0} | keys


def _letters(draw: random.Random, count: int) -> str:
    return "".join(draw.choices(string.ascii_letters, k=count))
