"""Any range of a model's first weights, new or pretrained, at the cost of that range."""

import itertools
import json
from importlib import import_module

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.init import SeededWeights
from shardtrain.models.build import build_blueprint
from shardtrain.seeds import derive_seed
from shardtrain.weights.seeded import CHUNK

transformers = pytest.importorskip("transformers")
AutoModel = transformers.AutoModelForCausalLM

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DENSE = SIZES | {"intermediate_size": 48, "num_key_value_heads": 1, "pad_token_id": 3}
EXPERTS = DENSE | {"num_local_experts": 11}
TINY = {
    "gpt2": SIZES,  # rescales its projections
    "llama": DENSE,
    "gemma2": DENSE | {"head_dim": 8},  # tied; its norms start at 0
    "mixtral": EXPERTS,  # stored as a tensor for each expert, under other names
    "gpt_oss": EXPERTS,
    "gpt_neox": SIZES | {"intermediate_size": 48},
    "apertus": DENSE,  # only a constructor knows its activation's parameters
    "mamba": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1},  # not elementwise
    "modernbert-decoder": SIZES | {"intermediate_size": 48, "pad_token_id": 3},  # truncated normals
}


def build(seed=0, **model):
    return build_blueprint(ModelConfig(**model), DataShape(seq_len=8), seed)


def plain(architecture, **changes):
    torch.manual_seed(0)
    return AutoModel.from_config(
        transformers.AutoConfig.for_model(architecture, **TINY[architecture] | changes)
    )


def in_pieces(read_range, name, shape):
    """Uneven ranges, one of them empty, asked for from last to first."""
    cuts = [0, shape.numel() // 7, shape.numel() // 7, shape.numel() * 3 // 5, shape.numel()]
    pieces = [read_range(name, *ends) for ends in reversed(list(itertools.pairwise(cuts)))]
    return torch.cat(pieces[::-1]).view(shape)


def weights_of(blueprint):
    return {name: in_pieces(blueprint.read_range, name, shape) for name, shape in blueprint.shapes.items()}


class Written(TorchDispatchMode):
    """Counts the elements that the given operations produce on the CPU."""

    def __init__(self, *operations):
        super().__init__()
        self.operations, self.elements = operations, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in self.operations and type(result) is torch.Tensor and result.is_cpu:
            self.elements += result.numel()
        return result


@pytest.mark.parametrize("architecture", TINY)
def test_new_weights_have_the_statistics_of_transformers(architecture):
    theirs = plain(architecture).state_dict()
    for name, weight in weights_of(build(architecture=architecture, args=TINY[architecture])).items():
        noise = 5 / weight.numel() ** 0.5 if len(theirs[name].unique()) > 1 else 0
        assert weight.norm().item() == pytest.approx(theirs[name].norm().item(), rel=noise), name
        assert torch.equal((weight == 0).all(-1), (theirs[name] == 0).all(-1)), name  # the padding row


def test_a_tensor_of_one_chunk_is_one_draw_from_its_own_generator():
    def generator(name):
        return torch.Generator().manual_seed(derive_seed(5, name))

    gpt = build(5, name="gpt", args={"dim": 12, "layers": 2})
    name = "blocks.1.mlp_out.weight"
    assert torch.equal(gpt.read_weight(name), torch.empty(12, 48).normal_(0, 0.01, generator=generator(name)))
    llama = build(5, architecture="llama", args=DENSE, lora={"r": 2})
    name = "model.layers.0.mlp.up_proj.lora_A.default.weight"
    expected = nn.init.kaiming_uniform_(torch.empty(2, 32), a=5**0.5, generator=generator(name))
    assert torch.equal(llama.read_weight(name), expected)
    expected = torch.empty(64, 32).normal_(0, 0.02, generator=generator("lm_head.weight"))
    assert torch.equal(llama.read_weight("lm_head.weight"), expected)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ({"name": "gpt", "args": {"dim": 32, "vocab_size": 2**22}}, "head.weight"),
        ({"architecture": "llama", "args": DENSE | {"vocab_size": 2**22}}, "model.embed_tokens.weight"),
        (
            {"architecture": "mixtral", "args": EXPERTS | {"intermediate_size": 2**18}},
            "model.layers.1.mlp.experts.gate_up_proj",
        ),
    ],
)
def test_a_range_of_new_weights_costs_its_chunks(model, name):
    blueprint = build(**model)
    with Written("normal_") as drawn:
        values = blueprint.read_range(name, 9 * CHUNK - 5, 10 * CHUNK + 5)
    assert drawn.elements == 3 * CHUNK
    assert values.std().item() == pytest.approx(0.02, rel=0.01)
    assert not torch.equal(values[5:10], values[-5:])


class Initialised(nn.Module):
    def __init__(self, initialise):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(5, CHUNK // 2 + 1, device="meta"))
        self._init_weights = lambda module: initialise(module.weight)


@pytest.mark.parametrize(
    ("initialise", "by_range"),
    [
        (lambda w: nn.init.trunc_normal_(w, std=2, a=-1, b=3), True),
        (lambda w: [nn.init.normal_(row, std=index + 1) for index, row in enumerate(w)], True),
        (lambda w: (nn.init.xavier_uniform_(w), w.data.div_(3), w.data[2].zero_()), True),
        (lambda w: nn.init.orthogonal_(w), False),
        (lambda w: w.normal_()[:, ::2].zero_(), False),
        (lambda w: w.normal_().div_(w.norm().item()), False),
        (lambda w: w.copy_(torch.rand(w.shape)), False),
    ],
)
def test_any_initialisation_gives_the_same_weights_in_any_ranges(initialise, by_range):
    weights, expected = SeededWeights(Initialised(initialise), seed=0), torch.empty(5, CHUNK // 2 + 1)
    initialise(expected)
    ours = in_pieces(weights, "weight", expected.shape)
    assert torch.equal(ours.flatten(), weights("weight", 0, ours.numel()))
    assert ("weight" in weights.writes) == by_range
    assert ours.norm(dim=1).tolist() == pytest.approx(expected.norm(dim=1).tolist(), rel=0.02)
    assert ours.min().item() == pytest.approx(expected.min().item(), rel=0.25, abs=1e-4)


def assert_as_in_transformers(folder):
    blueprint, theirs = build(hf=str(folder)), AutoModel.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(weights_of(blueprint), dict(theirs.named_parameters()), rtol=0, atol=0)
    return blueprint


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "mixtral", "gpt_oss", "gpt_neox"])
def test_pretrained_weights_are_those_of_transformers(architecture, tmp_path):
    plain(architecture).bfloat16().save_pretrained(tmp_path, max_shard_size="40KB")
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("stored_as", ["model.safetensors", "pytorch_model.bin"])
def test_a_range_of_stacked_experts_is_all_that_is_read(tmp_path, stored_as):
    plain("mixtral").save_pretrained(tmp_path)
    if stored_as.endswith(".bin"):
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / stored_as)
        (tmp_path / "model.safetensors").unlink()
    assert_as_in_transformers(tmp_path)
    blueprint, name = build(hf=str(tmp_path)), "model.layers.1.mlp.experts.gate_up_proj"
    blueprint.read_range(name, 0, 0)
    read_before = psutil.Process().io_counters().read_chars
    with Written("cat", "stack") as joined:
        assert blueprint.read_range(name, 1000, 5000).any()
    assert joined.elements == 4000
    assert psutil.Process().io_counters().read_chars - read_before < 2 * 4000 * 4
    with (tmp_path / stored_as).open("r+b") as file:  # what was not read yet is still in the file alone
        file.write(bytes((tmp_path / stored_as).stat().st_size))
    assert not blueprint.read_range(name, 20000, 24000).any()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_stored_tensor_is_split_as_the_conversion_mapping_says(tmp_path, monkeypatch, dim):
    loading = import_module("transformers.core_model_loading")
    mapping = import_module("transformers.conversion_mapping")
    plain("llama").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    gate, up = (tensors.pop(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up"))
    save_file(
        tensors | {"model.layers.0.mlp.both": torch.cat([gate, up], dim)}, tmp_path / "model.safetensors"
    )
    split = loading.WeightConverter("both", ["gate_proj.weight", "up_proj.weight"], [loading.Chunk(dim)])
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda _: [split])
    weights = weights_of(build(hf=str(tmp_path)))
    assert torch.equal(weights["model.layers.0.mlp.gate_proj.weight"], gate)
    assert torch.equal(weights["model.layers.0.mlp.up_proj.weight"], up)


@pytest.mark.parametrize("differs", [True, False])
def test_a_head_that_the_config_ties_is_tied_unless_the_file_holds_another(tmp_path, differs):
    plain("gemma2").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += differs
    save_file(tensors, tmp_path / "model.safetensors")
    blueprint = assert_as_in_transformers(tmp_path)
    assert ("lm_head.weight" in blueprint.shapes) == differs
    blueprint.save_config(tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes())["tie_word_embeddings"] != differs


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("model-00002*")).unlink(), "model-00002"),
        (lambda folder: next(folder.glob("model-00002*")).write_text("version 1"), "cannot load the weights"),
        (lambda folder: [path.unlink() for path in folder.glob("model*")], "pretrained: false"),
    ],
)
def test_damaged_files_are_named(tmp_path, damage, message):
    plain("llama").save_pretrained(tmp_path, max_shard_size="40KB")
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        weights_of(build(hf=str(tmp_path)))


@pytest.mark.parametrize(
    ("architecture", "args"),
    [
        ("bert", {}),
        ("bert", {"is_decoder": True}),
        ("roformer", {}),  # its layers declare nothing
        ("gpt_neox", {}),  # causal, although its config says `is_decoder: false`
        ("gemma3_text", {"num_key_value_heads": 1}),
        ("gemma3_text", {"num_key_value_heads": 1, "use_bidirectional_attention": True}),
    ],
)
def test_a_model_is_refused_exactly_if_it_sees_later_tokens(architecture, args):
    args = SIZES | {"intermediate_size": 48} | args
    model = AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **args)).eval()
    one, other = model(torch.tensor([[5, 6, 7], [5, 6, 8]]), use_cache=False).logits[:, 0]
    if torch.allclose(one, other, atol=1e-6):
        build(architecture=architecture, args=args)
    else:
        with pytest.raises(UserError, match=r"is an encoder.*masked-language"):
            build(architecture=architecture, args=args)
