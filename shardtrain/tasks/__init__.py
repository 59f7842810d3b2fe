"""What is learnt. A task turns a batch into a total, a count and named metrics; it knows no engine."""

from torch import nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.factories import load_factory
from shardtrain.hf.sentence import sentence_modules
from shardtrain.tasks.base import Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.class_ids import ClassIds
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.contrastive import Contrastive
from shardtrain.tasks.custom import UsersLoss
from shardtrain.tasks.distill import Distill
from shardtrain.tasks.dpo import DPO
from shardtrain.tasks.inferred import Inferred
from shardtrain.tasks.masked_lm import MaskedLM
from shardtrain.tasks.models_own import ModelsOwnLoss
from shardtrain.tasks.reference_model import Frozen
from shardtrain.tasks.seq2seq import Seq2Seq
from shardtrain.tasks.whole_batch import UsersBatchLoss
from shardtrain.weights.blueprint import Blueprint


def choose_task(recipe: Recipe, model: nn.Module, frozen: Blueprint | None = None) -> Task:
    if recipe.model.loss is not None:
        return UsersLoss(model, load_factory(recipe.model.loss, "model.loss"))
    if recipe.model.encode and recipe.model.batch_loss:
        return UsersBatchLoss(model, recipe.model.encode, recipe.model.batch_loss)
    match recipe.task_name:
        case "classification" if recipe.task.name or not recipe.data.collate:
            return Classification(model, recipe.task.regression)
        case "masked_lm":
            return MaskedLM(model)
        case "seq2seq":
            return Seq2Seq(model)
        case "dpo":
            shares_prompts = recipe.batch.dropout_per != "sample"  # the other pairs decide if it pays
            return DPO(model, Frozen(frozen) if frozen else None, recipe.task.beta, shares_prompts)
        case "distill":
            assert frozen is not None
            return Distill(model, Frozen(frozen, "teacher"), recipe.task)
        case "contrastive":
            return Contrastive(model, sentence_modules(recipe.model, model).modes, recipe.task.scale)
    if recipe.task.z_loss:  # no other task may take a batch, and leave the term out
        return Inferred(model, [CausalLM(model, recipe.task.z_loss)])
    return inferred_task(model)


def inferred_task(model: nn.Module) -> Task:
    """For `causal_lm` and for users' own batches. The first of these that accepts a batch gets it."""
    return Inferred(model, [ClassIds(model), ModelsOwnLoss(model), CausalLM(model)])
