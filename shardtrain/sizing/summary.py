"""Opens the data and the weightless model, and puts the numbers into words."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from math import prod
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from shardtrain.backends.objective import Objective
from shardtrain.backends.precision import keep_norms_in_fp32
from shardtrain.backends.variants import on_backend
from shardtrain.config.plan import Plan, aligned
from shardtrain.config.problems import counted
from shardtrain.config.schema.backend import BACKENDS
from shardtrain.data.sources import Data
from shardtrain.errors import ShardtrainError
from shardtrain.sizing.activations import Activations, estimate_activations
from shardtrain.sizing.footprint import ModelSize, demo_payload, footprint, with_measured_state
from shardtrain.tasks import choose_task
from shardtrain.terminal import format_bytes, log
from shardtrain.training.job import open_feed, open_task
from shardtrain.training.reporter import describe_parameters
from shardtrain.update.groups import group_options
from shardtrain.update.methods import choose_method

USABLE_SHARE = 0.9  # the rest goes to the CUDA context, NCCL and fragmentation
COLUMNS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer",
    "exchange_buffers": "buffers",
}


@dataclass(frozen=True)
class JobSize:
    plan: Plan
    model: ModelSize
    steps: int | None
    steps_per_epoch: int | None
    samples: int | None
    activations: dict[str, Activations]  # by backend; empty where unknown
    gpu_memory: int | None

    def as_json(self) -> dict[str, Any]:
        is_text = self.plan.recipe.data.format in ("text", "tokens", "chat")
        known = {
            "parameters": self.model.elements,
            "trainable_parameters": self.model.trainable,
            "steps": self.steps,
            "steps_per_epoch": self.steps_per_epoch,
            "tokens": self.samples * self.plan.recipe.data.seq_len if is_text and self.samples else None,
            "sync_bytes": demo_payload(self.plan, self.model) if self.plan.local_gradients else None,
            "memory": {label: self._memory(label) for label in BACKENDS},
        }
        return {key: value for key, value in known.items() if value is not None}

    def lines(self) -> list[str]:
        facts, model = self.as_json(), self.model
        rows = [("parameters", describe_parameters(model.shapes, model.options, model.method.name))]
        groups = Counter[str]()
        for name, own in model.options.items():
            groups[", ".join(f"{key} {value}" for key, value in own.items())] += prod(model.shapes[name])
        rows += [
            ("group", f"{elements:,} with {own or 'the optimizer section as it is'}")
            for own, elements in groups.items()
        ]
        epoch = f", {self.steps_per_epoch:,} an epoch" if self.steps_per_epoch else ""
        rows.append(("steps", f"{self.steps:,}{epoch}" if self.steps else "until the stream ends"))
        if "tokens" in facts:
            rows.append(
                (
                    "tokens",
                    f"{'at most ' if self.plan.recipe.data.format == 'chat' else ''}{facts['tokens']:,}",
                )
            )
        if "sync_bytes" in facts:
            rows.append(("DeMo", f"a replica's payload is {format_bytes(facts['sync_bytes'])} a step"))
        return [*aligned(rows), "", *self._table(facts["memory"])]

    def _memory(self, label: str) -> dict[str, Any]:
        held, line = footprint(on_backend(self.plan, label), self.model), self.activations.get(label)
        activations = line.at(self.plan.micro_batch_size) if line else None
        memory: dict[str, Any] = asdict(held) | {
            "activations": activations,
            "total": held.on_device + (activations or 0),
        }
        if self.gpu_memory is not None:
            room = int(USABLE_SHARE * self.gpu_memory)
            memory["fits"] = memory["total"] <= room
            if line:
                spare = room - held.on_device - line.fixed
                memory["largest_micro_batch"] = max(0, spare // line.per_sample)
        return memory

    def _table(self, memory: dict[str, dict[str, Any]]) -> list[str]:
        columns = COLUMNS | {"activations": "activations", "total": "on device", "sent": "sent a step"}
        precision = "fp32" if self.model.width == 4 else "16-bit"
        lines = [
            f"The fullest of {counted(self.plan.world_size, 'rank')}, in {precision} (* is this recipe):",
            f"{'':<8}" + "".join(f"{title:>12}" for title in columns.values()),
        ]
        for label, row in memory.items():
            cells = "".join(f"{'?' if row[key] is None else format_bytes(row[key]):>12}" for key in columns)
            verdict = "" if "fits" not in row else "  fits" if row["fits"] else "  does not fit"
            if row.get("largest_micro_batch"):
                verdict += f"; micro-batch up to {row['largest_micro_batch']:,}"
            lines.append(
                f"{'*' if label == self.plan.recipe.backend.label else ' '} {label:<6}{cells}{verdict}"
            )
        if self.gpu_memory is not None:
            lines.append(f"To fit is to take at most {USABLE_SHARE:.0%} of {format_bytes(self.gpu_memory)}.")
        return lines


def size_job(plan: Plan, gpu_memory: int | None) -> JobSize:
    recipe, host = plan.recipe, torch.device("cpu")
    data, blueprint = open_task(recipe, shapes_only=True)
    feed, steps = open_feed(plan, data, rank=0, device=host)
    shapes = {name: parameter.shape for name, parameter in blueprint.module.named_parameters()}
    options, method = group_options(blueprint.module, recipe.optimizer), choose_method(recipe.optimizer)
    if hasattr(recipe.optimizer, "factory"):
        method = with_measured_state(method)

    precision = recipe.backend.precision
    if precision == "auto" and (gpu_memory is not None or torch.cuda.is_available()):
        precision = "bf16"
    backend = recipe.backend.model_copy(update={"precision": precision, "compile": False})
    objective = Objective(choose_task(recipe.model, blueprint.module), backend, host)
    ends = objective.untied_ends() if backend.blocks is None else []
    resharded = {parameter for embedding in ends[:1] for parameter in embedding.parameters()}
    stays = sum(p.numel() for p in objective.outside_blocks().values() if p not in resharded)
    model = ModelSize(shapes, options, objective.gathered_elements(), stays, method, objective.dtype.itemsize)
    samples = feed.order.samples_seen(steps) if feed.order and steps else None
    activations = _try_activations(objective, data, plan.micro_batch_size)
    return JobSize(plan, model, steps, feed.steps_per_epoch, samples, activations, gpu_memory)


def _try_activations(objective: Objective, data: Data, micro_batch_size: int) -> dict[str, Activations]:
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    try:
        longest = _largest_sample(data)
        estimate = partial(
            estimate_activations, objective, lambda n: data.collate([longest] * n), micro_batch_size
        )
        # The unsharded engines keep fp32 weights, and a pass holds autocast's copies of them.
        unsharded = sharded = estimate(torch.float32)
        if objective.dtype != torch.float32:
            keep_norms_in_fp32(objective.model, torch.device("cpu"))
            sharded = estimate(objective.dtype)
        return {label: unsharded if label in ("ddp", "zero0") else sharded for label in BACKENDS}
    except ShardtrainError:
        raise
    except Exception as error:  # any code that branches on a tensor's value ends here
        reason = str(error).partition("\n")[0]
        log.warning(f"Activations are left out: a pass needs real values ({type(error).__name__}: {reason}).")
        return {}


def _largest_sample(data: Data) -> Any:
    """Of the first few hundred. The largest sample sets the peak, since a batch is padded to it."""
    samples: Iterable[Any]
    if isinstance(data.train, IterableDataset):
        samples = islice(data.train, 256)
    else:
        samples = (data.train[index] for index in range(min(256, len(data.train))))

    def elements(sample: Any) -> int:
        return sum(
            leaf.numel() for leaf in tree_leaves(data.collate([sample])) if isinstance(leaf, torch.Tensor)
        )

    return max(samples, key=elements)
