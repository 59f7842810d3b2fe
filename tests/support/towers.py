"""User code with a loss over the whole batch, and a plain loop for it."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, default_collate

from tests.support.oracle import in_batches, train
from tests.support.tasks import Mixer, rank


class Towers(nn.Module):
    """With a learned temperature, and a head whose rows the loss does not read."""

    def __init__(self, dropout=0.0, stateful=False):
        super().__init__()
        self.left, self.right, self.unread = nn.Linear(5, 7), nn.Linear(3, 7), nn.Linear(7, 2)
        self.blocks = nn.ModuleList(Mixer(dropout) for _ in range(2))
        self.norm = nn.BatchNorm1d(7) if stateful else nn.Identity()
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, left, right):
        left = self.norm(
            self.left(left)[..., None].expand(-1, -1, 2) * torch.tensor([1.0, 2], device=left.device)
        )
        left = left[..., 0]
        for block in self.blocks:
            left = block(left)
        return left, self.right(right)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(pairs("train"))


def pairs(split, streamed=False):
    """25 in batches of 11 leave a short one of 3, and the 13 held-out ones make two runs."""
    if streamed and split == "train":
        return Stream()
    values = torch.randn(
        25 if split == "train" else 13, 8, generator=torch.Generator().manual_seed(len(split))
    )
    return [{"left": row[:5], "right": row[5:], "group": index % 9} for index, row in enumerate(values)]


def encode(model, batch):
    left, right = model(batch.pop("left"), batch["right"].mul_(2))  # it takes its batch apart
    return left, right, model.log_scale.exp().expand(len(left)), batch["group"], model.unread(left)


def batch_loss(left, right, scale, groups, unread):
    """It reads the rows' order, too."""
    scores = scale[0] * F.normalize(left) @ F.normalize(right).T
    targets = (groups[:, None] == groups).float()
    weights = torch.linspace(1, 2, len(left), device=left.device)
    losses = F.cross_entropy(scores, targets / targets.sum(1, keepdim=True), reduction="none")
    return {"loss": (weights * losses).mean(), "rows": len(left)}


_OWN = torch.Generator().manual_seed(rank())
_LOOSE = torch.ones((), requires_grad=True)


def noisy_encode(model, batch):
    left, *rest = encode(model, batch)
    return left + torch.randn(left.shape, generator=_OWN), *rest


def loose_loss(*rows):
    return batch_loss(*rows)["loss"] * _LOOSE


def plain_loop(recipe, before_pass=None):
    """One pass over each global batch. With `before_pass(step, offset)`, one for each micro-batch."""
    torch.manual_seed(0)
    model, size = Towers(**recipe["model"].get("args", {})), recipe["batch"]["train_batch_size"]
    options = {key: value for key, value in recipe["optimizer"].items() if key in ("lr", "weight_decay")}
    optimizer = torch.optim.SGD(model.parameters(), **options)
    held_out, steps = pairs("eval"), itertools.count(1)

    def mean_loss(batch):
        step, passes = next(steps), []
        together = recipe["batch"]["micro_batch_size"] if before_pass else size
        for offset in range(0, len(batch), together):
            if before_pass:
                before_pass(step, offset)
            passes.append(encode(model, default_collate(batch[offset : offset + together])))
        return batch_loss(*map(torch.cat, zip(*(rows[:4] for rows in passes), strict=True)), None)["loss"]

    expected = train(
        model, optimizer, in_batches(pairs("train"), size), recipe["train"]["steps"], mean_loss, 0.5
    )
    runs = in_batches(held_out, size)
    totals = [len(run) * batch_loss(*encode(model.eval(), default_collate(run)))["loss"] for run in runs]
    expected.eval_loss = sum(totals).item() / len(held_out)
    return expected
