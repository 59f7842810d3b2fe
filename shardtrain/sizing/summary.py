"""What `check-config --deep` says of a job, as JSON and as lines."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import Any

from shardtrain.config.plan import Plan, aligned
from shardtrain.sizing.choice.preview import ChoicePreview
from shardtrain.sizing.model_size import ModelSize
from shardtrain.sizing.outer_step import sync_payload
from shardtrain.sizing.table import Row, table_lines
from shardtrain.sizing.traffic import demo_payload
from shardtrain.terminal import format_bytes
from shardtrain.training.reporter import describe_parameters


@dataclass(frozen=True)
class JobSize:
    plan: Plan
    model: ModelSize
    steps: int | None
    steps_per_epoch: int | None
    tokens: int | None
    ragged: bool  # whether there may be fewer tokens than that
    memory: dict[str, Row]  # by backend
    gpu_memory: int | None
    choice: ChoicePreview | None  # for that memory

    def as_json(self) -> dict[str, Any]:
        known = {
            "parameters": self.model.elements,
            "trainable_parameters": self.model.trainable,
            "frozen_model_parameters": self.model.frozen.elements or None,
            "quantized_parameters": self.model.in_four_bits or None,
            "steps": self.steps,
            "steps_per_epoch": self.steps_per_epoch,
            "tokens": self.tokens,
            "sync_bytes": self._payload() if self.plan.local_gradients else None,
            "memory": self.memory,
        }
        chosen = self.choice.as_json() if self.choice else {}
        return {key: value for key, value in known.items() if value is not None} | chosen

    def lines(self) -> list[str]:
        facts, model = self.as_json(), self.model
        rows = [("parameters", describe_parameters(model.shapes, model.options, model.method.name))]
        if model.in_four_bits:
            rows.append(("quantized", f"{model.in_four_bits:,} of them, in 4 bits"))
        if model.frozen.elements:
            role = "teacher" if self.plan.recipe.task.teacher else "reference"
            rows.append((role, f"{model.frozen.elements:,} more, frozen and counted among the weights"))
        if model.reward_models:
            rows.append(
                ("rewards", f"{format_bytes(model.reward_models)} of models, counted among the weights")
            )
        groups = Counter[str]()
        for name, own in model.options.items():
            shown = {key: f"for {' and '.join(v)}" if key == "schedules" else v for key, v in own.items()}
            groups[", ".join(f"{key} {value}" for key, value in shown.items())] += prod(model.shapes[name])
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
        return [*aligned(rows), "", *table_lines(self.memory, self.plan, model, self.gpu_memory), *chosen]

    def _payload(self) -> int:
        model, plan = self.model, self.plan
        return sync_payload(model, plan) if plan.recipe.sync.name else demo_payload(model, plan.dims)
