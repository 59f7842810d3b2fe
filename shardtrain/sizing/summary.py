"""The estimates for every backend, as JSON and as a table."""

from collections import Counter
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from shardtrain.backends.variants import on_backend
from shardtrain.config.plan import Plan, aligned
from shardtrain.config.problems import counted
from shardtrain.config.schema.backend import BACKENDS
from shardtrain.sizing.activations import Activations
from shardtrain.sizing.choice.preview import Preview
from shardtrain.sizing.devices import USABLE_SHARE
from shardtrain.sizing.footprint import footprint
from shardtrain.sizing.model_size import ModelSize
from shardtrain.sizing.outer_step import sync_payload, with_outer_step
from shardtrain.sizing.traffic import demo_payload
from shardtrain.terminal import format_bytes
from shardtrain.training.reporter import describe_parameters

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
    tokens: int | None
    ragged: bool  # whether there may be fewer tokens than that
    activations: dict[bool, Activations]  # by whether the backend is sharded; empty where unknown
    gpu_memory: int | None
    choice: Preview | None  # for that memory

    def as_json(self) -> dict[str, Any]:
        known = {
            "parameters": self.model.elements,
            "trainable_parameters": self.model.trainable,
            "frozen_model_parameters": self.model.frozen.elements or None,
            "steps": self.steps,
            "steps_per_epoch": self.steps_per_epoch,
            "tokens": self.tokens,
            "sync_bytes": self._payload() if self.plan.local_gradients else None,
            "memory": {label: memory for label in BACKENDS if (memory := self._memory(label))},
        }
        chosen = self.choice.as_json() if self.choice else {}
        return {key: value for key, value in known.items() if value is not None} | chosen

    def lines(self) -> list[str]:
        facts, model = self.as_json(), self.model
        rows = [("parameters", describe_parameters(model.shapes, model.options, model.method.name))]
        if model.frozen.elements:
            role = "teacher" if self.plan.recipe.task.teacher else "reference"
            rows.append((role, f"{model.frozen.elements:,} more, frozen and counted among the weights"))
        groups = Counter[str]()
        for name, own in model.options.items():
            groups[", ".join(f"{key} {value}" for key, value in own.items())] += prod(model.shapes[name])
        rows += [
            ("group", f"{elements:,} with {own or 'the optimizer section as it is'}")
            for own, elements in groups.items()
        ]
        epoch = f" (an epoch has {self.steps_per_epoch:,})" if self.steps_per_epoch else ""
        rows.append(("steps", f"{self.steps:,}{epoch}" if self.steps else "until the stream ends"))
        if self.tokens:
            rows.append(("tokens", f"{'at most ' if self.ragged else ''}{self.tokens:,}"))
        if "sync_bytes" in facts:
            method, period = ("DiLoCo", "sync") if self.plan.recipe.sync.name else ("DeMo", "step")
            rows.append((method, f"a replica's payload is {format_bytes(facts['sync_bytes'])} a {period}"))
        chosen = ["", *self.choice.lines()] if self.choice else []
        return [*aligned(rows), "", *self._table(facts["memory"]), *chosen]

    def _payload(self) -> int:
        model, plan = self.model, self.plan
        return sync_payload(model, plan) if plan.recipe.sync.name else demo_payload(model, plan.dims)

    def _memory(self, label: str) -> dict[str, Any] | None:
        if self.model.parts and label != self.plan.recipe.backend.label:
            return None
        plan = on_backend(self.plan, label)
        if (held := footprint(self.model, plan.recipe.backend, plan.dims, plan.grad_accum_steps)) is None:
            return None
        held = with_outer_step(held, self.model, plan)
        line = self.activations.get(plan.recipe.backend.is_sharded)
        activations = line.at(self.plan.micro_batch_size) if line else None
        memory: dict[str, Any] = {key: size for key, size in asdict(held).items() if key != "in_update"} | {
            "activations": activations,
            "sent": held.sent + (line.sent * plan.grad_accum_steps if line else 0),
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
            f"{'':<8}" + "".join(f"{heading:>12}" for heading in columns.values()),
        ]
        for label in BACKENDS:
            title = f"{'*' if label == self.plan.recipe.backend.label else ' '} {label:<6}"
            if (row := memory.get(label)) is None:
                why = "cannot split tensors or experts" if self.model.parts else "has no estimate"
                lines.append(f"{title}  {why}")
                continue
            cells = "".join(f"{'?' if row[key] is None else format_bytes(row[key]):>12}" for key in columns)
            verdict = "" if "fits" not in row else "  fits" if row["fits"] else "  does not fit"
            if row.get("largest_micro_batch"):
                verdict += f"; micro-batch up to {row['largest_micro_batch']:,}"
            lines.append(f"{title}{cells}{verdict}")
        if self.gpu_memory is not None:
            lines.append(f"To fit is to take at most {USABLE_SHARE:.0%} of {format_bytes(self.gpu_memory)}.")
        return lines
