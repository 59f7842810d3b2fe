"""The usual reader of each `data.format`. A task may bring its own, in `Task.readers`."""

from shardtrain.data.formats.base import Format
from shardtrain.data.formats.chat.format import ChatFormat
from shardtrain.data.formats.images import ImageFormat
from shardtrain.data.formats.labelled import LabelledFormat
from shardtrain.data.formats.pairs import Seq2SeqFormat
from shardtrain.data.formats.preferences import PreferenceFormat
from shardtrain.data.formats.tagged import TaggedFormat
from shardtrain.data.formats.text import TextFormat
from shardtrain.data.formats.tokens import TokenFormat

FORMATS: dict[str, type[Format]] = {
    "text": TextFormat,
    "chat": ChatFormat,
    "preferences": PreferenceFormat,
    "tokens": TokenFormat,
    "images": ImageFormat,
    "labelled": LabelledFormat,
    "tagged": TaggedFormat,
    "pairs": Seq2SeqFormat,
}
