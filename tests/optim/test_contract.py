"""What the trainer, and anyone's own loop, may rely on in all four optimizers."""

import copy
import inspect
import io
from functools import partial

import numpy as np
import pytest
import torch

from shardtrain.config.schema.optimizer import DeMoConfig, MuonConfig, ShampooConfig, SOAPConfig
from shardtrain.optim import SOAP, DeMo, Muon, Shampoo
from tests.optim.support import ODD_SHAPES, assert_identical, assert_near, random_grads, random_tensors, train

BLOCKS = {"max_preconditioner_dim": 4, "precondition_frequency": 2}
SMALL = {
    Shampoo: {**BLOCKS, "start_preconditioning_step": 2, "eps": 1e-2},
    SOAP: BLOCKS,
    Muon: {"ns_precision": "fp32"},
    DeMo: {"compression_chunk": 5, "compression_topk": 3},
}


@pytest.fixture(params=SMALL, ids=lambda cls: cls.__name__)
def build(request):
    return partial(request.param, weight_decay=0.1, **SMALL[request.param])


def patchy_grads(steps, dtype=torch.float32):
    """Each parameter misses every third gradient, and one has none for the first five steps."""
    return [
        [None if (step + i) % 3 == 0 or (i == 6 and step < 5) else grad for i, grad in enumerate(grads)]
        for step, grads in enumerate(random_grads(ODD_SHAPES, steps, dtype=dtype))
    ]


def state_tensors(optimizer, param):
    return [value for value in optimizer.state[param].values() if torch.is_tensor(value)]


def test_a_tensor_steps_as_it_would_alone_on_just_the_gradients_it_got(build):
    grads = patchy_grads(9)
    together = build(random_tensors(ODD_SHAPES))
    for i, (param, start) in enumerate(zip(train(together, grads), random_tensors(ODD_SHAPES), strict=True)):
        alone = build([start.clone()])
        [expected] = train(alone, [[step[i]] for step in grads if step[i] is not None])
        assert_near(param, expected, 1e-5)
        assert not param.numel() or not torch.equal(param, start)
        assert together.state[param].keys() == alone.state[expected].keys()
        assert together.state[param].get("step") == alone.state[expected].get("step")


def test_a_parameter_without_a_gradient_is_untouched_and_has_no_state(build):
    idle, busy = random_tensors([(9, 7)] * 2)
    optimizer = build([idle, busy])
    train(optimizer, [[None, grad] for [grad] in random_grads([(9, 7)], 3)])
    assert_identical(idle, random_tensors([(9, 7)])[0])
    assert list(optimizer.state_dict()["state"]) == [1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("way", ["load into a new one", "load into a used one", "assign", "deepcopy"])
def test_resuming_is_bit_identical(build, way, dtype):
    grads = patchy_grads(8, dtype)
    unbroken = build(random_tensors(ODD_SHAPES, dtype=dtype))
    weights = [param.clone() for param in train(unbroken, grads[:3])]
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))

    resumed = build(weights)
    if way == "deepcopy":
        resumed = copy.deepcopy(unbroken)
    elif way == "assign":
        resumed.state.update({weights[index]: state for index, state in saved["state"].items()})
    else:
        if way == "load into a used one":
            train(resumed, grads)
            torch._foreach_copy_(weights, unbroken.param_groups[0]["params"])
        resumed.load_state_dict(saved)

    assert_identical(train(resumed, grads[3:]), train(unbroken, grads[3:]))
    assert_identical(resumed.state_dict()["state"], unbroken.state_dict()["state"])


def test_state_assigned_in_the_middle_of_a_run_is_adopted(build):
    grads = random_grads([(9, 7)], 6)
    donor, taker = build(random_tensors([(9, 7)])), build(random_tensors([(9, 7)], seed=5))
    [source], [target] = train(donor, grads[:3]), train(taker, grads[:1])
    taker.state[target] = copy.deepcopy(donor.state[source])
    target.copy_(source)
    assert_identical(train(taker, grads[3:]), train(donor, grads[3:]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradients_meet_fp32_state_also_after_a_resume(build, dtype):
    grads = random_grads([(6, 5), (6,)], 4, dtype=dtype)
    first, exact = build(random_tensors([(6, 5), (6,)], dtype=dtype)), build(random_tensors([(6, 5), (6,)]))
    resumed = build(train(first, grads[:2]))
    resumed.load_state_dict(first.state_dict())
    assert_identical(resumed.state_dict()["state"], first.state_dict()["state"])

    train(resumed, grads[2:])
    train(exact, [[grad.float() for grad in step] for step in grads])
    assert_identical(resumed.state_dict()["state"], exact.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_is_flat_and_has_the_predicted_size(build, dtype):
    optimizer = build(random_tensors(ODD_SHAPES, dtype=dtype))
    for param in train(optimizer, random_grads(ODD_SHAPES, 1, dtype=dtype)):
        tensors = state_tensors(optimizer, param)
        assert sum(map(torch.numel, tensors)) == optimizer.state_elements(param.shape, optimizer.defaults)
        assert all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in tensors)
        assert all(isinstance(value, torch.Tensor | int) for value in optimizer.state[param].values())


@pytest.mark.parametrize(
    ("cls", "options", "shape", "rows"),
    [
        *[
            (cls, SMALL[cls] | {"max_preconditioner_dim": side}, shape, max(side, 2))
            for cls in (Shampoo, SOAP)
            for side, shape in [(4, (13,)), (4, (13, 2)), (4, (14, 1, 9)), (6, (19, 3, 2, 2)), (1, (5, 2))]
        ],
        (Muon, {}, (5,), 1),
        (Muon, {"use_muon": False}, (5, 3), 1),
    ],
)
def test_pieces_of_independent_rows_step_like_the_whole(cls, options, shape, rows):
    def in_pieces(tensor):
        return tensor.tensor_split(list(range(rows, shape[0] - rows + 1, rows)))

    grads = random_grads([shape], 5)
    whole = cls(random_tensors([shape]), **options)
    assert cls.independent_rows(shape, whole.defaults) == rows
    pieces = train(cls(in_pieces(*random_tensors([shape])), **options), [in_pieces(*step) for step in grads])
    assert len(pieces) > 1
    assert_near(torch.cat(pieces), *train(whole, grads), 1e-5)


@pytest.mark.parametrize(
    ("cls", "shape"), [(Shampoo, (7, 9)), (SOAP, ()), (Muon, (64, 9)), (Muon, ()), (DeMo, (64, 9))]
)
def test_some_tensors_cannot_be_cut(cls, shape):
    assert cls.independent_rows(shape, SMALL[cls]) is None


def test_groups_override_any_option_and_may_be_empty(build):
    other = SMALL[build.func] | {"lr": 0.1, "weight_decay": 0.3}
    shapes, grads = [(9, 7)] * 2, random_grads([(9, 7)] * 2, 4)
    first, second = random_tensors(shapes)
    train(build.func([{"params": []}, {"params": [first]}, {"params": [second], **other}]), grads)

    expected = random_tensors(shapes)
    train(build.func(expected[:1]), [step[:1] for step in grads])
    train(build.func(expected[1:], **other), [step[1:] for step in grads])
    assert_identical([first, second], expected)


def test_the_learning_rate_is_read_at_every_step(build):
    optimizer, grads = build(random_tensors([(9, 7)])), random_grads([(9, 7)], 4)
    before = train(optimizer, grads[:3])[0].clone()
    optimizer.param_groups[0]["lr"] = 0.0
    assert_identical(*train(optimizer, grads[3:]), before)


def test_views_and_channels_last_are_stepped_in_place(build):
    shapes = [(9, 7), (9, 7), (5, 3, 2, 2)]
    flat, transposed, convolution = random_tensors(shapes)
    buffer = torch.cat([torch.ones(3), flat.flatten(), torch.ones(3)])
    last = torch.channels_last
    views = [buffer[3:-3].view(9, 7), transposed.T.contiguous().T, convolution.to(memory_format=last)]
    grads = random_grads(shapes, 4)
    train(
        build(views), [[torch.empty_like(v).copy_(g) for v, g in zip(views, s, strict=True)] for s in grads]
    )
    assert_near(views, train(build(random_tensors(shapes)), grads))
    assert_identical(torch.cat([buffer[:3], buffer[-3:]]), torch.ones(6))


def test_gradients_are_not_modified(build):
    grads = random_grads(ODD_SHAPES, 3)
    train(build(random_tensors(ODD_SHAPES)), grads)
    assert_identical(grads, random_grads(ODD_SHAPES, 3))


@pytest.mark.filterwarnings("error")
def test_zero_gradients_only_decay(build):
    optimizer = build(random_tensors([(9, 7), (4, 4)]))
    decay = (1 - optimizer.defaults["lr"] * 0.1) ** 5
    params = train(optimizer, [[torch.zeros(9, 7), torch.zeros(4, 4)]] * 5)
    assert_near(params, [weight * decay for weight in random_tensors([(9, 7), (4, 4)])])


def test_a_closure_runs_with_autograd_and_its_loss_is_returned(build):
    weight = torch.ones(4, 3, requires_grad=True)

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert build([weight]).step(closure) == 12
    assert (weight < 1).all()


def test_sparse_gradients_and_complex_parameters_are_refused(build):
    with pytest.raises(ValueError, match="dense gradients"):
        train(build([torch.ones(3, 3)]), [[torch.eye(3).to_sparse()]])
    with pytest.raises(ValueError, match="complex64"):
        build([torch.ones(3, 3, dtype=torch.complex64)])


@pytest.mark.parametrize(
    ("cls", "change"),
    [
        (Shampoo, {"max_preconditioner_dim": 5}),
        (Shampoo, {"grafting": "sgd"}),
        (SOAP, {"max_preconditioner_dim": 5}),
        (Muon, {"use_muon": False}),
        (DeMo, {"compression_chunk": 9}),
    ],
)
def test_state_that_no_longer_fits_the_options_is_refused(cls, change):
    optimizer, grads = cls(random_tensors([(9, 7)]), **SMALL[cls]), random_grads([(9, 7)], 1)
    train(optimizer, grads)
    optimizer.param_groups[0].update(change)
    with pytest.raises(ValueError, match="made with other options"):
        train(optimizer, grads)


@pytest.mark.parametrize(
    ("cls", "key", "value"),
    [
        (Shampoo, "lr", -1),
        (Shampoo, "lr", "1e-3"),
        (Shampoo, "betas", (1.0, 0.9)),
        (Shampoo, "betas", 0.9),
        (Shampoo, "eps", 0),
        (Shampoo, "grafting", "rmsprop"),
        (Shampoo, "start_preconditioning_step", 0),
        (SOAP, "betas", (0.9, 1.0)),
        (SOAP, "precondition_frequency", 2.5),
        (SOAP, "weight_decay", float("nan")),
        (Muon, "ns_steps", 100),
        (Muon, "ns_precision", "fp16"),
        (Muon, "adamw_lr_ratio", -0.1),
        (DeMo, "compression_chunk", 257),
        (DeMo, "compression_topk", True),
        (DeMo, "compression_decay", 1.1),
    ],
)
def test_a_bad_option_is_refused_by_name_also_in_a_group(cls, key, value):
    with pytest.raises(ValueError, match=f"{key} must be"):
        cls([torch.ones(2, 2)], **{key: value})
    optimizer = cls([torch.ones(2, 2)])
    with pytest.raises(ValueError, match=f"{key} must be"):
        optimizer.add_param_group({"params": [torch.ones(2, 2)], key: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("cls", "config"), [(Shampoo, ShampooConfig), (SOAP, SOAPConfig), (Muon, MuonConfig), (DeMo, DeMoConfig)]
)
def test_the_class_has_the_recipes_options_and_defaults(cls, config):
    defaults = cls([torch.ones(2, 2)]).defaults
    as_in_torch = {"ns_precision": "bf16"} if cls is Muon else {}
    assert defaults == config().options() | as_in_torch
    assert defaults.keys() == inspect.signature(cls).parameters.keys() - {"params", "process_group"}
    assert cls.schema is config


def test_numpys_numbers_are_options_too():
    group = SOAP([torch.ones(2, 2)], np.float32(0.5), precondition_frequency=np.int64(3)).param_groups[0]
    assert (group["lr"], group["precondition_frequency"]) == (0.5, 3)
