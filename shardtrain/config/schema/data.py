"""The `data` section."""

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic_core import PydanticCustomError

from shardtrain.config.schema.base import AnyCase, Auto, Count, Natural, Number, Positive, Reference, Section

# A path or glob; `hf:ID`, `hf:ID:SPLIT` or `hf:ID:SUBSET:SPLIT` for `datasets`; `builtin:python-stdlib`.
Files = str | Annotated[list[str], Field(min_length=1)]

Format = Literal["text", "chat", "tokens", "images", "labelled", "pairs", "preferences", "tagged"]

ROW_FORMATS = ("chat", "labelled", "pairs", "preferences", "tagged")
DEFAULT_SEQ_LEN = 128  # of a window of `text` or `tokens`

# The keys that have an effect in only some formats.
FORMAT_KEYS = {
    "text": ("text_field", "add_bos", "encoding"),
    "chat": ("chat_template", "split_chats", "pack", "overlong", "encoding"),
    "preferences": ("chat_template", "overlong", "encoding"),
    "tokens": ("token_dtype",),
    "images": ("image_size", "image_processor", "augment"),
    "labelled": ("text_field", "text_pair_field", "label_field", "encoding"),
    "tagged": ("tokens_field", "tags_field", "encoding"),
    "pairs": (
        "source_field",
        "target_field",
        "negative_field",
        "source_prefix",
        "src_lang",
        "tgt_lang",
        "encoding",
    ),
}


def is_jinja(chat_template: str) -> bool:
    """Whether `data.chat_template` is a template itself, rather than a path."""
    return "{{" in chat_template or "{%" in chat_template


def _codec(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise PydanticCustomError(
            "encoding", "expected an encoding, such as utf-8, cp1252 or cp1250"
        ) from None
    return codecs.lookup(name).name


class MixtureSource(Section):
    """One source of `data.mixture`."""

    train: Files
    """Its files, in the section's `format`."""
    weight: Positive = 1.0
    """Its share of the samples, relative to the other weights."""


class DataConfig(Section):
    """What to train on. Give `format` or `factory`."""

    format: Annotated[Format | None, AnyCase] = None
    """How to read `train` and `eval`."""
    train: Files | None = None
    """Paths or globs; `hf:ID[@REVISION][[:SUBSET]:SPLIT]` of the hub; or `builtin:python-stdlib`."""
    mixture: Annotated[list[MixtureSource], Field(min_length=1)] | None = None
    """Weighted sources, in place of `train`."""
    eval: Files | None = None
    """Held-out data, written like `train`."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1), Number] | None = None
    """Hold out this share of the training data, in place of `eval`."""
    group_copies: bool = True
    """Keep copies of a text, and rows with one prompt, on one side of `eval_fraction`."""
    seq_len: Count | None = None
    """Tokens in a window of `text` or `tokens` (default: 128). The most in a row (default: the model's)."""
    encoding: Annotated[str, AfterValidator(_codec)] | None = None
    """Of the text files, such as `cp1250`. Default: detected."""
    tokenizer: str | None = None
    """`bytes`, a hub id or a folder. Default: the `hf` model's own, else `bytes`."""
    special_tokens: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Tokens to add to the tokenizer, such as `<tool>`. They get rows in the model, which LoRA trains too."""
    text_field: str = "text"
    """`text` and `labelled` only. The column or key that holds the text, in files of rows."""
    text_pair_field: str | None = None
    """`labelled` only. The column of a second text. Default: `text_pair`, where there is one."""
    label_field: str = "label"
    """`labelled` only. The column of the class, a list of classes, or the number to predict."""
    tokens_field: str | None = None
    """`tagged` only. The column of a row's words. Default: `tokens` or `words`."""
    tags_field: str | Count | None = None
    """`tagged` only. Default: `tags`, `ner_tags` or `labels`. In a CoNLL file a column's number, from 1."""
    source_field: str | None = None
    """`pairs` only. Default: `source`, `anchor`, `prompt`, or a question with its `input` and `context`."""
    target_field: str | None = None
    """`pairs` only. Default: `target`, `positive`, `pos`, `completion`, `output`, `response` or `answer`."""
    negative_field: str | None = None
    """`pairs` for `contrastive` only. A hard negative or a list of them. Default: `negative(s)` or `neg`."""
    source_prefix: str = ""
    """`pairs` only. Goes before each source, such as `"summarize: "` for T5."""
    src_lang: str | None = None
    """`pairs` only. The sources' language, for a tokenizer that tags texts with theirs, as NLLB's does."""
    tgt_lang: str | None = None
    """`pairs` only. The targets' language, in the tokenizer's code, such as `fra_Latn`."""
    add_bos: bool | None = None
    """`text` only. Start each document with BOS. Default: as the tokenizer does."""
    token_dtype: Annotated[Literal["uint16", "uint32"], AnyCase] = "uint16"
    """`tokens` only. The type of an id in a .bin file."""
    chat_template: str | None = None
    """`chat` and `preferences`. `chatml`, `llama3`, Jinja, or a file of it. Default: the tokenizer's."""
    split_chats: bool = True
    """`chat` only. If the template drops earlier replies' reasoning, learn those in further samples."""
    pack: bool = False
    """`chat` only. Fill each sample of `seq_len` tokens with several chats that do not see each other."""
    overlong: Annotated[Literal["cut", "drop"], AnyCase] = "cut"
    """`chat` and `preferences`. What to do with a chat longer than `seq_len`."""
    image_size: Count = 32
    """`images` without a processor only. Images are resized to a square of this side."""
    image_processor: str | None = None
    """`images` only. A hub id or a folder whose preprocessing to use. Default: the `hf` model's own."""
    augment: list[Literal["crop", "flip"]] = Field(default_factory=list)
    """`images` only. Random changes to training images: a crop of at least half, a left-right flip."""
    shuffle: bool = True
    """Draw a new order for each epoch."""
    drop_last: bool = False
    """Skip an epoch's short last batch. Otherwise it is trained on, at its true weight."""
    factory: Reference | None = None
    """Your own data: `dataset(split, **args)` returns a Dataset, a DataLoader, or None for no such split."""
    args: dict[str, Any] = Field(default_factory=dict)
    """`factory` only. Its arguments."""
    collate: Reference | None = None
    """Your own `collate(samples) -> batch`."""
    already_sharded: Annotated[bool | None, Auto] = None
    """Whether your IterableDataset gives each rank its own samples. `auto` compares the ranks' streams."""
    workers: Annotated[Natural | None, Auto] = None
    """Loading processes on each rank. `auto`: a DataLoader's own, else 2 on a GPU and 0 on a CPU."""
    cache_dir: str | None = None
    """`format` only. Where tokenized data is kept. Default: `shardtrain` in the user's cache folder."""

    @property
    def stated_seq_len(self) -> int | None:
        """`seq_len`, or the default of a window. None where the rows and the model decide."""
        return self.seq_len or (None if self.format in ROW_FORMATS else DEFAULT_SEQ_LEN)
