"""Logits that are yet to be computed, of the trained model or of its teacher."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.collectives import Parts
from shardtrain.ops.autocast import autocast_dtype, cast

IGNORED = -100  # as a target


class Squash(NamedTuple):
    """What a model does to its head's output: `z * scale`, or with a soft cap, `tanh(z * scale) * cap`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else scaled.tanh() * self.cap


class Logits(NamedTuple):
    """`squash(linear(hidden, weight, bias))`, not yet computed. With no weight, `hidden` is the logits."""

    hidden_ND: Tensor
    weight_VD: Tensor | None = None
    bias_V: Tensor | None = None
    squash: Squash = Squash()
    parts: Parts | None = None  # if the weight is this rank's part of the vocabulary

    @property
    def vocabulary(self) -> int:
        if self.parts:
            return sum(self.parts.sizes)
        return self.hidden_ND.shape[1] if self.weight_VD is None else len(self.weight_VD)

    def of_rows(self, rows: slice) -> "Logits":
        return self._replace(hidden_ND=self.hidden_ND[rows])

    def computed(self) -> Tensor:
        if self.weight_VD is None:
            return self.hidden_ND.float()
        return self.squash(F.linear(self.hidden_ND, self.weight_VD, self.bias_V).float())

    def in_compute_dtype(self, copy: bool = False) -> "Logits":
        """Cast once, as autocast would for every chunk. A `copy` outlives the gathered weights."""
        if self.weight_VD is None:
            return self
        dtype = autocast_dtype(self.weight_VD)
        bias_V = None if self.bias_V is None else self.bias_V.to(dtype, copy=copy)
        weight_VD = self.weight_VD.to(dtype, copy=True) if copy else cast(self.weight_VD, dtype)
        return self._replace(hidden_ND=self.hidden_ND.to(dtype), weight_VD=weight_VD, bias_V=bias_V)


class Teacher(NamedTuple):
    logits: Logits
    temperature: float

    def softened(self, student: Logits) -> Tensor:
        """Its logits in a student's columns. Where the vocabularies differ, the rest is padding."""
        logits_RV, parts = self.logits.computed() / self.temperature, self.logits.parts
        if parts and parts == student.parts:
            return logits_RV
        logits_RV = (parts.whole(logits_RV) if parts else logits_RV)[:, : student.vocabulary]
        if missing := student.vocabulary - logits_RV.shape[1]:
            logits_RV = F.pad(logits_RV, (0, missing), value=torch.finfo(torch.float32).min)
        return student.parts.own(logits_RV) if student.parts else logits_RV
