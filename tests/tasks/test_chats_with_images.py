"""Training on chats with images, against transformers' own processors and losses."""

import json
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.loading import draft_recipe
from shardtrain.errors import UserError
from shardtrain.hf.processor import Processor
from shardtrain.hf.towers import for_sound
from shardtrain.verify.export import reload_export
from tests.support import seeing
from tests.support.oracle import assert_matches, in_batches, largest_gap, train
from tests.support.ranks import BACKENDS, recipe, train_all

# In batches of 4, on two ranks: one rank has no image, then no rank has, then each has, then one has no row.
COUNTS = (1, 2, 0, 0, 0, 0, 0, 0, 0, 1, 3, 0, 1)
RATE, STEPS = 0.1, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for name in seeing.CONFIGS:
        seeing.save_model(tmp_path_factory.getbasetemp() / "seeing", name)
    return tmp_path_factory.getbasetemp() / "seeing"


@pytest.fixture(scope="module")
def rows(folder):
    return seeing.write_chats(folder, COUNTS)[1]


def on_chats(folder, name, **sections):
    data = {"format": "chat", "train": str(folder / "chats.jsonl"), "cache_dir": str(folder / "cache")}
    base = {
        "model": {"hf": str(folder / name)},
        "data": data | {"shuffle": False, "workers": 0},
        "batch": {"train_batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"name": "sgd", "lr": RATE, "momentum": 0.9},
        "train": {"steps": STEPS, "max_grad_norm": 1.0},
    }
    return recipe(base, **sections)


def expected_of(folder, name, rows, frozen=()):
    model = seeing.load_model(folder / name)
    for path in frozen:
        model.get_submodule(path).requires_grad_(False)
    return seeing.plain_loop(model, name, folder, rows, 4, STEPS, RATE)


def newest(run):
    return max((run.folder / "checkpoints").glob("step-*"))


@pytest.mark.slow
def test_every_backend_matches_a_plain_loop_with_ranks_that_get_no_image(folder, rows, tmp_path):
    cases = {}
    for name in seeing.CONFIGS:
        for backend in ("ddp", "fsdp", "zero3"):
            cases[f"{name}-{backend}"] = on_chats(folder, name, backend=BACKENDS[backend])
        resumed = on_chats(
            folder, name, output_dir=str(tmp_path / f"{name}-resumed"), batch={"micro_batch_size": 1}
        )
        recomputing = BACKENDS["fsdp"] | {"activation_checkpointing": True}
        cases[f"stopped-{name}"] = recipe(resumed, backend=recomputing, options={"stop_after": 2})
        cases[f"{name}-resumed"] = recipe(resumed, backend=BACKENDS["zero2"], data={"workers": None})
    runs = train_all(tmp_path, 2, cases)
    assert not {case: run.error for case, run in runs.items() if run.error and "stopped" not in case}
    for name in seeing.CONFIGS:
        expected = expected_of(folder, name, rows)
        assert any("vis" in key and not x.equal(expected.initial[key]) for key, x in expected.weights.items())
        for case in ("ddp", "fsdp", "zero3", "resumed"):
            assert_matches(runs[f"{name}-{case}"], expected)


def test_the_projector_alone_is_trained_also_through_steps_with_no_image(folder, rows, train_here):
    frozen = ["model.vision_tower", "model.language_model", "lm_head"]
    run = train_here(on_chats(folder, "llava", model={"freeze": frozen}))
    before = seeing.load_model(folder / "llava").state_dict()
    assert {key.split(".")[1] for key, x in run.weights.items() if not x.equal(before[key])} == {
        "multi_modal_projector"
    }


def test_a_weight_beside_the_tower_rests_with_it_in_a_step_with_no_image(folder, rows, train_here):
    """LLaVA-NeXT's line break. Its images are cut into tiles, as many as suit each."""
    run = train_here(on_chats(folder, seeing.save_model(folder, "llava_next").name, backend=BACKENDS["fsdp"]))
    assert_matches(run, expected_of(folder, "llava_next", rows))


def test_a_frozen_tower_matches_a_plain_loop(folder, rows, train_here):
    run = train_here(on_chats(folder, "qwen3_vl", model={"freeze": ["model.visual"]}))
    assert_matches(run, expected_of(folder, "qwen3_vl", rows, ["model.visual"]))


@pytest.mark.parametrize("freeze", [[], ["model.vision_tower"]])
def test_lora_adapts_the_tower_unless_it_is_frozen(folder, rows, train_here, freeze):
    content = on_chats(
        folder,
        "gemma3",
        model={"lora": {"r": 2}, "freeze": freeze},
        data={"eval": str(folder / "chats.jsonl")},
    )
    run = train_here(content)
    model = peft.PeftModel.from_pretrained(seeing.load_model(folder / "gemma3"), run.folder / "final")
    learnt = [name for name, weight in model.named_parameters() if "lora_B" in name and weight.any()]
    assert any("vision_tower" in name for name in learnt) == (not freeze)
    loss = seeing.plain_loop(model.requires_grad_(), "gemma3", folder, rows, len(rows), 1, 0.0).losses[0]
    assert run.column("eval_loss")[-1] == pytest.approx(loss, rel=1e-5)


def test_dropout_is_the_samples_whatever_images_are_beside_it(folder, rows, train_here):
    content = on_chats(
        folder, "llava", model={"lora": {"r": 2, "dropout": 0.3}}, batch={"dropout_per": "sample"}
    )
    losses = [
        train_here(
            recipe(content, batch={"micro_batch_size": size}, backend=BACKENDS[backend]), backend
        ).column("loss")
        for size, backend in ((1, "fsdp"), (4, "ddp"))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
def test_preferences_with_images_match_a_plain_loop(folder, rows, tmp_path):
    rejected = [{"role": "assistant", "content": [{"type": "text", "text": "no idea"}]}]
    pairs = [
        {
            "prompt": row["messages"][:1],
            "chosen": row["messages"][1:],
            "rejected": rejected,
            "images": row["images"],
        }
        for row in rows
    ]
    (path := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    content = on_chats(
        folder, "qwen3_vl", data={"format": "preferences", "train": str(path)}, task={"beta": 0.5}
    )
    runs = train_all(tmp_path, 2, {name: recipe(content, backend=BACKENDS[name]) for name in ("ddp", "fsdp")})
    (model, reference), own = (
        (seeing.load_model(folder / "qwen3_vl") for _ in range(2)),
        seeing.processor("qwen3_vl"),
    )

    def log_ratio(pair, side):
        chat = seeing.encoded(own, folder, pair["prompt"] + pair[side], pair["images"])
        return (reference(**chat).loss.detach() - model(**chat).loss) * (chat.labels != -100).sum()

    def mean_loss(batch):
        margins = [log_ratio(pair, "chosen") - log_ratio(pair, "rejected") for pair in batch]
        return -F.logsigmoid(0.5 * torch.stack(margins)).mean()

    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    expected = train(model, optimizer, in_batches(pairs, 4), STEPS, mean_loss, clip=1.0)
    for run in runs.values():
        assert largest_gap(run.weights, expected.weights) < 1e-5


@pytest.mark.slow
def test_the_export_is_checked_through_its_own_processor(folder, rows, train_here, tmp_path, all_warm):
    run = train_here(on_chats(folder, "qwen3_vl", data={"image_args": {"image_mean": [0, 0, 0]}}))
    finished, batch = draft_recipe(tmp_path / "run.yaml", ()).finish(), {"input_ids": torch.ones(1, 1).long()}
    (scratch := tmp_path / "scratch").mkdir()
    assert reload_export(finished, newest(run), batch, scratch).in_words.startswith("ok")
    # The control: an export that has lost the setting.
    finished = finished.model_copy(update={"data": finished.data.model_copy(update={"image_args": {}})})
    (scratch := tmp_path / "other").mkdir()
    assert (
        "from the trained model's" in (found := reload_export(finished, newest(run), batch, scratch)).in_words
    )
    assert not found.is_sound


def own_samples(split, with_images):
    pixels = {"pixel_values": torch.ones(3, 8, 8)} if with_images else {}
    return [
        {"input_ids": torch.tensor([1, *[5 if with_images else 9] * 4, 20, 21 + row])} | pixels
        for row in range(4)
    ]


def own_loss(model, batch):
    return model(**batch, labels=batch["input_ids"]).loss


def loss_with_its_own_image(model, batch):
    return own_loss(model, batch) + model.model.vision_tower(torch.ones(1, 3, 8, 8)).last_hidden_state.mean()


def on_own_data(folder, with_images, **model):
    data = {"factory": f"{__file__}:own_samples", "args": {"with_images": with_images}}
    return on_chats(folder, "llava", model=model, train={"steps": 1}) | {"data": data}


@pytest.mark.parametrize(("with_images", "loss"), [(False, None), (False, "own_loss"), (True, "own_loss")])
def test_with_a_users_code_the_towers_are_on_the_device_only_for_images(
    folder, train_here, with_images, loss
):
    run = train_here(on_own_data(folder, with_images, loss=loss and f"{__file__}:{loss}"))
    assert (
        any("vision_tower" in name for name in Checkpoint(newest(run)).manifest.model.shapes) == with_images
    )
    assert run.weights.keys() == seeing.load_model(folder / "llava").state_dict().keys()


def test_code_that_needs_a_tower_all_the_same_is_told_the_key(folder, train_here):
    loss = f"{__file__}:loss_with_its_own_image"
    with pytest.raises(UserError, match="keep_towers: true"):
        train_here(on_own_data(folder, False, loss=loss), "refused")
    assert train_here(on_own_data(folder, False, loss=loss, keep_towers=True)).column("loss")


def tiles_of_smolvlm(split):
    return [row | {"pixel_values": row["pixel_values"][None]} for row in own_samples(split, True)]


@pytest.mark.parametrize(("precision", "lora"), [("bf16", None), ("fp16", {"r": 2})])
def test_a_model_that_casts_images_to_its_own_type_trains_in_16_bits(folder, train_here, precision, lora):
    settings = {"text_config": seeing.TEXT, "vision_config": seeing.VISION, "image_token_id": 5}
    config = transformers.SmolVLMConfig(**settings, scale_factor=1, pad_token_id=0)
    (model := transformers.SmolVLMForConditionalGeneration(config)).save_pretrained(folder / "smolvlm")
    content = on_chats(folder, "smolvlm", model={"lora": lora}, backend={"precision": precision})
    run = train_here(content | {"data": {"factory": f"{__file__}:tiles_of_smolvlm"}})
    expected = own_loss(model, torch.utils.data.default_collate(tiles_of_smolvlm("train")))
    assert run.column("loss")[0] == pytest.approx(expected.item(), rel=0.01)


def test_a_processor_may_answer_in_tensors_and_in_bf16(folder, monkeypatch):
    """As Pixtral's and Llama 4's do, which need torchvision."""
    kind = transformers.LlavaProcessor
    call = kind.__call__

    def in_bf16(*arguments, **keywords):
        output = call(*arguments, **keywords)
        return dict(output) | {"pixel_values": output["pixel_values"].bfloat16()}

    monkeypatch.setattr(kind, "text_kwargs", {"return_tensors": "pt"}, raising=False)
    monkeypatch.setattr(kind, "__call__", in_bf16)
    processor = Processor(str(folder / "llava"), {}, False)
    assert processor.blank_ids == [5] * 4
    assert processor.inputs(torch.tensor([[5] * 4]), [[]])["pixel_values"].dtype == torch.float32
    assert "VideoProcessorMixin" not in vars(transformers.processing_utils.transformers_module)


def test_a_vision_tower_that_also_declares_sound_stays_for_images():
    with torch.device("meta"):
        model = transformers.Gemma4Model(transformers.Gemma4Config(vision_config={}, audio_config={}))
    assert "audio" in model.vision_tower.input_modalities
    assert for_sound(model) == ["audio_tower"]


def token_sum(prompts, completion_ids, images, **_):
    for prompt, paths in zip(prompts, images, strict=True):
        assert len(paths) == str(prompt).count("'image'") and all(Path(path).is_file() for path in paths)
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.mark.slow
def test_grpo_on_images_matches_a_plain_loop_over_its_completions(folder, rows, tmp_path):
    prompts = [{"prompt": rows[n]["messages"][:1], "images": rows[n]["images"]} for n in (1, 2, 0, 10)]
    (path := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    task = {"rewards": [f"{__file__}:token_sum"], "num_generations": 2, "max_completion_length": 4}
    data = {"format": "prompts", "train": str(path)}
    content = on_chats(
        folder, "qwen3_vl", data=data, task=task, train={"steps": 2}, logging={"completions": 9}
    )
    in_lockstep = {
        "backend": BACKENDS["fsdp"],
        "callbacks": [{"factory": "tests.support.rollouts:ShortOfMemory"}],
    }
    runs = train_all(
        tmp_path, 2, {"ddp": recipe(content, data={"workers": 1}), "fsdp": content | in_lockstep}
    )
    assert not any(run.error for run in runs.values()), [run.error for run in runs.values()]
    model, own = seeing.load_model(folder / "qwen3_vl"), seeing.processor("qwen3_vl")

    def mean_loss(lines):
        total = 0
        for line in lines:
            row, ids = prompts[2 * (line["step"] - 1) + line["index"] // 2], line["completion_ids"]
            inputs = seeing.inputs_of(own, folder, row["prompt"], row["images"], add_generation_prompt=True)
            for key, more in {
                "input_ids": ids,
                "attention_mask": [1] * len(ids),
                "mm_token_type_ids": [0] * len(ids),
            }.items():
                inputs[key] = torch.cat([inputs[key], torch.tensor([more])], 1)
            logits = model(**inputs).logits[0, -len(ids) - 1 : -1]
            total += line["advantage"] * F.cross_entropy(logits, torch.tensor(ids), reduction="sum")
        return total / sum(len(line["completion_ids"]) for line in lines)

    lines = list(map(json.loads, (runs["ddp"].folder / "completions.jsonl").read_text().splitlines()))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    expected = train(model, optimizer, in_batches(lines, 4), 2, mean_loss, clip=1.0)
    assert largest_gap(expected.weights, expected.initial) > 1e-3
    for run in runs.values():
        assert largest_gap(run.weights, expected.weights) < 1e-5
