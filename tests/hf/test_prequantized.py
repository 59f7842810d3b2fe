"""Files that are quantized already, hold a tied tensor twice, or have another task's head."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtrain.errors import UserError
from shardtrain.weights.files import tensors_in
from shardtrain.weights.lazy import LazyTensor

transformers = pytest.importorskip("transformers")
from tests.support.four_bit import (  # noqa: E402
    EXPERTS,
    LLAMA,
    declare,
    load,
    loss_of,
    on_tokens,
    save_model,
)

FP8 = {  # the config, the ending of a scale's key, and the size of its block
    "blocks": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "_scale_inv", (16, 32)),
    "rows": ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 99)),
    "tensors": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (99, 99)),
}


def rewritten(folder, target, tensors):
    shutil.copytree(folder, target)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize("scaled", FP8)
def test_fp8_weights_are_scaled_as_they_load(scaled, train_here, tmp_path):
    settings, ending, (tall, wide) = FP8[scaled]
    plain = load_file((base := save_model(tmp_path / "base", "mixtral", EXPERTS)) / "model.safetensors")
    stored = dict(plain)
    for key in (
        key for key in plain if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ):
        height, width = plain[key].shape
        scales = 0.001 + 0.01 * torch.rand(-(-height // tall), -(-width // wide))
        spread = torch.kron(scales, torch.ones(tall, wide))[:height, :width]
        stored[key] = (plain[key] / spread).to(torch.float8_e4m3fn)
        stored[key + ending], stored[key.replace("weight", "input_scale")] = scales, torch.ones(())
        stored[key + ending] = scales.view(()) if scaled == "tensors" else scales
        plain[key] = stored[key].float() * spread
    declare(source := rewritten(base, tmp_path / "fp8", stored), **settings)
    run = train_here(on_tokens(source, lora=None))
    expected = loss_of(load(rewritten(base, tmp_path / "plain", plain)))
    assert run.column("loss")[0] == pytest.approx(expected.item(), abs=1e-5)
    assert loss_of(load(run.folder / "final")).item() == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_mxfp4_experts_are_what_transformers_makes_of_them(train_here, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    base = save_model(tmp_path / "base", "gpt_oss", EXPERTS | {"hidden_size": 64, "intermediate_size": 32})
    stored = dict(plain := load_file(base / "model.safetensors"))
    for key in (key for key in plain if key.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[last := key] = convert_moe_packed_tensors(blocks, scales).float()
    declare(source := rewritten(base, tmp_path / "mxfp4", stored), quant_method="mxfp4")
    lazy = tensors_in([source / "model.safetensors"])[last]
    assert lazy.read(1001, 5003).float().equal(plain[last].view(-1)[1001:5003])
    expected = loss_of(load(rewritten(base, tmp_path / "plain", plain)))
    assert train_here(on_tokens(source)).column("loss")[0] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False},
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    ],
)
def test_any_other_format_is_refused_by_its_config_alone(settings, train_here, tmp_path):
    transformers.AutoConfig.for_model("llama", **LLAMA).save_pretrained(base := tmp_path / "base")
    declare(base, **settings)
    with pytest.raises(UserError, match=f"quantized with {settings['quant_method']}.*model.quantize: nf4"):
        train_here(on_tokens(base))


def test_ranks_compare_a_share_each_of_a_tensor_that_is_stored_twice():
    values, reads, verdicts = torch.arange(10.0), [], []
    noted = LazyTensor(values.shape, values.dtype, lambda *ends: reads.append(ends) or values[slice(*ends)])
    for index in range(3):
        ranks = SimpleNamespace(index=index, size=3, gather=lambda own: verdicts.append(own) or verdicts)
        differs = noted.differs_from(LazyTensor.of(values.where(values != 5, 0)), ranks)
    assert reads == [(0, 4), (4, 8), (8, 10)] and verdicts == [False, True, False] and differs


def test_another_head_is_not_dropped_unless_the_task_or_the_recipe_needs_it(train_here, tmp_path):
    config = transformers.AutoConfig.for_model("llama", **LLAMA, tie_word_embeddings=True)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "base")
    with pytest.raises(
        UserError, match=r"LlamaForSequenceClassification.*score.weight.*discard: \[score\*\]"
    ):
        train_here(on_tokens(tmp_path / "base", lora=None))
    run = train_here(on_tokens(tmp_path / "base", lora=None, discard=["score*"]))
    assert run.column("loss")[0] == pytest.approx(loss_of(load(tmp_path / "base")).item(), abs=1e-5)
