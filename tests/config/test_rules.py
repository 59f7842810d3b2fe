"""A setting is honoured or refused, and a refusal says what would work."""

import pytest

from tests.config.support import RECIPE, errors_of, load_recipe

DEEPSPEED = "backend.name=deepspeed backend.deepspeed."


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        ("gradient_cliping=1", "gradient_cliping", "train.max_grad_norm"),
        ("optimiser.lr=1", "optimiser", "Did you mean optimizer?"),
        ("batch.factory=a:b", "batch.factory", "unknown key. Choose from train_batch_size"),
        ("train.args.a=1", "train.args", "unknown key. Choose from steps"),
        ("factory=a:b", "factory", "model.factory, data.factory or schedule.factory?"),
        ("fsdp={wrapping_strategy:~by_block,precision:~mixed}", "fsdp", "backend.name: fsdp"),
        ("backend.fsdp.precision=mixed", "backend.fsdp", "backend.name: fsdp"),
        ("ddp.grad_sync_mode=batch", "ddp", "backend.name: ddp"),
        ("distributed_strategy=fsdp", "distributed_strategy", "backend.name"),
        ("train.warmup_steps=1", "train.warmup_steps", "schedule.warmup_steps"),
        ("optimizer.momentum=0.9", "optimizer.momentum", "sgd and muon"),
        ("optimizer.name=shampo", "optimizer.name", "Did you mean shampoo?"),
        ("optimizer.lr=fast", "optimizer.lr", "expected a number, not 'fast'"),
        ("optimizer.lr=.inf", "optimizer.lr", "finite"),
        ("optimizer.lr=1 optimizer.learning_rate=1", "optimizer.learning_rate", "Keep one"),
        ("train.steps=true", "train.steps", "whole number"),
        ("train.steps=2.5", "train.steps", "whole number"),
        ("train.max_grad_norm=None", "train.max_grad_norm", "write null"),
        ("backend.precision=bf61", "backend.precision", "Did you mean bf16?"),
        ("train=null", "train", "is missing"),
        ("train.steps=1 train.epochs=1", "train.epochs", "Keep one"),
        ("model.name=null", "model", "name, architecture, hf and factory"),
        ("model.architecture=Qwen-3", "model.architecture", "Did you mean qwen3?"),
        ("model.architecture=Qwen/Qwen3-8B", "model.architecture", "model.hf"),
        ("model.architecture=qwen3 model.pretrained=false", "model.pretrained", "model.hf"),
        ("model.name=gpt model.hf=a/b", "model.hf", "Keep one"),
        ("model.lora.r=4", "model.lora", "model.hf"),
        ("model.hf=a/b model.lora.alpah=4", "model.lora.alpah", "Did you mean alpha?"),
        ("model.args.layer=2", "model.args.layer", "Did you mean layers?"),
        ("model.args.dim=30", "model.args.dim", "28 or 32"),
        ("model.args.context=8", "model.args.context", "128"),
        ("model.name=convnet", "data.format", "images"),
        ("data.train=null", "data.train", "is missing"),
        ("data.eval=org/name data.eval_fraction=0.1", "data.eval_fraction", "Keep one"),
        ("data.pack=true", "data.pack", "data.format: chat"),
        ("data.args.n=1", "data.args", "data.factory"),
        ("backend.stage=1", "backend.stage", "backend.name: deepspeed"),
        ("backend.loss_scale=2", "backend.loss_scale", "fp16"),
        ("backend.name=deepspeed backend.offload=all", "backend.offload", "stage 3"),
        ("schedule.min_lr_ratio=0.1", "schedule.min_lr_ratio", "cosine"),
        ("optimizer.name=sgd optimizer.nesterov=true", "optimizer.nesterov", "momentum"),
        ("optimizer.groups=[{match:~a,lr:~-1}]", "optimizer.groups.0.lr", "at least 0"),
        ("optimizer.groups=[{match:~a,momentum:~1}]", "optimizer.groups.0.momentum", "sgd"),
        (
            "optimizer.groups=[{match:~a,decay_embeddings:~true}]",
            "optimizer.groups.0.decay_embeddings",
            "whole",
        ),
        ("optimizer.factory=a:B optimizer.weight_decy=1", "optimizer.weight_decy", "weight_decay"),
        (DEEPSPEED + "gradient_clipping=1", "backend.deepspeed.gradient_clipping", "train.max_grad_norm"),
        (DEEPSPEED + "fp16.enabled=true", "backend.deepspeed.fp16.enabled", "backend.precision"),
        (
            DEEPSPEED + "zero_optimization.stage=3",
            "backend.deepspeed.zero_optimization.stage",
            "backend.stage",
        ),
        (DEEPSPEED + "pipeline.stages=2", "backend.deepspeed.pipeline.stages", "pipeline parallelism"),
        (
            DEEPSPEED + "zero_optimization.round_robin_gradients=true",
            "backend.deepspeed.zero_optimization.round_robin_gradients",
            "default",
        ),
        (DEEPSPEED + "steps_per_prin=2", "backend.deepspeed.steps_per_prin", "steps_per_print?"),
        (DEEPSPEED + "steps_per_print=auto", "backend.deepspeed.steps_per_print", "whole number"),
    ],
)
def test_refusals(recipe, overrides, key, words):
    errors = errors_of(load_recipe, recipe, [override.replace("~", " ") for override in overrides.split()])
    assert list(errors) == [key]
    assert words in errors[key].message


@pytest.mark.parametrize(
    ("backend", "offload"),
    [("name: ddp", "optimizer"), ("name: fsdp", "all"), ("name: deepspeed, stage: 3", "all")],
)
def test_offload_where_it_works(write, backend, offload):
    assert (
        load_recipe(write(f"{RECIPE}backend: {{{backend}, offload: {offload}}}")).backend.offload == offload
    )


def test_a_groups_options_are_read_like_the_optimizers(write):
    groups = "[{match: 'head.*', learning_rate: 1e-3, grafting: SGD, precondition_frequency: 1e2}]"
    (group,) = load_recipe(write(f"{RECIPE}optimizer: {{name: shampoo, groups: {groups}}}")).optimizer.groups
    assert group.model_extra == {"lr": 1e-3, "grafting": "sgd", "precondition_frequency": 100}


def test_a_factory_gets_the_keys_that_it_is_given(write):
    optimizer = "{factory: torch.optim:Adadelta, lr: 1, rho: 0.5, args: {eps: 0.1}}"
    assert load_recipe(write(f"{RECIPE}optimizer: {optimizer}")).optimizer.options() == {
        "lr": 1,
        "rho": 0.5,
        "eps": 0.1,
    }


def test_a_misspelt_key_of_a_reward_is_held_against_a_rewards_keys(recipe):
    errors = errors_of(load_recipe, recipe, ["task.rewards=[{function: 'a:b', wieght: 2}]"])
    assert "Did you mean weight?" in errors["task.rewards.0.wieght"].message
