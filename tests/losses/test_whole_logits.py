"""A pass never makes all of the logits at once."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.models.gpt import GPT
from shardtrain.tasks.causal_lm import CausalLM

VOCABULARY, TOKENS = 2**15, 512


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def build(name):
    if name == "gpt":
        return GPT(dim=8, layers=1, heads=1, vocab_size=VOCABULARY, context=TOKENS)
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **sizes, **heads)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("name", ["gpt", "llama", "gemma2", "cohere", "granite"])
def test_no_tensor_has_more_than_an_eighth_of_them(name):
    task, ids = CausalLM(build(name)), torch.randint(VOCABULARY, (4, TOKENS // 4))
    task.tune(torch.device("cpu"), lambda function: function)
    with Largest() as largest:
        task.loss({"input_ids": ids, "targets": ids}, 4).total.backward()
    assert largest.elements == VOCABULARY * TOKENS // 8
