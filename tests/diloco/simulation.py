"""DiLoCo as the manual defines it, with a model and an optimizer for each replica."""

import copy
from statistics import fmean

import torch
from torch import nn
from torch.utils.data import default_collate

from tests.support import tasks
from tests.support.oracle import Expected, _optimizer


class Simulation:
    def __init__(self, recipe, replicas=2):
        torch.manual_seed(0)
        self.recipe, self.step = recipe, 0
        self.shared = tasks.Awkward(**recipe["model"].get("args", {}))
        self.expected = Expected(copy.deepcopy(self.shared.state_dict()), self.shared.state_dict())
        self.replicas = [self.new_replica() for _ in range(replicas)]
        momentum = recipe["sync"].get("momentum", 0.9)
        self.outer = torch.optim.SGD(
            self.shared.parameters(), recipe["sync"].get("lr", 0.7), momentum, nesterov=momentum > 0
        )

    def new_replica(self):
        return (model := copy.deepcopy(self.shared)), _optimizer(model, self.recipe["optimizer"])

    def train(self, until, syncs=True):
        data, last = tasks.ragged("train"), self.recipe["train"]["steps"]
        while self.step < until:
            rows, sums, norms = torch.arange(29).split(12)[self.step % 3], torch.zeros(2), []
            for (model, optimizer), part in zip(
                self.replicas, rows.tensor_split(len(self.replicas)), strict=True
            ):
                total, count = tasks.token_loss(model, default_collate([data[row] for row in part.tolist()]))
                optimizer.zero_grad()
                (total / count).backward()
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
                optimizer.step()
                sums += torch.tensor([total.item(), count])
            self.step += 1
            self.expected.losses.append((sums[0] / sums[1]).item())
            self.expected.grad_norms.append(fmean(norms))
            if syncs and (self.step % self.recipe["sync"]["every"] == 0 or self.step == last):
                self.sync()
        return self

    @torch.no_grad()
    def sync(self, counted=slice(None)):
        for shared, mean in zip(self.shared.parameters(), self.mean_weights(counted), strict=True):
            shared.grad = shared - mean
        self.outer.step()
        for model, _ in self.replicas:
            model.load_state_dict(self.shared.state_dict())
        self.expected.eval_loss = self.held_out_loss()

    @torch.no_grad()
    def regroup(self, replicas):
        """All start from the mean of the weights, and take the optimizers in turn."""
        means = self.mean_weights()
        self.replicas = [copy.deepcopy(self.replicas[r % len(self.replicas)]) for r in range(replicas)]
        for model, _ in self.replicas:
            torch._foreach_copy_(list(model.parameters()), means)
        return self

    def mean_weights(self, counted=slice(None)):
        models = (model.parameters() for model, _ in self.replicas[counted])
        return [torch.stack(weights).mean(0) for weights in zip(*models, strict=True)]

    def held_out_loss(self):
        total, count = tasks.token_loss(self.shared, default_collate(list(tasks.ragged("eval"))))
        return (total / count).item()
