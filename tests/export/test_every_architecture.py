"""From files that transformers saved, to exports that it and peft load in their place."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.checkpoint.export.weights import Export
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from tests.support.ranks import recipe

peft = pytest.importorskip("peft")
from tests.support.tiny_sources import AUTO_CLASSES, load, loss_of, save_source  # noqa: E402

pytestmark = pytest.mark.slow

CLOSE = {torch.float32: {"abs": 2e-5}, torch.bfloat16: {"rel": 0.02}}
OF_A_CLASSIFIER = {"id2label", "label2id", "problem_type"}


def layout(folder):
    return {key: (x.shape, x.dtype) for key, x in load_file(folder / "model.safetensors").items()}


def settings_in(folder):
    def without_dtype(values):
        return {key: value for key, value in values.items() if key != "dtype"}

    return json.loads((folder / "config.json").read_text(), object_hook=without_dtype)


def exported(run, dtype, merge=False):
    if dtype == torch.float32 and not merge:
        return run.folder / "final"
    Export(Checkpoint(locate_checkpoint(run.folder)), dtype, merge).write(
        out := run.folder / f"{dtype}-{merge}"
    )
    return out


@pytest.mark.parametrize("name", AUTO_CLASSES)
def test_an_export_replaces_its_base(train_here, tmp_path, name):
    content, source = save_source(tmp_path, name), tmp_path / name
    first_loss, layouts = loss_of(name, load(name, source), source), {}
    for dtype in CLOSE:
        load(name, source, dtype=dtype).save_pretrained(again := tmp_path / "again")
        layouts[dtype] = layout(again)
    config = settings_in(source)

    def assert_whole(folder, dtype, loss):
        assert layout(folder) == layouts[dtype]
        assert (model := load(name, folder)).config.dtype == dtype
        assert loss_of(name, model.float(), folder) == pytest.approx(loss, **CLOSE[dtype])
        ours = settings_in(folder)
        assert {key for key in ours | config if ours.get(key) != config.get(key)} <= OF_A_CLASSIFIER

    for lora in (None, {"r": 2}):
        run = train_here(recipe(content, model={"lora": lora}), "lora" if lora else "whole")
        assert run.column("loss")[0] == pytest.approx(first_loss, abs=2e-5)
        (loss,) = run.column("eval_loss")
        assert abs(loss - first_loss) > 2e-4
        for dtype in CLOSE:
            assert_whole(exported(run, dtype, merge=bool(lora)), dtype, loss)
            if lora:
                folder = exported(run, dtype)
                adapter = folder / "adapter" if "Classification" in AUTO_CLASSES[name] else folder
                model = peft.PeftModel.from_pretrained(load(name, source), adapter)
                expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
                assert load_file(adapter / "adapter_model.safetensors").keys() == expected.keys()
                assert loss_of(name, model, folder) == pytest.approx(loss, **CLOSE[dtype])
