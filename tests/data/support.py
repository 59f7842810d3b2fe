import itertools
import json
from pathlib import Path

import numpy as np
import torch

from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.data.opening import open_data

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared" / "data"


def config_of(**keys):
    return DataConfig(**json.loads(json.dumps(keys, default=str)))


def data_of(seed=0, **keys):
    return open_data(config_of(**keys), ModelConfig(), TaskConfig(), seed=seed)


def feed_of(batch=4, micro=2, rank=0, ranks=1, *, parts=1, epochs=1, seed=0, **keys):
    layout = BatchLayout(batch, micro, rank, ranks, parts)
    data = data_of(seed, **keys)
    return Feed(data, config_of(**keys), layout, seed=seed, device=torch.device("cpu"), epochs=epochs)


def own(name, **args):
    """The recipe keys for a factory of user_code.py."""
    return {"factory": f"tests.data.user_code:{name}", "args": args}


def real(micro_batches):
    """The samples of the passes that count, as lists."""
    return [sample for batch in micro_batches if batch.samples for sample in batch.data.tolist()]


def steps_of(feed, *resume):
    return [real(step.micro_batches) for step in feed.train(*resume)]


def tokens_of(windows):
    """The run of tokens that the windows cover."""
    return np.concatenate([windows[0][:1], *(windows[index][1:] for index in range(len(windows)))]).tolist()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def learnt(samples):
    """Each chat of bytes as text, with what gets a loss between « and »."""

    def shown(chat):
        runs = itertools.groupby(
            zip(chat.tokens.tolist(), chat.in_reply, strict=True), key=lambda pair: pair[1]
        )
        texts = [(bytes(token for token, _ in run).decode(), trained) for trained, run in runs]
        return "".join(f"«{text}»" if trained else text for text, trained in texts)

    return [shown(samples[index]) for index in range(len(samples))]
