"""The `data` section."""

import codecs
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError

from shardtrain.config.schema.base import (
    AnyCase,
    Auto,
    Count,
    Natural,
    NonNegative,
    Number,
    Reference,
    Section,
)

# A path or glob; `hf:ID`, `hf:ID:SPLIT` or `hf:ID:SUBSET:SPLIT` for `datasets`; `builtin:python-stdlib`.
Files = str | Annotated[list[str], Field(min_length=1)]

Format = Literal["text", "chat", "tokens", "images", "labelled", "pairs", "preferences", "tagged", "prompts"]

ROW_FORMATS = ("chat", "labelled", "pairs", "preferences", "tagged", "prompts")
NEXT_TOKEN_FORMATS = ("text", "tokens", "chat")  # those that can share a batch
NAME = r"[\w-]{1,64}"  # of a source or a held-out set, which becomes part of a metric's
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
DEFAULT_SEQ_LEN = 128  # of a window of `text` or `tokens`

_IMAGE_KEYS = ("image_processor", "max_image_size", "image_args")
# The keys that have an effect in only some formats.
FORMAT_KEYS = {
    "text": ("text_field", "add_bos", "encoding", "mask_documents"),
    "chat": ("chat_template", "split_chats", "pack", "overlong", "encoding", *_IMAGE_KEYS),
    "preferences": ("chat_template", "overlong", "encoding", *_IMAGE_KEYS),
    "prompts": ("chat_template", "encoding", *_IMAGE_KEYS),
    "tokens": ("token_dtype", "mask_documents", "eos_token_id"),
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


def _in_bytes(size: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise PydanticCustomError("size", "expected a size, such as 500MB or 5GB") from None


def _name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise PydanticCustomError("name", "expected a name of letters, digits, _ and -")
    return name


def _steps_as_text(weight: Any) -> Any:
    """A recipe's keys are text. From Python they may be numbers."""
    return {str(step): value for step, value in weight.items()} if isinstance(weight, dict) else weight


def _by_step(weight: float | dict[str, float]) -> float | dict[str, float]:
    if isinstance(weight, dict) and not (
        weight and all(re.fullmatch(r"[1-9][0-9]{0,17}", s) for s in weight)
    ):
        raise PydanticCustomError("steps", "expected `step: weight` pairs, with steps that count from 1")
    return weight


Name = Annotated[str, AfterValidator(_name)]
Weight = Annotated[
    NonNegative | dict[str, NonNegative], BeforeValidator(_steps_as_text), AfterValidator(_by_step)
]


class OwnFormat(Section):
    """How some files are read, where that is not as the `data` section says."""

    format: Annotated[Format | None, AnyCase] = None
    """Default: the section's. `text`, `tokens` and `chat` can be mixed."""
    text_field: str | None = None
    """Default: the section's."""
    token_dtype: Annotated[TokenType | None, AnyCase] = None
    """Default: the section's."""


class MixtureSource(OwnFormat):
    """One source of `data.mixture`."""

    train: Files
    """Its files."""
    weight: Weight = 1.0
    """Its share of the samples, relative to the other weights. `{1: 3, 9000: 1}`: from each step on."""
    name: Name | None = None
    """What the log calls it. Default: the name of its file or folder."""

    @property
    def weights(self) -> dict[int, float]:
        """By the step from which each holds. Before the first, the source is not drawn from."""
        given = self.weight if isinstance(self.weight, dict) else {"1": self.weight}
        return {1: 0.0} | {int(step): given[step] for step in sorted(given, key=int)}

    def weight_at(self, step: int) -> float:
        return [weight for first, weight in self.weights.items() if first <= step][-1]


class HeldOutSet(OwnFormat):
    """A named set of `data.eval` that has a format of its own."""

    files: Files
    """Its files."""


class DataConfig(Section):
    """What to train on. Give `format` or `factory`."""

    format: Annotated[Format | None, AnyCase] = None
    """How to read `train` and `eval`."""
    train: Files | None = None
    """Paths or globs; `hf:ID[@REVISION][[:SUBSET]:SPLIT]` of the hub; or `builtin:python-stdlib`."""
    mixture: Annotated[list[MixtureSource], Field(min_length=1)] | None = None
    """Weighted sources, in place of `train`."""
    eval: Files | Annotated[dict[str, Files | HeldOutSet], Field(min_length=1)] | None = None
    """Held-out data, written like `train`. `{web: web.jsonl, code: code/}` also logs each set's loss."""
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
    token_dtype: Annotated[TokenType, AnyCase] = "uint16"
    """`tokens` only. The type of an id in a file that has neither a header nor an .idx to say so."""
    mask_documents: bool = False
    """`text` and `tokens`. A token attends only within its document, and positions start again in each."""
    eos_token_id: Natural | None = None
    """`tokens` only. For `mask_documents`, the id that ends a document. Default: the tokenizer's."""
    chat_template: str | None = None
    """For chats in any format. `chatml`, `llama3`, Jinja, or a file of it. Default: the tokenizer's."""
    split_chats: bool = True
    """`chat` only. If the template drops earlier replies' reasoning, learn those in further samples."""
    pack: bool = False
    """`chat` only. Fill each sample of `seq_len` tokens with several chats that do not see each other."""
    overlong: Annotated[Literal["cut", "drop"], AnyCase] = "cut"
    """`chat` and `preferences`. What to do with a chat longer than `seq_len`."""
    image_size: Count = 32
    """`images` without a processor only. Images are resized to a square of this side."""
    image_processor: str | None = None
    """A hub id or a folder whose preprocessing of images to use. Default: the `hf` model's own."""
    max_image_size: Count | None = None
    """Images in chats. One with a longer side is shrunk to this, before the model's processor gets it."""
    image_args: dict[str, Any] = Field(default_factory=dict)
    """Images in chats. Settings of the image processor, such as `do_image_splitting`. The export has them."""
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
    """Loading processes a rank. `auto`: a DataLoader's own; 2 on a GPU; on a CPU 0, or 1 for images."""
    read_ahead: Annotated[int, Field(ge=0), BeforeValidator(_in_bytes)] = 64_000_000
    """The most that a rank holds of samples that it has fetched from object storage ahead of their step."""
    cache_dir: str | None = None
    """`format` only. Where prepared data is kept; for `text`, also a URL. Default: `~/.cache/shardtrain`."""

    @property
    def stated_seq_len(self) -> int | None:
        """`seq_len`, or the default of a window. None where the rows and the model decide."""
        return self.seq_len or (None if set(self.formats) & set(ROW_FORMATS) else DEFAULT_SEQ_LEN)

    @property
    def lacks_held_out(self) -> bool:
        """As far as the recipe shows: only a factory's own code knows its splits."""
        return bool(self.format) and not (self.eval or self.eval_fraction)

    @property
    def training_files(self) -> dict[str, tuple[Files, "DataConfig"]]:
        """By their key: each source's files, and the settings to read them with."""
        if not self.mixture:
            return {"data.train": (self.train, self)} if self.train else {}
        return {
            f"data.mixture.{i}.train": (each.train, self._as(each)) for i, each in enumerate(self.mixture)
        }

    @property
    def held_out_files(self) -> dict[str, tuple[Files, "DataConfig"]]:
        """Likewise, for each set of `eval`."""
        if not isinstance(self.eval, dict):
            return {"data.eval": (self.eval, self)} if self.eval else {}
        return {
            f"data.eval.{name}": (each.files, self._as(each))
            if isinstance(each, HeldOutSet)
            else (each, self)
            for name, each in self.eval.items()
        }

    @property
    def formats(self) -> list[str]:
        """Of all its files."""
        readers = (self.training_files | self.held_out_files).values()
        return list(dict.fromkeys(filter(None, [config.format for _, config in readers] or [self.format])))

    @property
    def caches_in_bucket(self) -> bool:
        return "://" in (self.cache_dir or "") and not (self.cache_dir or "").lower().startswith("file:")

    @property
    def streams_tokens(self) -> bool:
        """Whether some tokens are read from object storage as they are needed."""
        return (self.caches_in_bucket and "text" in self.formats) or any(
            config.format == "tokens" and "://" in entry
            for files, config in (self.training_files | self.held_out_files).values()
            for entry in ([files] if isinstance(files, str) else files)
        )

    def _as(self, own: OwnFormat) -> "DataConfig":
        changed = own.model_dump(include=set(OwnFormat.model_fields), exclude_none=True)
        return self.model_copy(update=changed) if changed else self
