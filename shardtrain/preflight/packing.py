"""Whether a model reads restarting positions as the boundary between two samples. Not every one does."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from shardtrain.backends.base import Backend
from shardtrain.hf.traits import runs_transformers_code, without_peft
from shardtrain.losses.logits import IGNORED
from shardtrain.preflight.harness import Finding

RunPass = Callable[[dict[str, Tensor]], object]

# Not the first ids of a vocabulary, which some models take for padding.
_FIRST, _SECOND = [5, 6, 7], [6, 5]


def check_packing(backend: Backend, is_resumed: bool, key: str = "data.pack") -> Finding:
    """`key` is the one that puts several sequences into a row."""
    task = backend.objective.task
    named = "this model" if task.is_trained else "the teacher"

    def run_pass(batch: dict[str, Tensor]) -> None:
        backend.train_pass(task.to_device(batch, backend.mesh.world.device), 1, 1.0, last=True)
        backend.gradients()
        backend.commit()  # as after a step that is skipped

    finding = try_packing(task.model, run_pass, named, key)
    if finding.problem and (finding.is_certain or not is_resumed):  # or an earlier release let this run begin
        return Finding(f"{finding.problem} Set {key}: false.")
    return finding


def try_packing(
    model: nn.Module, run_pass: RunPass, named: str = "this model", key: str = "data.pack"
) -> Finding:
    """Exact: without a leak, a sample's loss has a gradient of zero for its neighbour's embeddings.

    `run_pass` goes forward and backward. A packed sample must also get the positions that it has alone.
    """
    part, parts = ("chat", "packed chats") if key == "data.pack" else ("document", "documents")
    positions = torch.tensor([[*range(len(_FIRST)), *range(len(_SECOND))]])
    packed, has_gradient = _embed(model, run_pass, _FIRST + _SECOND, position_ids=positions)
    if any(tokens[: len(_FIRST)].any() for tokens in has_gradient):
        return Finding(f"{key}: {named} lets {parts} attend to each other.")
    # Left to itself, a model of transformers may count from elsewhere than 0. Others may need the argument.
    told = (
        {} if runs_transformers_code(without_peft(model)) else {"position_ids": positions[:, len(_FIRST) :]}
    )
    alone, _ = _embed(model, run_pass, _SECOND, **told)
    if any(not torch.equal(packed[layer][len(_FIRST) :], alone[layer]) for layer in packed.keys() & alone):
        return Finding(
            f"{key}: {named} does not count a packed {part}'s positions as it does those of a {part} alone."
        )
    # Only the last token has a loss. If that does not reach the one before it, it could reach no neighbour.
    if not any(tokens[len(_FIRST)] for tokens in has_gradient):
        return Finding(f"{key}: whether {named} keeps {parts} apart could not be checked.", is_certain=False)
    return Finding()


def _embed(
    model: nn.Module, run_pass: RunPass, ids: list[int], **fields: Tensor
) -> tuple[dict[nn.Module, Tensor], list[Tensor]]:
    """What each embedding returns for one row, and which of its tokens the last one's loss depends on."""
    embedding = getattr(model, "get_input_embeddings", lambda: None)()
    vocabulary = getattr(embedding, "num_embeddings", max(ids) + 1)
    ids, last = [token % vocabulary for token in ids], len(ids) - 1
    batch = {
        "input_ids": torch.tensor([ids]),
        "targets": torch.tensor([[IGNORED] * last + ids[:1]]),
        "scored": torch.tensor([last]),
    }
    outputs: dict[nn.Module, Tensor] = {}
    has_gradient: list[Tensor] = []

    def watch(layer: nn.Module, _inputs: object, embedded: object) -> Tensor | None:
        if not isinstance(embedded, Tensor) or embedded.shape[:-1] not in ((1, len(ids)), (len(ids),)):
            return None
        outputs[layer] = embedded.detach().flatten(0, -2).clone()
        nothing = torch.zeros_like(embedded, requires_grad=True)  # the embedding itself may be frozen
        nothing.register_hook(lambda grad: has_gradient.append(grad.flatten(0, -2).nan_to_num().any(-1)))
        return embedded + nothing

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(watch))
        run_pass(batch | fields)
    return outputs, has_gradient
