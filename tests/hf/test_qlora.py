"""LoRA over 4-bit weights, beside peft on bitsandbytes, and beside itself on other layouts."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.checkpoint.export.weights import Export
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.problems import InvalidConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.inference.language_model import open_language_model
from shardtrain.weights.four_bit import Quantization, rounded
from shardtrain.weights.lazy import LazyTensor
from tests.support import published
from tests.support.fork_server import ENGINES
from tests.support.forked import Forked
from tests.support.ranks import BACKENDS, recipe, train_all

peft = pytest.importorskip("peft")
from tests.support import four_bit  # noqa: E402
from tests.support.four_bit import EXPERTS, GPT2, LLAMA, load, loss_of, on_tokens, save_model  # noqa: E402

DORA = {"r": 4, "use_dora": True, "use_rslora": True}
needs_bitsandbytes = pytest.mark.skipif(not published.FOLDER.exists(), reason="bitsandbytes is not installed")


def adapter(run):
    assert run.error is None, run.error
    return load_file(*(run.folder / "final").rglob("adapter_model.safetensors"))


def beside_peft(folder):
    """In a process that has bitsandbytes, whose kernel we then use too."""
    from shardtrain.config.plan import plan_recipe
    from shardtrain.config.ranks import detect_ranks
    from shardtrain.distributed.rendezvous import join_world
    from shardtrain.training.lifecycle import RunOptions, run_recipe
    from tests.support.ranks import Run, write_recipe

    four_bit.with_bitsandbytes()
    world = join_world(timeout_s=60)

    def train(content, name):
        run_recipe(plan_recipe(write_recipe(folder, content, name), [], detect_ranks(1)), world, RunOptions())
        return Run(folder / name)

    llama, gpt2 = save_model(folder / "llama", "llama", LLAMA), save_model(folder / "gpt2", "gpt2", GPT2)
    spared = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"], "bnb_4bit_use_double_quant": True}
    four_bit.in_four_bits(llama, **spared).save_pretrained(nested := folder / "nested")
    four_bit.in_four_bits(llama, "fp4", bnb_4bit_quant_storage="bfloat16").save_pretrained(
        fp4 := folder / "fp4"
    )
    cases = {
        "plain": on_tokens(llama, quantize="nf4"),
        "dora": on_tokens(llama, quantize="nf4", lora=DORA),
        "transposed": on_tokens(gpt2, quantize="nf4"),
        "as-stored": on_tokens(nested),
        "as-stored-in-fp4": on_tokens(fp4),
    }
    for name, content in cases.items():
        first, run = (
            train(recipe(content, optimizer={"lr": 0}, train={"steps": 1}), "0" + name),
            train(content, name),
        )
        source = content["model"]["hf"]
        base = (
            four_bit.in_four_bits(source)
            if "quantize" in content["model"]
            else load(source, device_map="cpu")
        )
        losses, weights = four_bit.trained_by_peft(base, first.folder / "final")
        assert run.column("loss") == pytest.approx(losses, abs=1e-5), name
        torch.testing.assert_close(adapter(run), weights, atol=1e-5, rtol=0)
    loaded = peft.PeftModel.from_pretrained(four_bit.in_four_bits(llama), folder / "plain" / "final").train()
    assert loss_of(loaded).item() == pytest.approx(Run(folder / "plain").column("eval_loss")[-1], abs=1e-5)
    assert abs(losses[0] - loss_of(load(llama)).item()) > 1e-3  # so the comparison would notice
    Export(Checkpoint(locate_checkpoint(folder / "as-stored")), merge=True).write(folder / "merged")
    assert not hasattr((merged := load(folder / "merged")).config, "quantization_config")
    assert loss_of(merged).item() == pytest.approx(
        Run(folder / "as-stored").column("eval_loss")[-1], abs=1e-5
    )

    eight_bits = {"name": "adamw_8bit", "lr": 0.01}
    content = recipe(on_tokens(llama, quantize="nf4", lora={"r": 128}), optimizer=eight_bits)
    run, exact = train(content, "8-bit"), train(recipe(content, optimizer={"lr": 0.01}), "32-bit")
    assert run.column("loss") == pytest.approx(exact.column("loss"), abs=0.02)
    stored = load_file(next((run.folder / "checkpoints").glob("*/rank-*")))
    assert any(tensor.dtype == torch.uint8 and tensor.numel() == 128 * 40 for tensor in stored.values())


@needs_bitsandbytes
@pytest.mark.slow
def test_it_trains_as_peft_does_on_bitsandbytes(tmp_path):
    status, output = Forked(beside_peft, tmp_path, preload=ENGINES).finish()
    assert status == 0, output


@pytest.mark.slow
def test_every_layout_and_a_resume_give_the_same_adapters(train_here, tmp_path):
    dense = on_tokens(save_model(tmp_path / "llama", "llama", LLAMA), quantize="nf4")
    seeded = {"hf": None, "architecture": "llama", "args": LLAMA}  # whose checkpoints hold the base too
    models = {
        "dense": dense,
        "experts": on_tokens(save_model(tmp_path / "mixtral", "mixtral", EXPERTS), quantize="nf4"),
        "seeded": recipe(dense, model=seeded | {"lora": DORA}),
        "unquantized": recipe(dense, model={"quantize": None, "lora": DORA}),
    }
    layouts = {
        "dense": [BACKENDS["ddp"] | {"offload_embedding": True}, BACKENDS["zero2"]],
        "experts": [BACKENDS["fsdp"]],
        "seeded": [BACKENDS["zero1"], BACKENDS["fsdp"] | {"activation_checkpointing": "offload"}],
        "unquantized": [BACKENDS["zero3"]],
    }
    legs = {}
    for name, backends in layouts.items():
        for index, backend in enumerate(backends):
            stop = {"stop_after": 1} if backend is not backends[-1] else {}
            folder = str(tmp_path / f"{name}-legs")
            legs[f"{name}-{index}"] = recipe(models[name], backend=backend, output_dir=folder, options=stop)
    runs = train_all(tmp_path, 3, legs)
    for name, backends in layouts.items():
        alone = adapter(train_here(models[name], name))
        torch.testing.assert_close(adapter(runs[f"{name}-{len(backends) - 1}"]), alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings", "lora"),
    [("llama", LLAMA, DORA), ("gpt2", GPT2, DORA), ("mixtral", EXPERTS, {"r": 4})],
)
def test_a_merge_gives_the_trained_model_or_what_peft_makes_of_the_base(
    model_type, settings, lora, train_here, tmp_path
):
    base = save_model(tmp_path / "base", model_type, settings)
    run = train_here(on_tokens(base, quantize="nf4", lora=lora))
    checkpoint, trained = Checkpoint(locate_checkpoint(run.folder)), run.column("eval_loss")[-1]
    (export := Export(checkpoint, merge=True)).write(tmp_path / "merged")
    assert loss_of(load(tmp_path / "merged")).item() == pytest.approx(trained, abs=1e-5)
    assert export.merged_into.startswith(f"the 4-bit weights of {base}")
    (writer := open_language_model(run.folder / "final", None)).load()
    assert loss_of(writer.module).item() == pytest.approx(trained, abs=1e-5)

    Export(checkpoint, merge=True, unquantized=True).write(tmp_path / "unquantized")
    in_peft = loss_of(peft.PeftModel.from_pretrained(load(base), run.folder / "final")).item()
    assert loss_of(load(tmp_path / "unquantized")).item() == pytest.approx(in_peft, abs=1e-5)
    assert abs(in_peft - trained) > 1e-4

    rounded_base = load(base)
    for name, weight in rounded_base.named_parameters():
        if weight.ndim > 1 and not any(part in name for part in ("embed", "wte", "wpe", "lm_head", ".gate.")):
            weight.data = rounded(LazyTensor.of(weight), Quantization("nf4", model_type == "gpt2")).whole()
    assert run.column("loss")[0] == pytest.approx(loss_of(rounded_base).item(), abs=1e-5)


def test_dora_starts_as_the_model_of_init_from_and_goes_on_from_its_own_adapter(train_here, tmp_path):
    base, other = save_model(tmp_path / "base", "llama", LLAMA), tmp_path / "other"
    save_model(other, "llama", LLAMA | {"initializer_range": 0.2})
    first = train_here(on_tokens(base, lora=DORA, init_from=str(other)))
    assert first.column("loss")[0] == pytest.approx(loss_of(load(other)).item(), abs=1e-5)
    second = train_here(on_tokens(base, lora=DORA, init_from=str(first.folder)), "second")
    assert second.column("loss")[0] == pytest.approx(first.column("eval_loss")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"lora": None}}, "only with model.lora"),
        ({"backend": BACKENDS["zero3"]}, "fsdp shards them"),
    ],
)
def test_what_cannot_be_quantized_is_refused(changes, message, train_here, tmp_path):
    content = on_tokens(save_model(tmp_path / "base", "llama", LLAMA), quantize="nf4")
    with pytest.raises((InvalidConfig, UserError), match=message):
        train_here(recipe(content, **changes))


def test_importing_bitsandbytes_fetches_nothing(tmp_path, monkeypatch):
    """The real one asks only on CPUs that have bf16."""
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", fetcher := object())
    require("peft", "hf")
    assert sys.modules.pop("bitsandbytes").kernels is None and sys.modules["kernels"] is fetcher
