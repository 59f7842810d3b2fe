"""What is learnt. A task turns a batch into a total, a count and named metrics, and takes its own steps."""

from torch import nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import task_spec
from shardtrain.factories import load_factory
from shardtrain.tasks.base import Task
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.contrastive import Contrastive
from shardtrain.tasks.custom import UsersLoss
from shardtrain.tasks.distill import Distill
from shardtrain.tasks.dpo import DPO
from shardtrain.tasks.grpo import GRPO
from shardtrain.tasks.inferred import Inferred
from shardtrain.tasks.masked_lm import MaskedLM
from shardtrain.tasks.reference_model import Frozen
from shardtrain.tasks.reward_model import RewardModel
from shardtrain.tasks.seq2seq import Seq2Seq
from shardtrain.tasks.token_classification import TokenClassification
from shardtrain.tasks.whole_batch import UsersBatchLoss
from shardtrain.weights.blueprint import Blueprint

TASK_CLASSES: dict[str | None, type[Task]] = {
    None: Inferred,
    "causal_lm": Inferred,
    "masked_lm": MaskedLM,
    "seq2seq": Seq2Seq,
    "classification": Classification,
    "token_classification": TokenClassification,
    "reward_model": RewardModel,
    "dpo": DPO,
    "distill": Distill,
    "grpo": GRPO,
    "contrastive": Contrastive,
}


def choose_task(recipe: Recipe, model: nn.Module, frozen: Blueprint | None = None) -> Task:
    if recipe.model.loss is not None:
        return UsersLoss(model, load_factory(recipe.model.loss, "model.loss"))
    if recipe.model.encode and recipe.model.batch_loss:
        return UsersBatchLoss(model, recipe.model.encode, recipe.model.batch_loss)
    role = task_spec(recipe.task_name).consults
    return TASK_CLASSES[recipe.task_name].of(recipe, model, Frozen(frozen, role) if frozen and role else None)
