import pytest
import torch

from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.unpadded import _MODEL_TYPES

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")


def classifier(model_type):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 20}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 24
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, initializer_range=0.3)
    return transformers.AutoModelForSequenceClassification.from_config(config).train()


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("model_type", sorted(_MODEL_TYPES))
def test_blocks_skip_the_padding_and_give_the_padded_gradients_even_with_dropout(model_type, recomputes):
    plain, tuned = classifier(model_type), classifier(model_type)
    mask = (torch.arange(7) < torch.tensor([[3], [7], [1]])).long()
    ids = torch.randint(2, 20, mask.shape).masked_fill(mask == 0, plain.config.pad_token_id)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor([0, 1, 1])}
    task = Classification(tuned, None)
    objective, seen = Objective(task, BackendConfig(activation_checkpointing=recomputes), CPU), []
    objective.blocks[-2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))

    torch.manual_seed(1)
    plain(**batch).loss.backward()
    torch.manual_seed(1)
    objective(task.to_device(batch, CPU), 3, 1 / 3)[0].backward()
    assert seen == [(1, 11)]
    torch.testing.assert_close([p.grad for p in tuned.parameters()], [p.grad for p in plain.parameters()])
    torch.testing.assert_close(tuned.eval()(**batch).logits, plain.eval()(**batch).logits)  # as users call it
