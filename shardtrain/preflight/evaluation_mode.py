"""A check before training: does `model.eval()` leave the weights alone?

A layer that folds an adapter into its weight would write to a copy, to a shard or to 16 bits, by the backend.
"""

from dataclasses import replace

import torch

from shardtrain.hf.traits import has_own_modes
from shardtrain.preflight.fork import in_a_fork
from shardtrain.preflight.harness import Finding
from shardtrain.preflight.stand_in import stand_in
from shardtrain.weights.blueprint import Blueprint


def check_evaluation_mode(blueprint: Blueprint) -> Finding:
    if not (has_own_modes(blueprint.module) and (written := in_a_fork(_written_by_eval, blueprint))):
        return Finding()
    return Finding(
        f"model: its eval() writes to the parameter {written[0]}, so each evaluation would change what is "
        "trained and saved. Leave the weights alone there, as loralib does with merge_weights=False."
    )


def _written_by_eval(blueprint: Blueprint) -> list[str]:
    zeros = replace(blueprint, weights=lambda _, start, stop: torch.zeros(stop - start), frozen=None)
    model = stand_in(zeros, torch.device("cpu"), seed=0, in_place=True).module  # which makes noise of them

    def checksums() -> dict[str, float]:
        return {name: parameter.detach().norm().item() for name, parameter in model.named_parameters()}

    before = checksums()
    model.eval()
    return [name for name, now in checksums().items() if now != before.get(name, now)]
