"""Tiny language models, their data, and plain loops for DPO and distillation that share nothing with ours."""

import copy
import json

import torch
import torch.nn.functional as F
import transformers

from tests.support.oracle import in_batches, train

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZE, STEPS, RATE = 5, 4, 0.05
BETA, ALPHA, TEMPERATURE = 0.2, 0.7, 2.0
WORDS = ["red", "green fish", "a blue one", "no", "seven small owls", "yes", "maybe so", "it rains"]
# 13 pairs in steps of 5: an epoch ends with a short step, in which some ranks have nothing.
PAIRS = [(f"{i}: {WORDS[i % 8]}?", WORDS[(i + 1) % 8], WORDS[(3 * i + 2) % 8]) for i in range(16)]
TRAIN, HELD_OUT = PAIRS[:13], PAIRS[13:]


def turn(role, content):
    return {"role": role, "content": content}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def save_model(folder, seed=0, kind="llama", **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def base_recipes(folder):
    """For `dpo` and for `distill`, with their files in `folder`."""

    def preference(prompt, chosen, rejected):
        replies = {"chosen": [turn("assistant", chosen)], "rejected": [turn("assistant", rejected)]}
        return {"prompt": [turn("user", prompt)], **replies}

    def chat(prompt, chosen, _):
        return {"messages": [turn("user", prompt), turn("assistant", chosen)]}

    def data(name, row):
        files = {
            split: write_rows(folder / f"{name}-{split}.jsonl", [row(*pair) for pair in pairs])
            for split, pairs in (("train", TRAIN), ("eval", HELD_OUT))
        }
        return {"format": name, "tokenizer": "bytes", "chat_template": TEMPLATE, "shuffle": False, **files}

    common = {
        "model": {"hf": save_model(folder / "model")},
        "batch": {"train_batch_size": SIZE, "micro_batch_size": 2, "uneven": True},
        "optimizer": {"name": "sgd", "lr": RATE},
        "train": {"steps": STEPS},
    }
    teacher = save_model(
        folder / "teacher", seed=1, hidden_size=24, num_hidden_layers=3, tie_word_embeddings=True
    )
    distill = {"name": "distill", "teacher": teacher, "alpha": ALPHA, "temperature": TEMPERATURE}
    return {
        "dpo": common | {"task": {"beta": BETA}, "data": data("preferences", preference)},
        "distill": common | {"task": distill, "data": data("chat", chat)},
    }


def _reply_logits(model, prompt, reply):
    before, after = f"<user>{prompt}</><assistant>".encode(), f"{reply}</>".encode()
    logits = model(torch.tensor([list(before + after)])).logits[0]
    return logits[len(before) - 1 : -1], torch.tensor(list(after))


def dpo_loss(model, reference, pairs):
    def reward(prompt, reply):
        own, theirs = (
            F.cross_entropy(*_reply_logits(m, prompt, reply), reduction="sum") for m in (model, reference)
        )
        return BETA * (theirs - own)

    margins = torch.stack([reward(prompt, good) - reward(prompt, bad) for prompt, good, bad in pairs])
    metrics = {"reward_margin": margins.mean(), "reward_accuracy": (margins > 0).float().mean()}
    return -F.logsigmoid(margins).mean(), metrics


def distill_loss(model, teacher, pairs):
    (own, targets), (taught, _) = (
        map(torch.cat, zip(*(_reply_logits(m, *pair[:2]) for pair in pairs), strict=True))
        for m in (model, teacher)
    )
    wanted = (taught / TEMPERATURE).softmax(-1)
    divergence = (wanted * (wanted.log() - (own / TEMPERATURE).log_softmax(-1))).sum(-1).mean()
    plain = F.cross_entropy(own, targets)
    metrics = {"divergence": divergence, "plain_loss": plain}
    return ALPHA * TEMPERATURE**2 * divergence + (1 - ALPHA) * plain, metrics


def plain_loop(recipe, model=None):
    """What the recipe must come to, and its last step's metrics. Every sequence is read alone."""
    model = model or load_model(recipe["model"]["hf"])
    teacher = recipe["task"].get("teacher")
    frozen = (load_model(teacher) if teacher else copy.deepcopy(model)).requires_grad_(False)
    loss_of = distill_loss if teacher else dpo_loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    metrics = {}

    def mean_loss(pairs):
        loss, latest = loss_of(model, frozen, pairs)
        metrics.update(latest)
        return loss

    expected = train(model, torch.optim.SGD(trained, lr=RATE), in_batches(TRAIN, SIZE), STEPS, mean_loss)
    expected.eval_loss = loss_of(model, frozen, HELD_OUT)[0].item()
    return expected, {name: value.item() for name, value in metrics.items()}
