"""Models that do more in `train()` and `eval()` than to set a flag."""

import torch
from torch import nn
from torch.nn import functional


class Cached(nn.Linear):
    """Keeps what it derives from its weight until it trains again, as LeViT's attention does."""

    kept = None

    def train(self, mode=True):
        self.kept = None if mode else self.kept
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.kept is None:
            self.kept = self.weight.tanh()
        return functional.linear(x, self.weight.tanh() if self.training else self.kept, self.bias)


class SteadyNorm(nn.Sequential):
    """Freezes its norm in `train`, as detectors' backbones do."""

    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval().requires_grad_(False)
        return self


class Adapted(nn.Linear):
    """A LoRA that is not peft's, with some of the same names."""

    use_dora, parameter_name, is_folded = False, "weight", False

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight.requires_grad_(False)
        self.lora_A, self.lora_B = nn.Parameter(torch.randn(2, inputs)), nn.Parameter(torch.zeros(outputs, 2))

    def forward(self, x):
        return super().forward(x) + (0 if self.is_folded else x @ (self.lora_B @ self.lora_A).T)


class Folded(Adapted):
    def train(self, mode=True):
        if mode == self.is_folded:
            self.weight.data += (-1 if mode else 1) * (self.lora_B @ self.lora_A).detach()
            self.is_folded = not mode
        return super().train(mode)


def model(layer):
    torch.manual_seed(0)
    return nn.Sequential(globals()[layer](4, 8), nn.Tanh(), nn.Linear(8, 4))


def samples(split, held_out=True):
    generator = torch.Generator().manual_seed(len(split))
    return list(torch.randn(16, 4, generator=generator)) if split == "train" or held_out else None


def loss(model, batch):
    return functional.mse_loss(model(batch), batch)
