"""Optimizers with the habits of other people's, and a model that is large enough for 8-bit state."""

import enum
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn


def network(readout=nn.Linear, width=64):
    """Two of its matrices have the same shape, so that mixing them up would go unnoticed."""
    layers = [nn.Linear(64, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), readout(width, 3)]
    return nn.Sequential(*layers)


def mup_network():
    from tests.support.published import mup

    model = network(mup.MuReadout)
    return mup.set_base_shapes(model, network(mup.MuReadout, 16), delta=network(mup.MuReadout, 32))


class Tempered(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.weight.temperature


def marked_network():
    """Its parameters carry attributes, which the model and `Marked` read."""
    model = network(Tempered)
    model[4].weight.temperature, model[0].bias._rate = 0.5, 3.0
    return model


def points(split):
    inputs = torch.randn(
        96 if split == "train" else 7, 64, generator=torch.Generator().manual_seed(len(split))
    )
    return [(x, x[:3] * x[3:6] + x[6:9]) for x in inputs]


def error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


class Simple(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    def members(self):
        return [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]

    @torch.no_grad()
    def step(self, closure=None):
        for p, group in self.members():
            p.sub_(self.direction(p, group), alpha=group["lr"])


class Marked(Simple):
    def direction(self, p, group):
        return p.grad * getattr(p, "_rate", 1.0)


class Gossiping(Simple):
    """Gathers over the default group, and keeps its momentum in an attribute, by parameter."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.residuals = {p: torch.zeros_like(p) for group in self.param_groups for p in group["params"]}

    def direction(self, p, group):
        residual = self.residuals[p].mul_(0.9).add_(p.grad)
        everyones = [torch.empty_like(residual) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, residual)
        dist.broadcast(everyones[0], src=0)
        return sum(everyones)


class Norm(enum.Enum):
    ROWS, COLUMNS = 0, 1


@dataclass
class Grafting:
    decay: float
    norm: Norm = Norm.ROWS


class Block:
    """It holds a function, and a factor in float64."""

    def __init__(self, p, grafting):
        self.factor = torch.zeros(p.shape[-grafting.norm.value], dtype=torch.float64)
        self.reduce = lambda g: (
            g.movedim(-grafting.norm.value, 0).reshape(len(self.factor), -1).square().sum(1)
        )


class Blocked(Simple):
    """Its state is objects that the constructor makes and lists. Only its own `state_dict` is plain."""

    def __init__(self, params, lr, grafting):
        super().__init__(params, lr, grafting=grafting)
        self.work = []
        for group in self.param_groups:
            for p in group["params"]:
                block = self.state[p]["block"] = Block(p, group["grafting"])
                self.work.append((p, block, block.factor))

    def direction(self, p, group):
        block, factor = next((block, factor) for other, block, factor in self.work if other is p)
        factor.mul_(group["grafting"].decay).add_(block.reduce(p.grad))
        return p.grad / (factor.sum().sqrt().float() + 0.1)

    def state_dict(self):
        saved = super().state_dict()
        return saved | {
            "state": {key: {"squares": own["block"].factor} for key, own in saved["state"].items()}
        }

    def load_state_dict(self, saved):
        for number, (_, _, factor) in enumerate(self.work):
            factor.copy_(saved["state"][number]["squares"])


class Counter:
    def __init__(self):
        self.calls = 0


class Hoarding(Simple):
    """Makes objects as it goes, keys state by `id`, and has masks in bool and a generator of its own."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.sums, self.dice = {}, random.Random(1)

    def direction(self, p, group):
        own = self.state[p]
        own.setdefault("counter", Counter()).calls += 1
        own["agrees"] = ~own.get("agrees", torch.zeros_like(p, dtype=torch.bool))
        self.sums[id(p)] = self.sums.get(id(p), 0) + p.grad
        return self.sums[id(p)] * own["agrees"] * self.dice.random() / own["counter"].calls


class Clipping(Simple):
    """Pools over its tensors, keeps no trace of it, and does so only for large gradients."""

    def direction(self, p, group):
        return p.grad / max(1.0, torch.stack([other.grad.norm() for other, _ in self.members()]).norm())


class Adapting(Simple):
    """Changes its own rate."""

    def step(self, closure=None):
        super().step()
        for group in self.param_groups:
            group["lr"] *= 0.8

    def direction(self, p, group):
        return p.grad


class Secretive(Simple):
    """Its state is in a closure, where nothing can reach it."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        sums = {}
        self.direction = lambda p, group: sums.setdefault(p, torch.zeros_like(p)).add_(p.grad)


class LateNoise(Simple):
    def direction(self, p, group):
        self.state[p]["step"] = step = self.state[p].get("step", 0) + 1
        return p.grad + (torch.randn_like(p) if step > 13 else 0)


class LateNorm(Simple):
    """Looks at whole tensors only after more steps than a trial takes."""

    def direction(self, p, group):
        self.state[p]["step"] = step = self.state[p].get("step", 0) + 1
        return p.grad / (p.grad.norm() + 1e-3 if step > 13 else 1)


class Averaging(Simple):
    """Is evaluated at the mean of its iterates."""

    def direction(self, p, group):
        assert self.is_training
        self.state[p]["other"] = self.state[p].get("other", p).lerp(p, 0.5)
        return p.grad

    def train(self):
        self._swap(True)

    def eval(self):
        self._swap(False)

    def _swap(self, is_training):
        if getattr(self, "is_training", True) != is_training:
            for p, own in self.state.items():
                p.data, own["other"] = own["other"], p.data.clone()
        self.is_training = is_training


def halving(step, steps):
    return 0.5 ** (step // 3)
