"""Which weights a reference or a teacher has, and which teachers are refused."""

import pytest
import transformers
from tokenizers import Tokenizer, models

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import UserError
from shardtrain.sizing import size_job
from shardtrain.verify.comparison import Comparison, Verdict
from tests.support.frozen import HELD_OUT, base_recipes, dpo_loss, load_model, plain_loop, save_model
from tests.support.oracle import assert_matches
from tests.support.ranks import recipe, write_recipe

LORA = {"r": 2, "alpha": 8}


@pytest.fixture
def bases(tmp_path):
    return base_recipes(tmp_path)


@pytest.fixture
def plan_of(tmp_path):
    return lambda content, ranks=1: plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(ranks))


@pytest.mark.parametrize(("task", "folder"), [("dpo", "model"), ("distill", "teacher")])
def test_a_resume_notices_one_changed_weight(train_here, bases, tmp_path, task, folder):
    train_here(bases[task], stop_after=1)
    model = load_model(tmp_path / folder)
    model.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1e-3
    model.save_pretrained(tmp_path / folder)
    with pytest.raises(UserError, match="the weights of its reference or teacher"):
        train_here(bases[task])


def test_the_reference_is_what_init_from_names_also_after_a_resume(train_here, bases):
    first = train_here(bases["distill"], "first")
    second = recipe(bases["dpo"], model={"init_from": str(first.folder)})
    train_here(second, stop_after=2)
    assert_matches(train_here(second), plain_loop(second, load_model(first.folder / "final"))[0])


def test_an_adapter_that_is_carried_on_is_part_of_the_reference(train_here, bases):
    first = train_here(
        recipe(bases["distill"], model={"lora": LORA}, optimizer={"name": "sgd", "lr": 1}), "first"
    )
    second = train_here(recipe(bases["dpo"], model={"lora": LORA, "init_from": str(first.folder)}))
    loss, _ = dpo_loss(*(load_model(run.folder / "final") for run in (second, first)), HELD_OUT)
    assert second.column("reward_margin")[0] == 0
    assert second.column("eval_loss")[-1] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("task", ["dpo", "distill"])
def test_verify_passes(world, bases, plan_of, task):
    assert Comparison(plan_of(bases[task]), world, steps=2).check("fsdp").verdict is Verdict.OK


def test_deep_counts_the_second_model(bases, plan_of):
    own, teachers = (
        load_model(bases["distill"][a][b]).num_parameters() for a, b in (("model", "hf"), ("task", "teacher"))
    )
    for task, frozen in (("dpo", own), ("distill", teachers)):
        memory = size_job(plan_of(bases[task], 2), None).as_json()["memory"]
        assert memory["ddp"]["weights"] == 4 * (own + frozen) == 2 * memory["fsdp"]["weights"]
        assert memory["ddp"]["activations"]
    adapted = size_job(plan_of(recipe(bases["dpo"], model={"lora": LORA})), None).as_json()
    assert adapted["memory"]["ddp"]["weights"] == 4 * adapted["parameters"]


def with_tokenizer(folder, letters, **changes):
    words = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return save_model(folder, **changes)


def test_a_teacher_must_read_the_same_tokens(bases, plan_of, tmp_path):
    letters = [chr(code) for code in range(32, 127)]
    own = with_tokenizer(tmp_path / "own", letters)

    def size(teacher, tokenizer=own):
        content = recipe(bases["distill"], task={"teacher": teacher}, data={"tokenizer": tokenizer})
        return size_job(plan_of(content), None)

    assert size(with_tokenizer(tmp_path / "padded", letters, vocab_size=128)).model.frozen.elements
    with pytest.raises(UserError, match="token 0 is '~' there, and ' ' here"):
        size(with_tokenizer(tmp_path / "other", letters[::-1]))
    with pytest.raises(UserError, match="has a vocabulary of 300, and the model one of 256"):
        size(save_model(tmp_path / "larger", vocab_size=300), "bytes")
    with pytest.raises(UserError, match="the teacher takes at most 16 tokens"):
        size(save_model(tmp_path / "short", max_position_embeddings=16))
    with pytest.raises(UserError, match=r"^task\.teacher: "):
        size(str(tmp_path))
    (tmp_path / "teacher" / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"^task\.teacher: cannot load the weights"):
        size(str(tmp_path / "teacher"))
