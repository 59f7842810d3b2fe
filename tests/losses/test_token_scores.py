"""The chunked per-token scores beside whole logits."""

import pytest
import torch
import torch.nn.functional as F

from shardtrain.config.schema.task import TaskConfig
from shardtrain.losses import head_loss, token_scores
from shardtrain.losses.logits import Logits, Squash, Teacher
from shardtrain.tasks.distill import Distill
from shardtrain.tasks.dpo import DPO
from shardtrain.tasks.reference_model import Frozen
from shardtrain.weights.blueprint import Blueprint, sliced
from tests.losses.test_whole_logits import TOKENS, VOCABULARY, Largest, build


@pytest.mark.parametrize("squash", [Squash(), Squash(0.5), Squash(0.3, 4.0)])
@pytest.mark.parametrize("teachers_vocabulary", [None, 37, 30, 45])
def test_scores_and_gradients_are_those_of_whole_logits(monkeypatch, squash, teachers_vocabulary):
    for module in (head_loss, token_scores):
        monkeypatch.setattr(module, "FEW_LOGITS", 100)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((27, 5), (37, 5), (37,))]
    targets = torch.randint(37, (27,)).index_fill(0, torch.tensor([3, 26]), -100)
    logits, teacher = squash(F.linear(*inputs)), None
    expected = [F.cross_entropy(logits, targets, reduction="none")]
    if teachers_vocabulary:
        hidden, weight, shared = (
            torch.randn(27, 7),
            torch.randn(teachers_vocabulary, 7),
            min(37, teachers_vocabulary),
        )
        teacher = Teacher(Logits(hidden, weight), temperature=2.0)
        wanted = (hidden @ weight[:shared].T / 2).softmax(-1)
        gaps = wanted.log() - (logits / 2).log_softmax(-1)[:, :shared]
        expected.append((wanted * gaps).sum(-1) * (targets != -100))

    scores = token_scores.token_scores(Logits(*inputs, squash), targets, teacher)
    assert "Chunked" in scores.grad_fn.name()
    weights = torch.randn(scores.shape)
    ours, theirs = ((x, torch.autograd.grad(x, inputs, weights)) for x in (scores, torch.stack(expected)))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["gpt", "llama", "gemma2"])
@pytest.mark.parametrize("distils", [False, True])
def test_neither_model_makes_more_than_an_eighth_of_its_logits_at_once(name, distils):
    model, other = build(name), build(name).requires_grad_(False)
    frozen = Frozen(Blueprint(other, sliced(other.get_parameter)))
    task = Distill(model, frozen, TaskConfig()) if distils else DPO(model, frozen, beta=0.1)
    for each in (task, frozen):
        each.tune(torch.device("cpu"), lambda function: function)
    ids = torch.randint(VOCABULARY, (4, TOKENS // 4))
    with Largest() as largest:
        task.loss({"input_ids": ids, "targets": ids}, 4).total.backward()
    assert largest.elements <= VOCABULARY * TOKENS // 8
