"""The default loss on the forms in which classifiers take batches and give logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.errors import UserError
from shardtrain.tasks.inferred import Inferred


class Echo(nn.Module):
    def forward(self, input_ids):
        return {"logits": input_ids}


def mean_loss(batch):
    loss = Inferred(Echo()).loss(batch, 2)
    return loss.total / loss.units


def test_a_mapping_with_a_label_for_each_sample_is_classified():
    logits, labels = torch.randn(2, 3), torch.tensor([2, 0])
    torch.testing.assert_close(
        mean_loss({"input_ids": logits, "labels": labels}), F.cross_entropy(logits, labels)
    )


def test_the_classes_are_on_the_one_axis_that_fits_the_labels():
    logits, labels = torch.randn(2, 3, 5), torch.randint(3, (2, 5))
    for arranged in (logits, logits.mT):
        torch.testing.assert_close(mean_loss((arranged, labels)), F.cross_entropy(logits, labels))
    with pytest.raises(UserError, match="either the second or the last axis"):
        mean_loss((logits[..., :3], labels[:, :3]))
