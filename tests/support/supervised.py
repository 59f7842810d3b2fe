"""Tiny classifiers, masked LMs and encoder-decoders, their data, and transformers' own way to train them."""

import csv
import json
import random

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from tests.support.oracle import train

WORDS = "red green blue cat dog owl runs sits sees the a big small".split()  # noqa: SIM905
CLASSES = ["bad", "good", "mixed"]
ROWS, HELD_OUT, BATCH, STEPS, RATE = (
    11,
    5,
    7,
    3,
    0.1,
)  # so the second step is short, and the third starts again
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer(padded=True):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(specials + WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if not padded:  # as a decoder's
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="[SEP]")
    words.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **dict(
            zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), specials, strict=True)
        ),
    )


def bert(head="SequenceClassification", **settings):
    torch.manual_seed(1)
    sizes = _SIZES | _NO_DROPOUT | {"vocab_size": 18, "initializer_range": 0.2}
    return getattr(transformers, f"BertFor{head}")(transformers.BertConfig(**sizes | settings))


def llama():
    torch.manual_seed(1)
    config = transformers.LlamaConfig(**_SIZES, vocab_size=18, num_labels=3, initializer_range=0.2)
    return transformers.LlamaForSequenceClassification(config)


def t5():
    torch.manual_seed(1)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 18}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, eos_token_id=3)
    return transformers.T5ForConditionalGeneration(config)


def vit(labels=3):
    torch.manual_seed(1)
    config = transformers.ViTConfig(**_SIZES, image_size=8, patch_size=4, num_labels=labels)
    return transformers.ViTForImageClassification(config)


def processor():
    settings = {"image_mean": [0.3, 0.4, 0.5], "image_std": [0.2, 0.3, 0.4]}
    return transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}, **settings)


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(18, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.mix((self.words(input_ids) * attention_mask[..., None]).sum(1)).tanh())


def one_hot_loss(model, batch):
    """transformers chooses the loss by these labels, and by the number of outputs."""
    images, labels = batch
    wanted = nn.functional.one_hot(labels, len(CLASSES))[:, : model.config.num_labels]
    return model(images, labels=wanted.float()).loss


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def rows(count, seed):
    chance = random.Random(seed)

    def text():
        return " ".join(chance.choices(WORDS, k=chance.randint(1, 7)))

    return [
        {"text": text(), "second": text(), "label": CLASSES[n % 3], "score": round(chance.random() * 2, 2)}
        for n in range(count)
    ]


def write_rows(path, table, **columns):
    """`columns` gives each name in the file, and the field that it is."""
    table = [{name: row[field] for name, field in columns.items()} for row in table] if columns else table
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([table[0], *(row.values() for row in table)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table))
    return str(path)


def write_images(folder, count, seed):
    """Returns each image and its class, in the order of their paths."""
    chance, images = np.random.RandomState(seed), []
    for number in sorted(range(count), key=lambda number: number % 3):
        (path := folder / CLASSES[number % 3] / f"{number:02}.png").parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(chance.randint(0, 256, (9 + number, 12, 3), np.uint8))
        image.save(path)
        images.append({"image": image, "label": CLASSES[number % 3]})
    return images


def class_ids(some):
    return torch.tensor([CLASSES.index(row["label"]) for row in some])


def trained(model, batches, held_out):
    """SGD on the loss that the model returns, each batch in one pass."""
    optimizer = torch.optim.SGD(model.train().parameters(), RATE, momentum=0.9)
    expected = train(model, optimizer, batches, len(batches), lambda batch: model(**batch).loss)
    with torch.no_grad():
        output = model.eval()(**held_out)
    expected.eval_loss = output.loss.item()
    return expected, output.logits


def recipe_for(model, data, **sections):
    return {
        "model": model,
        "data": data | {"shuffle": False},
        "batch": {"train_batch_size": BATCH, "micro_batch_size": 2, "uneven": True},
        "optimizer": {"name": "sgd", "lr": RATE, "momentum": 0.9},
        "train": {"steps": STEPS},
    } | sections
