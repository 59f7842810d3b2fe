"""The sampler beside a model that reads each whole row."""

import pytest
import torch
import transformers

from shardtrain.models.gpt import GPT
from shardtrain.sampling import sampler as sampler_module
from shardtrain.sampling.decoders import Prefix
from shardtrain.sampling.draws import Sampling, draw, shortfalls
from shardtrain.sampling.sampler import ModelSampler, Request
from shardtrain.tasks.base import logits_of

CPU, VOCABULARY = torch.device("cpu"), 300
SAMPLING = Sampling(temperature=0.7, stop_tokens=frozenset(range(260, 300)))
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED | MIXED,
    "gpt_oss": GROUPED | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"output_router_logits": True},
    "llama4_text": GROUPED
    | {"intermediate_size_mlp": 16, "num_local_experts": 2, "no_rope_layers": [1, 0], "floor_scale": 4},
    "gpt2": {},
    "gpt_neox": {},
    "bloom": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "roberta": {"is_decoder": True},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "gemma4_text": GROUPED | MIXED | {"global_head_dim": 16, "hidden_size_per_layer_input": 0},
    "minimax": GROUPED | {"num_local_experts": 2, "block_size": 4},  # its cache is of a class of its own
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},  # its state is in its layers
}


class OwnModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY)

    def forward(self, ids):
        return self.head(self.tokens(ids).cumsum(1).tanh())


def model_of(kind):
    torch.manual_seed(0)
    if kind in ("gpt", "own"):
        return (GPT(32, 2, 4, VOCABULARY, context=19) if kind == "gpt" else OwnModel()).eval()
    settings = SIZES | MODELS[kind] | {"vocab_size": VOCABULARY, "initializer_range": 0.2}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    ).eval()


def requests():
    prefixes = [Prefix(list(range(5 + length, 5 + 2 * length))) for length in (7, 1, 3)]
    return [Request(prefixes[row // 3], key=row, max_tokens=12 - row // 3) for row in range(9)]


@pytest.mark.parametrize("kind", [*MODELS, "gpt", "own"])
def test_it_draws_what_the_whole_rows_logits_give(kind):
    model, wanted = model_of(kind), requests()
    completions = ModelSampler(model, CPU, torch.float32).complete(wanted, SAMPLING)
    assert len({len(completion.ids) for completion in completions}) > 2
    for (prefix, key, most, _), (ids, logprobs, entropy, has_stopped) in zip(
        wanted, (vars(each).values() for each in completions), strict=True
    ):
        first, tokens = len(prefix.ids), torch.tensor(ids)
        logits = logits_of(model(torch.tensor([prefix.ids + ids[:-1]])))[0, first - 1 :].detach()
        whole = torch.distributions.Categorical(logits=logits / 0.7)
        torch.testing.assert_close(torch.tensor(logprobs), whole.log_prob(tokens), atol=1e-4, rtol=0)
        assert entropy == pytest.approx(whole.entropy().sum().item(), rel=1e-4)
        positions = torch.arange(first, first + len(ids))
        assert draw(logits, torch.full_like(tokens, key), positions, SAMPLING).tokens_B.tolist() == ids
        assert [token >= 260 for token in ids] == [False] * (len(ids) - 1) + [has_stopped]
        assert has_stopped or len(ids) == most


@pytest.mark.parametrize("kind", ["llama", "lfm2", "gpt"])
def test_a_completion_depends_on_no_other_row_nor_on_how_often_the_host_looks(kind, monkeypatch):
    def ids(wanted, memory=None):
        return [
            each.ids for each in ModelSampler(model, CPU, torch.float32, memory).complete(wanted, SAMPLING)
        ]

    model = model_of(kind)
    together = ids(requests())
    assert ids(requests(), memory=1) == together == ids(requests()[::-1])[::-1]
    monkeypatch.setitem(sampler_module.TOKENS_BETWEEN_LOOKS, "cpu", 4)
    assert ids(requests()) == together


def test_it_reads_each_prompt_once_and_no_row_that_has_ended():
    model, shapes = model_of("llama"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    completions = ModelSampler(model, CPU, torch.float32).complete(requests(), SAMPLING)
    assert shapes[0] == (3, 7) and shapes[1][0] > 3
    assert sum(shape.numel() for shape in shapes[1:]) == sum(len(each.ids) - 1 for each in completions)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (40, 0.8)])
def test_draws_follow_the_distribution_that_transformers_samples_from(top_k, top_p):
    logits, count = 2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0)), 8000
    keys, positions, sampling = (
        torch.arange(count) // 50,
        torch.arange(count) % 50,
        Sampling(0.8, top_k, top_p),
    )
    tokens = draw(logits.expand(count, -1), keys, positions, sampling).tokens_B
    warped = transformers.TopKLogitsWarper(top_k or 600)(None, logits / 0.8)
    expected = count * transformers.TopPLogitsWarper(top_p)(None, warped).softmax(1)[0]
    seen, is_common = tokens.bincount(minlength=600), expected > 5
    assert not seen[expected == 0].any()
    chi_square, cells = ((seen - expected).square() / expected)[is_common].sum(), is_common.sum()
    assert chi_square < cells + 4 * (2 * cells).sqrt()
    again = logits.expand(100, -1), keys[:100], positions[:100], sampling
    assert not shortfalls(*again, tokens[:100]).any() and shortfalls(*again, tokens[100:200]).max() > 1
