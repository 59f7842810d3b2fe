"""The ways that datasets give a chat its images, read as one."""

import base64
import binascii
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from shardtrain.config.problems import counted
from shardtrain.data.formats.chat.conversations import IMAGE_COLUMNS, Conversation, said
from shardtrain.data.formats.chat.messages import IMAGE, Message
from shardtrain.data.formats.fields import Fields, decoded
from shardtrain.data.preparing.files import HubDataset

TAG = "<image>"  # LLaMA-Factory's and LLaVA's placeholder

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FILE_URL = "file://"


class RowImage(NamedTuple):
    where: str
    content: Path | bytes


def has_placeholder(fields: Fields, conversation: Conversation) -> bool:
    """Whether the chat says where an image stands, so that it makes no sense without."""
    asked = [message.content for message in conversation.messages if not message.is_reply]
    asked += [text for text, trained in conversation.segments if not trained]
    is_tagged = has_image_column(fields) and any(TAG in text for text in asked)
    return is_tagged or any(message.images for message in conversation.messages)


def has_image_column(fields: Fields) -> bool:
    return any(fields.peek(name) not in (None, "", [], "[]") for name in IMAGE_COLUMNS)


def place_images(fields: Fields, conversation: Conversation) -> Conversation:
    """With an `IMAGE` in its messages for each of its `images`."""
    row, listed = fields.row, _listed(fields)
    messages = _messages(fields, conversation) if listed else conversation.messages
    if not any(message.images for message in messages):
        messages = [_with_tags_as_images(message) for message in messages]
    if listed and not any(message.images for message in messages):
        messages = _with_images_first(messages, len(listed))

    held = [image for message in messages for image in message.images or ()]
    if len(held) != sum(message.content.count(IMAGE) for message in messages):
        raise row.error(f"the chat holds {IMAGE!a}, which is no character. Remove it.")
    if (empty := held.count(None)) != len(listed):
        raise row.error(
            f"the chat has {counted(empty, 'placeholder')} for an image, and the row lists "
            f"{counted(len(listed), 'image')}. Give each placeholder one image, in 'images'."
        )
    in_order = iter(listed)
    images = [RowImage(row.where, _content(fields, next(in_order) if x is None else x)) for x in held]
    segments = [] if listed else conversation.segments
    return replace(conversation, messages=messages, segments=segments, images=images)


def _listed(fields: Fields) -> list[Any]:
    given = [fields.take(name) for name in IMAGE_COLUMNS]
    value: Any = next(filter(None, given), [])
    if isinstance(value, str) and value.startswith("["):  # a table holds a list as JSON text
        value = decoded(value)
    return value if isinstance(value, list) else [value]


def _messages(fields: Fields, conversation: Conversation) -> list[Message]:
    """Only a template can render an image, so a prompt and its completion become a chat."""
    if conversation.segments and not conversation.is_completion:
        raise fields.row.error("'segments' cannot have images. Write the row as 'messages'.")
    turns = zip(("user", "assistant"), conversation.segments, strict=False)
    return [said(role, text) for role, (text, _) in turns] or conversation.messages or []


def _with_tags_as_images(message: Message) -> Message:
    if message.is_reply or not (count := message.content.count(TAG)):
        return message
    return _with_content(message, message.content.replace(TAG, IMAGE), count)


def _with_images_first(messages: list[Message], count: int) -> list[Message]:
    """As TRL does, in the first user's message that is plain text."""
    for index, message in enumerate(messages):
        if message.role == "user" and message.images is None:
            placed = _with_content(message, IMAGE * count + message.content, count)
            return [*messages[:index], placed, *messages[index + 1 :]]
    return messages


def _with_content(message: Message, content: str, images: int) -> Message:
    return message._replace(fields=message.fields | {"content": content}, images=(None,) * images)


def _content(fields: Fields, value: Any) -> Path | bytes:
    row = fields.row
    if isinstance(value, dict):  # `datasets` stores the first two, and OpenAI's part has the third
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise row.error(f"an image must be a path or its bytes, not {json.dumps(value, default=str):.60}.")
    if header := _DATA_URL.match(value := row.string("image", value)):
        try:
            return base64.b64decode(value[header.end() :])
        except (binascii.Error, ValueError) as error:
            raise row.error(f"an image's base64 cannot be read ({error}).") from None
    if value.startswith(_FILE_URL):
        value = unquote(value.removeprefix(_FILE_URL))
    elif _URL.match(value.lstrip()):
        raise row.error("an image is a URL, and none is ever fetched. Download it, and give its path.")
    source = fields.source
    folder = (
        Path(source.name.partition(":")[0]) if isinstance(source, HubDataset) else source and source.parent
    )
    return (folder or Path()).absolute() / value
