"""bf16 passes on an engine with fp32 weights: which types they compute in, and what they come to."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.tasks.inferred import Inferred
from tests.hf.test_architectures import ARCHITECTURES, CPU, SAMPLES, batch_of, build, gradients

pytestmark = pytest.mark.slow

BATCH = batch_of([[ids] for ids in SAMPLES])


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.name(), args))
        return operator(*args, **kwargs or {})

    def arguments_of(self, name):
        return [args for called, args in self.calls if called == name]


def objective_of(model, **backend):
    return Objective(Inferred(copy.deepcopy(model)), BackendConfig(**backend), CPU)


def one_pass(objective):
    total, _ = objective(objective.task.to_device(BATCH, CPU), len(SAMPLES), 1.0)
    return torch.cat([grad.flatten() for grad in gradients(total, objective.model).values()])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_stream_and_the_experts_are_16_bit_and_the_gradients_right(name):
    model, stream = build(name, initializer_range=0.02), set()
    objective = objective_of(model, precision="bf16", activation_checkpointing="selective")
    for block in objective.blocks:
        block.register_forward_pre_hook(lambda _, inputs: stream.add(inputs[0].dtype))
    objective.copies.make()
    with Operators() as operators:
        ours = one_pass(objective)
    exact = one_pass(objective_of(model, precision="fp32"))
    assert stream == {torch.bfloat16} or name == "mamba"  # which keeps its own in fp32
    assert {args[1].dtype for args in operators.arguments_of("aten::_grouped_mm")} <= {torch.bfloat16}
    rounded = one_pass(objective_of(model.bfloat16(), name="fsdp", precision="bf16"))
    assert (ours - exact).norm() < max(0.03 * exact.norm(), 1.5 * (rounded - exact).norm())


def test_with_the_copies_a_pass_casts_no_layers_weight_and_comes_to_the_same():
    objective = objective_of(build("qwen3_moe"), precision="bf16")
    weights = {p.data_ptr(): name for name, p in objective.model.named_parameters() if p.ndim > 1}

    def cast_in_a_pass():
        with Operators() as operators:
            result = one_pass(objective)
        cast = (weights.get(args[0].data_ptr()) for args in operators.arguments_of("aten::_to_copy"))
        return result, {name.split(".")[-2] for name in cast if name}

    without, cast_without = cast_in_a_pass()
    objective.copies.make()
    with_copies, cast_with = cast_in_a_pass()
    assert {"q_proj", "experts"} < cast_without
    assert cast_with == {"gate", "lm_head"}  # the router is small, and so is a head that is not chunked
    assert torch.equal(with_copies, without)


@pytest.mark.parametrize("backend", [{"activation_checkpointing": True}, {"offload": "optimizer"}])
def test_a_recipe_that_saves_memory_keeps_no_copies(backend):
    assert objective_of(build("llama"), precision="bf16", **backend).copies.elements == 0
