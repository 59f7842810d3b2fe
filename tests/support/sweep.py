"""Holds each optimizer of pytorch-optimizer against one process: `python -m tests.support.sweep [NAME...]`.

A run goes from fsdp to ZeRO-2 to ddp on two ranks. Each rank has one sample, so the gradients are the same to
the last bit as those of the loop by hand, and any gap is the optimizer's.
"""

import inspect
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import pytorch_optimizer
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from shardtrain.seeds import drawing_apart, seed_pass
from tests.support import foreign
from tests.support.by_hand import in_legs, on_network
from tests.support.oracle import largest_gap
from tests.support.ranks import train_all

LEGS = (("fsdp", 5), ("zero2", 11), ("ddp", 16))
HOST = torch.device("cpu")


def in_one_process(make, model="network"):
    torch.manual_seed(0)
    model, samples = getattr(foreign, model)(), foreign.points("train")
    with drawing_apart(HOST, 0, 0):
        optimizer = make(list(model.parameters()))
    getattr(optimizer, "train", lambda: None)()
    for step in range(1, LEGS[-1][1] + 1):
        model.zero_grad()
        for sample in samples[2 * step - 2 : 2 * step]:
            (foreign.error(model, default_collate([sample])) / 2).backward()
        seed_pass(HOST, 0, step, offset=-1)
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    assert all(parameter.isfinite().all() for parameter in model.parameters()), "it diverges"
    return model.state_dict()


def sweep(cases, folder):
    """`cases` has for each name a recipe's section, and a function of the parameters that makes the same."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    expected, legs, verdicts, failing = {}, {}, {}, {}
    for name, (section, make) in cases.items():
        content = on_network(section, batch={"train_batch_size": 2}, train={"steps": LEGS[-1][1]})
        try:
            expected[name] = in_one_process(make)
        except Exception:
            failing[name] = content
        else:
            legs |= in_legs(name, content, folder, LEGS)
    for name, run in train_all(folder, 1, failing).items():  # where one rank's error keeps no other waiting
        verdicts[name] = ("fails alone, refused", run.error) if run.error else ("WRONG", "it ends well")
    runs = train_all(folder, 2, legs)
    for name, weights in expected.items():
        parts = [runs[f"{name}-{stop}"] for _, stop in LEGS]
        if refusal := next(filter(None, (part.error for part in parts)), None):
            verdicts[name] = "refused", refusal
        else:
            gap = largest_gap(parts[-1].weights, weights)
            needs = next(line for line in parts[0].log.splitlines() if line.startswith("needs"))
            verdicts[name] = "matches" if gap <= 1e-5 else "WRONG", f"{gap:.0e} {' '.join(needs.split())}"
    for name, (verdict, detail) in sorted(verdicts.items()):
        print(f"{name:24}{verdict:22}{' '.join(detail.split())[:300]}")
    print(dict(Counter(verdict for verdict, _ in verdicts.values())))


def case_of(kind):
    section = {"factory": f"{kind.__module__}:{kind.__name__}"}
    if "use_muon" not in inspect.getsource(kind):
        return section, kind
    groups = [{"match": "*.weight", "use_muon": True}, {"match": "*.bias", "use_muon": False}]
    return section | {"groups": groups}, lambda parameters: kind(
        [{"params": parameters[::2], "use_muon": True}, {"params": parameters[1::2], "use_muon": False}]
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or pytorch_optimizer.get_supported_optimizers()
    with tempfile.TemporaryDirectory() as folder:
        sweep({name: case_of(pytorch_optimizer.load_optimizer(name)) for name in names}, Path(folder))
