"""`model.architecture`: any transformers model type, with new weights."""

import pytest
import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.internals import model_types
from shardtrain.models.build import build_blueprint

transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
BYTES = DataShape(seq_len=8, vocab_size=256, largest_token=200, tokenizer="bytes")


def build(architecture, data=BYTES, **args):
    return build_blueprint(ModelConfig(architecture=architecture, args=args), data, seed=0)


def test_check_config_knows_the_model_types_of_transformers():
    listed = set(model_types("llama"))
    assert all(name in listed or name in model_types(name) for name in transformers.CONFIG_MAPPING.keys())  # noqa: SIM118


def test_the_export_of_a_byte_model_generates_what_it_learnt(train_here, tmp_path):
    (text := tmp_path / "text.txt").write_text("né à 東京\n" * 40, encoding="utf-8")
    recipe = {
        "model": {"architecture": "qwen3", "args": SIZES},
        "data": {"format": "text", "train": str(text), "seq_len": 24},
        "batch": {"train_batch_size": 8},
        "optimizer": {"lr": 0.03},
        "train": {"steps": 40},
    }
    final = train_here(recipe).folder / "final"
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    model = transformers.AutoModelForCausalLM.from_pretrained(final)
    written = model.generate(**tokenizer("né", return_tensors="pt"), max_new_tokens=14)
    assert tokenizer.decode(written[0]) == "né à 東京\nné"


@pytest.mark.parametrize("architecture", ["qwen2", "llama", "gemma2"])
def test_the_exported_byte_tokenizer_gives_bytes(architecture, tmp_path):
    build(architecture, **SIZES).save_config(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(map(chr, range(0x250))) + " , 🙂"
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert len(tokenizer) == 256


@pytest.mark.parametrize(("pad_token", "pad_id"), [("<pad>", 3), ("<eos>", None)])
def test_the_vocabulary_and_special_tokens_are_the_tokenizers(tmp_path, pad_token, pad_id):
    words = tokenizers.models.WordLevel({"a": 0, "<eos>": 1, "<bos>": 2, "<pad>": 3, "b": 4}, unk_token="a")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words),
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token=pad_token,
    ).save_pretrained(tmp_path)
    data = DataShape(seq_len=8, tokenizer=str(tmp_path))
    config = build("gemma2", data, **SIZES).module.config
    assert (config.vocab_size, config.bos_token_id, config.eos_token_id) == (5, 2, 1)
    assert config.pad_token_id == pad_id
    assert build("gemma2", data, **SIZES, vocab_size=8).module.lm_head.weight.shape == torch.Size([8, 16])


@pytest.mark.parametrize("pretrained", [True, False])
def test_the_export_stops_at_the_tokens_that_end_a_reply(tmp_path, pretrained):
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, vocab_size=8, eos_token_id=2))
    base.generation_config.repetition_penalty = 1.5
    base.save_pretrained(tmp_path / "base")
    model, data = (
        ModelConfig(hf=str(tmp_path / "base"), pretrained=pretrained),
        DataShape(8, stop_tokens=(7, 2)),
    )
    build_blueprint(model, data, seed=0).save_config(tmp_path)
    generation = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert generation.eos_token_id == [2, 7]
    assert (generation.repetition_penalty == 1.5) == pretrained


@pytest.mark.parametrize(
    ("architecture", "args", "message"),
    [
        ("qwen33", {}, "Did you mean qwen3"),
        ("qwen3", {"hiden_size": 8}, r"model.args.hiden_size: .* Did you mean hidden_size\?"),
        ("qwen3", {"temperature": 0.5}, "model.args.temperature"),
        ("qwen3", {"hidden_size": "wide"}, "hidden_size"),
        ("gpt2", {"n_embd": 10, "n_head": 3}, "divisible"),
        ("gemma3", {"num_key_value_heads": 1}, "under model.args.text_config"),
        ("gemma3", {"text_config": {"hiden_size": 8}}, "model.args.text_config.hiden_size"),
        ("vit", {}, "causal language model"),
    ],
)
def test_a_wrong_type_or_key_is_named(architecture, args, message):
    with pytest.raises(UserError, match=message):
        build(architecture, **args)
