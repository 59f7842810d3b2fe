"""Ordinary `torch.optim.Optimizer` classes, for the trainer and for anyone's own loop.

A recipe's `optimizer.name` is the name of a class in `__all__`, in lower case.
"""

from shardtrain.optim.demo import DeMo
from shardtrain.optim.muon import Muon
from shardtrain.optim.shampoo import Shampoo
from shardtrain.optim.soap import SOAP

__all__ = ["SOAP", "DeMo", "Muon", "Shampoo"]
