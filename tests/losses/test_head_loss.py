"""The chunked head and loss against torch's own, on whole logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.losses import cross_entropy
from shardtrain.losses import head_loss as chunks
from shardtrain.losses.chunks import chunk_loss
from shardtrain.losses.deferred_head import DeferredHead
from shardtrain.losses.head_loss import head_loss
from shardtrain.losses.logits import Logits, Squash


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 0)


def inputs(bias=True):
    draw = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=draw).requires_grad_() for shape in ((37, 6), (11, 6), (11,))]
    targets = torch.randint(11, (37,), generator=draw)
    targets[5:19] = -100  # all of one chunk
    return tensors[0], tensors[1], tensors[2] if bias else None, targets


def gradients(total, tensors):
    return torch.autograd.grad(0.3 * total, [x for x in tensors if x is not None and x.requires_grad])


@pytest.mark.parametrize(
    ("squash", "plainly", "bias"),
    [
        (Squash(), lambda z: z, False),
        (Squash(0.25), lambda z: z / 4, True),
        (Squash(0.5, 2.0), lambda z: 2 * (z / 2).tanh(), True),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_has_torchs_value_and_gradients(squash, plainly, bias, frozen):
    *tensors, targets = inputs(bias)
    tensors[1].requires_grad_(not frozen)
    ours, _ = head_loss(Logits(*tensors, squash), targets)
    theirs = F.cross_entropy(plainly(F.linear(*tensors)), targets, reduction="sum")
    assert "Chunked" in ours.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(ours, tensors), gradients(theirs, tensors))
    with torch.no_grad():
        torch.testing.assert_close(head_loss(Logits(*tensors, squash), targets)[0], theirs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_in_16_bits_it_rounds_as_autocast_does(dtype, tolerance):
    *tensors, targets = inputs()
    with torch.autocast("cpu", dtype):
        ours, _ = head_loss(Logits(*tensors), targets)
        theirs = F.cross_entropy(F.linear(*tensors).float(), targets, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    for one, other in zip(gradients(ours, tensors), gradients(theirs, tensors), strict=True):
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("path", ["chunks", "fp16 chunks", "logits"])
def test_the_z_loss_is_palms(path, monkeypatch):
    monkeypatch.setitem(cross_entropy.LOGITS_IN_A_CHUNK, "cpu", 100)
    *tensors, targets = inputs()
    logits = 2 * (F.linear(*tensors) / 2).tanh()
    z_loss = 0.3 * logits[targets >= 0].exp().sum(1).log().square().sum()
    theirs = F.cross_entropy(logits, targets, reduction="sum") + z_loss
    with torch.autocast("cpu", torch.float16, enabled=path == "fp16 chunks"):
        if path == "logits":
            ours = cross_entropy.loss_of_logits(Squash(0.5, 2.0)(F.linear(*tensors)), targets, 0.3)
        else:
            ours = head_loss(Logits(*tensors, Squash(0.5, 2.0)), targets, z_loss=0.3)
    close = {"atol": 3e-3, "rtol": 3e-3} if path == "fp16 chunks" else {}
    torch.testing.assert_close(ours, (theirs, z_loss), **close)
    torch.testing.assert_close(gradients(ours[0], tensors), gradients(theirs, tensors), **close)


@pytest.mark.slow
def test_compiles_to_one_graph_and_ignores_the_padding_of_the_vocabulary():
    hidden, weight, bias, targets = (x.detach() for x in inputs())
    squash, scale = Squash(0.5, 2.0), torch.full((1, 37), 0.3)
    total, grad = chunk_loss(Logits(hidden, weight, bias, squash), targets, scale, 0.1)
    padded = (
        Logits(hidden, F.pad(weight, (0, 0, 0, 5)), F.pad(bias, (0, 5)), squash),
        targets,
        scale,
        0.1,
        None,
        5,
    )
    for kernel in (chunk_loss, torch.compile(chunk_loss, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(kernel(*padded), (total, F.pad(grad, (0, 5))))


def written_to(logits):
    logits[..., 0] = -9.0
    return logits * 2


@pytest.mark.parametrize(
    ("tail", "stays_deferred"),
    [
        (lambda z: (z.float() * 3).contiguous(), True),
        (lambda z: torch.tanh(z / 30.0) * 30.0, True),
        (lambda z: 2 * F.tanh(z / 2), True),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: z * torch.arange(5.0), False),
        (lambda z: torch.ones(5) + z / 2, False),
        (lambda z: z[..., :4], False),
        (written_to, False),
    ],
)
def test_whatever_a_model_does_to_its_logits_is_done(tail, stays_deferred):
    model, hidden = nn.Sequential(), torch.randn(2, 3, 4)
    model.head = nn.Linear(4, 5)
    expected = tail(model.head(hidden))
    with DeferredHead(model, model.head).standing_in():
        logits = tail(model.head(hidden))
    assert isinstance(logits, torch.Tensor) != stays_deferred
    torch.testing.assert_close(logits.real if stays_deferred else logits, expected)
