"""The built-in formats. A new one is a `Format`, a line here, and its name and keys in the schema."""

from shardtrain.data.formats.base import Format
from shardtrain.data.formats.chat.format import ChatFormat
from shardtrain.data.formats.images import ImageFormat
from shardtrain.data.formats.labelled import LabelledFormat
from shardtrain.data.formats.masked import MaskedTextFormat
from shardtrain.data.formats.pairs import Seq2SeqFormat
from shardtrain.data.formats.preferences import PreferenceFormat
from shardtrain.data.formats.retrieval import RetrievalFormat
from shardtrain.data.formats.text import TextFormat
from shardtrain.data.formats.tokens import TokenFormat

FORMATS: dict[str, type[Format]] = {
    "text": TextFormat,
    "chat": ChatFormat,
    "preferences": PreferenceFormat,
    "tokens": TokenFormat,
    "images": ImageFormat,
    "labelled": LabelledFormat,
    "pairs": Seq2SeqFormat,
}
# Where a task makes other samples of the same files.
FOR_TASKS: dict[tuple[str, str | None], type[Format]] = {
    ("pairs", "contrastive"): RetrievalFormat,
    ("text", "masked_lm"): MaskedTextFormat,
}
