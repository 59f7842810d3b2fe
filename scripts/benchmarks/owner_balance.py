"""The fullest owner's share of a 7B Llama, and what it receives a step, computed from the shapes."""

from itertools import chain

from scripts.benchmarks.common import Figures, Ratio, Settings
from shardtrain.config.schema.optimizer import MuonConfig, ShampooConfig
from shardtrain.update.methods import choose_method
from shardtrain.update.routes import assign_buckets, cut_chunks

RATIOS: list[Ratio] = []
LAYER = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)] + [(4096,)] * 2
OUTER = {"embedding": (32000, 4096), "head": (32000, 4096), "norm": (4096,)}
SHAPES = {f"{index}": shape for index, shape in enumerate(LAYER * 32)} | OUTER


def measure(settings: Settings) -> Figures:
    figures = {}
    options = {name: {"use_muon": len(shape) == 2 and name not in OUTER} for name, shape in SHAPES.items()}
    for config in (ShampooConfig(), MuonConfig()):
        chunks = cut_chunks(SHAPES, options, method := choose_method(config))
        for ranks in (8, 64, 512):
            owners = [list(chain(*buckets)) for buckets in assign_buckets(chunks, method, ranks, 256)]
            costs = [sum(chunk.cost for chunk in owned) for owned in owners]
            received = max(4 * sum(chunk.length for chunk in owned) for owned in owners) * (ranks - 1) / ranks
            figures[f"{method.name}, {ranks} ranks: most state / even share"] = [
                max(costs) * ranks / sum(costs)
            ]
            figures[f"{method.name}, {ranks} ranks: MB in, and out again"] = [received / 1e6]
    return figures
