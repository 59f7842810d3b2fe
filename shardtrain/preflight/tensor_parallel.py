"""Whether a user's model still computes the same when it is split. A wrong plan seldom raises an error."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from shardtrain.config.schema.backend import BackendConfig
from shardtrain.data.sources import Data
from shardtrain.distributed.mesh import Mesh
from shardtrain.errors import UserError
from shardtrain.parallel.plan import PARTIAL, PLAN_KEY, SplitPlan, plan_split
from shardtrain.parallel.tensor_parallel import split_layers
from shardtrain.preflight.harness import Finding, agreed, is_large
from shardtrain.seeds import seed_host
from shardtrain.tasks.base import Task
from shardtrain.weights.blueprint import Blueprint, assign

SAMPLES = 2
TOLERANCE = 1e-2  # a wrong plan is off by about 1, and rounding by 1e-6

_ADVICE = (
    "Between a colwise layer and its rowwise one, a rank has only some of the features: take the number of "
    "heads from the tensor's size, and mix no features there. colwise_gather_output and rowwise_split_input "
    "always work, if only the layer reads its weight."
)


def check_split_tensors(
    task: Task, blueprint: Blueprint, data: Data, config: BackendConfig, mesh: Mesh
) -> Finding:
    """Runs a copy of the model whole and then split, on the host and in fp32. All ranks must ask together."""
    plan_split(task.model, config)  # its refusals say more
    trial = None
    if not is_large(task.model) and not isinstance(data.train, IterableDataset):  # reading might use it up
        with suppress(Exception):  # it may need a GPU. If it is broken, real passes will say how
            trial = _Trial(task, blueprint, data)
    key = PLAN_KEY if config.tensor_parallel_plan else "backend.tensor_parallel"
    unchecked = f"{key}: whether the split model is the same could not be checked. Run `verify`."
    finding = agreed(Finding(None if trial else unchecked, is_certain=False), mesh.world.everyone)
    if trial is None or finding.problem:
        return finding
    problem = trial.problem(config, mesh)
    return agreed(Finding(problem and f"{key}: {problem}"), mesh.world.everyone)


class _Trial:
    def __init__(self, task: Task, blueprint: Blueprint, data: Data) -> None:
        self._task = copy.deepcopy(task)
        self._model = self._task.model.eval()
        seed_host(0)
        for name, parameter in self._model.named_parameters():
            weight = blueprint.read_weight(name)
            is_constant = weight.min() == weight.max()  # a layer that starts at zero hides those before it
            assign(parameter, weight + 0.1 * torch.randn_like(weight) if is_constant else weight.clone())
        self._samples = min(SAMPLES, len(data.train))
        self._batch = data.collate([data.train[index] for index in range(self._samples)])
        self._total, self._grads = self._run()

    def problem(self, config: BackendConfig, mesh: Mesh) -> str | None:
        plan = plan_split(self._model, config.model_copy(update={"expert_parallel": 1}))
        split_layers(plan.layers.values(), mesh.tp)
        for name, cut in plan.cuts.items():
            parameter = self._model.get_parameter(name)
            parameter.data = cut.part(parameter.data, mesh.tp.index).contiguous()
        try:
            total, grads = self._run()
        except (RuntimeError, AssertionError, ValueError, IndexError, UserError) as error:
            return f"the model fails when it is split: {str(error).rstrip('.')}. {_ADVICE}"
        wrong = self._wrong_gradients(grads, plan, mesh)
        if abs(total - self._total) > TOLERANCE**2 * abs(self._total) or not all(wrong.values()):
            return f"the model computes something else when it is split. {_ADVICE}"
        if wrong:
            modules = ", ".join(list(dict.fromkeys(name.rpartition(".")[0] or name for name in wrong))[:3])
            return f"each rank gets only a part of the gradient of {modules}. Give that the style {PARTIAL}."
        return None

    def _wrong_gradients(self, grads: dict[str, Tensor], plan: SplitPlan, mesh: Mesh) -> dict[str, bool]:
        """For each, whether its sum over the ranks would be right."""
        noise = TOLERANCE**2 * max((grad.norm() for grad in self._grads.values()), default=0.0) / 10
        wrong = {}
        for name, expected in self._grads.items():
            grad = total = grads[name]
            if cut := plan.cuts.get(name):
                expected = cut.part(expected, mesh.tp.index)
            else:
                total = mesh.tp.sum_(grad.clone(memory_format=torch.contiguous_format))
            allowed = TOLERANCE * expected.norm() + noise
            if ((total if name in plan.partial else grad) - expected).norm() > allowed:
                wrong[name] = bool((total - expected).norm() <= allowed)
        return wrong

    def _run(self) -> tuple[float, dict[str, Tensor]]:
        seed_host(0)
        batch: Any = self._task.to_device(copy.deepcopy(self._batch), torch.device("cpu"))
        total = self._task.loss(batch, self._samples).total
        total.backward()
        trainable = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trainable.items()}
        self._model.zero_grad()
        return total.item(), grads
