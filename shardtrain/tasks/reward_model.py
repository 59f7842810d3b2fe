"""`task.name: reward_model`: a score for a whole chat, which is to be higher for the chosen reply."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.formats.reward_pairs import RewardPairFormat
from shardtrain.errors import UserError
from shardtrain.hf.task_traits import keep_own_padding_row, turn_dropout_off
from shardtrain.tasks.base import Loss, Task
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.dpo import preference_loss
from shardtrain.tasks.reference_model import Frozen
from shardtrain.terminal import log


class RewardModel(Classification):
    """The Bradley-Terry loss. Takes a classifier's arguments whose first half are the chosen chats, and the
    rest the rejected. A `margin` for each pair is optional."""

    readers: ClassVar = {"preferences": RewardPairFormat}

    def __init__(self, model: nn.Module, centering: float = 0.0) -> None:
        super().__init__(model, regression=True)
        self._centering = centering
        if turn_dropout_off(model):  # it would be noise in every margin
            log.info("reward_model turns the model's dropout off.")

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        if recipe.model.hf:
            keep_own_padding_row(model, recipe.model)
        return cls(model, recipe.task.center_rewards_coefficient)

    def samples_of_rows(self, batch: Any, samples: int) -> list[list[int]]:
        return [[*range(samples)] * 2]

    def loss(self, batch: Any, samples: int) -> Loss:
        if not isinstance(batch, Mapping) or len(batch.get("input_ids", [None])) % 2:
            raise UserError(
                "data: reward_model takes a mapping of `input_ids` and `attention_mask`, with a row for each "
                "chosen reply and then one for each rejected reply."
            )
        rewards = self.logits({key: batch[key] for key in batch if key != "margin"})
        if rewards.numel() != len(batch["input_ids"]):
            raise UserError(
                f"model: a reward is one number for each row, and the outputs are {list(rewards.shape)}. "
                "Set model.args.num_labels: 1."
            )
        chosen, rejected = rewards.float().view(2, -1)
        losses = -F.logsigmoid(chosen - rejected - batch.get("margin", 0))
        return preference_loss(losses + self._centering * (chosen + rejected).square(), chosen, rejected)
