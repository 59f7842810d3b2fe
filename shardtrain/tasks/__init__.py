"""What is learnt. A task turns a batch into a total, a count and named metrics; it knows no engine."""

from shardtrain.config.schema.model import ModelConfig
from shardtrain.factories import load_factory
from shardtrain.tasks.base import Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.custom import UsersLoss
from shardtrain.tasks.inferred import Inferred

BUILT_IN: tuple[type[Task], ...] = (CausalLM, Classification)


def choose_task(model: ModelConfig) -> Task:
    if model.loss is not None:
        return UsersLoss(load_factory(model.loss, "model.loss"))
    return Inferred([task() for task in BUILT_IN])
