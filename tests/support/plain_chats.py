"""Chats through transformers' own loss, one at a time, in a plain loop."""

import json

import torch
import transformers

from tests.support.oracle import in_batches, train

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"


def chat_data(chats, seq_len):
    """The `data` section that `plain_loop` stands for."""
    settings = {"tokenizer": "bytes", "chat_template": TEMPLATE, "shuffle": False, "workers": 0}
    return {"format": "chat", "train": str(chats), "seq_len": seq_len, "pack": False} | settings


def write_chats(path, turns):
    rows = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns]
    path.write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    return path


def plain_loop(model_folder, turns, size, steps, optimizer_for, z_loss=0.0, dtype=torch.float32):
    """`turns` are questions and answers, and a multiple of `size` of them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder).train()

    def mean_loss(batch):
        total = count = 0
        for question, answer in batch:
            ids, scored = torch.tensor([[*f"u:{question};a:{answer};".encode()]]), len(answer.encode()) + 1
            labels = ids.masked_fill(torch.arange(ids.numel()) < ids.numel() - scored, -100)
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                output = model(ids, labels=labels, use_cache=False)
            log_z = output.logits[0, -scored - 1 : -1].float().logsumexp(-1)
            total, count = total + scored * output.loss + z_loss * log_z.square().sum(), count + scored
        return total / count

    return train(model, optimizer_for(model), in_batches(turns, size), steps, mean_loss)


def exported_weights(run):
    """By their names in memory."""
    assert run.error is None, run.error
    return transformers.AutoModelForCausalLM.from_pretrained(run.folder / "final").state_dict()
