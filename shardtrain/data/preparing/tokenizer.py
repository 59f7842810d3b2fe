"""Tokenizers: raw bytes, or one of Hugging Face's, which is loaded only if there is work for it."""

import json
import re
import textwrap
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shardtrain.config.chat_templates import STANDARD_TEMPLATES
from shardtrain.config.schema.data import is_jinja
from shardtrain.data.preparing.files import signature
from shardtrain.data.preparing.text_files import open_text
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.files import fetch
from shardtrain.hub import load_tokenizer, split_revision

CHAT_TEMPLATE_FILE = "chat_template.jinja"  # as transformers names it
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")

_BYTES_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}\n\n{% endgeneration %}"
    "{% else %}{{ message.content }}\n\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_SHORT_TEXT = 1 << 14  # characters
_SPARE_TOKENS = 256  # only the last few of a part can differ from the whole text's
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth"}


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def separator(self) -> np.ndarray:
        """What goes between two documents."""

    @property
    def bos_token(self) -> str:
        """Empty if it has none."""

    @property
    def eos_token(self) -> str: ...

    @property
    def adds_bos(self) -> bool:
        """Whether it starts a text with its BOS token when left to itself, as in its model's training."""

    @property
    def added_tokens(self) -> list[str]: ...

    @property
    def new_ids(self) -> tuple[int, ...]:
        """Of the tokens that the recipe adds."""

    @property
    def recipe_template(self) -> str | None:
        """The text of `data.chat_template`."""

    @property
    def chat_template(self) -> str: ...

    @property
    def tool_template(self) -> str:
        """The template for a chat with tools. A few tokenizers have a second one for that."""

    def token_id(self, token: str) -> int | None: ...

    def decode(self, ids: list[int], skip_special: bool = False) -> str: ...

    def parse_reply(self, ids: list[int], prompt: list[int], tools: list[Any]) -> dict[str, Any] | None:
        """As a message, by the tokenizer's `response_template`. None if it has none, or that does not fit."""

    def identity(self) -> Any:
        """JSON that changes when the tokenizer does, and is quick to get."""

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, in the narrowest type that holds the vocabulary. Nothing is added."""

    def encode_with_ends(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each text and, for each token, the index in the text at which it ends."""

    def render(self, template: str, messages: list[dict[str, Any]], prompt: bool, **variables: Any) -> str:
        """A chat as text, with the generation prompt if `prompt`. The template runs in Jinja's sandbox."""

    def save(self, folder: Path) -> None: ...


def open_tokenizer(
    name: str | None, chat_template: str | None, trust_remote_code: bool, special_tokens: Sequence[str] = ()
) -> Tokenizer:
    if special_tokens and name in (None, "bytes"):
        raise UserError("data.special_tokens: `bytes` takes none. Name a tokenizer in data.tokenizer.")
    if standard := STANDARD_TEMPLATES.get(chat_template or ""):
        chat_template, special_tokens = standard.jinja, [*standard.special_tokens, *special_tokens]
    if chat_template and not is_jinja(chat_template):
        with open_text(Path(chat_template)) as file:
            chat_template = file.read()
    if name is None or name == "bytes":
        return ByteTokenizer(chat_template)
    return PretrainedTokenizer(name, chat_template, trust_remote_code, special_tokens)


def enough_of(text: str, tokens: int, tokenizer: Tokenizer, from_end: bool = False) -> str:
    """A part of `text` that has its first `tokens` tokens and some more, so that the rest costs nothing."""
    size = max(_SHORT_TEXT, 8 * tokens)
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        # A tokenizer may make one token of a run of any length, so the search has an end.
        if len(tokenizer.encode([part])[0]) > tokens + _SPARE_TOKENS or size > 256 * max(tokens, 4096):
            return part
        size *= 2
    return text


class ByteTokenizer:
    vocab_size = 256
    separator = np.frombuffer(b"\n", np.uint8)
    bos_token, eos_token, adds_bos = "", "\n", False
    new_ids = ()

    def __init__(self, chat_template: str | None = None) -> None:
        self.recipe_template = chat_template
        self.chat_template = self.tool_template = chat_template or _BYTES_TEMPLATE
        self.added_tokens: list[str] = []
        self._compiled: dict[str, Any] = {}

    def token_id(self, token: str) -> int | None:
        return None

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        return bytes(ids).decode(errors="replace")

    def parse_reply(self, ids: list[int], prompt: list[int], tools: list[Any]) -> dict[str, Any] | None:
        return None

    def identity(self) -> Any:
        return "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_with_ends(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        # In UTF-8, every byte but 10xxxxxx starts a character.
        return [(ids, np.cumsum(ids & 0xC0 != 0x80)) for ids in self.encode(texts)]

    def render(self, template: str, messages: list[dict[str, Any]], prompt: bool, **variables: Any) -> str:
        if template not in self._compiled:
            self._compiled[template] = _compile(template)
        defaults = {"tools": None, "bos_token": self.bos_token, "eos_token": self.eos_token}
        return self._compiled[template].render(
            defaults | variables, messages=messages, add_generation_prompt=prompt
        )

    def save(self, folder: Path) -> None:
        if self.recipe_template:
            (folder / CHAT_TEMPLATE_FILE).write_text(self.recipe_template, encoding="utf-8")


class PretrainedTokenizer:
    def __init__(
        self,
        name: str,
        chat_template: str | None,
        trust_remote_code: bool,
        special_tokens: Sequence[str] = (),
    ) -> None:
        self._name, self.recipe_template, self._trust_remote_code = name, chat_template, trust_remote_code
        self._special_tokens = list(special_tokens)

    @property
    def new_ids(self) -> tuple[int, ...]:
        if not self._special_tokens:
            return ()
        ids = self._loaded.convert_tokens_to_ids(self._special_tokens)
        return tuple(index for index in ids if index > self._largest_stored_id)

    @cached_property
    def vocab_size(self) -> int:
        return max(self._loaded.get_vocab().values()) + 1

    @cached_property
    def separator(self) -> np.ndarray:
        eos = self._loaded.eos_token_id
        return self.encode(["\n"])[0] if eos is None else self._array([eos])

    @property
    def bos_token(self) -> str:
        return self._loaded.bos_token or ""

    @property
    def eos_token(self) -> str:
        return self._loaded.eos_token or ""

    @cached_property
    def adds_bos(self) -> bool:
        return (
            self._loaded.encode("a")[:1] == [self._loaded.bos_token_id] != self.encode(["a"])[0][:1].tolist()
        )

    @cached_property
    def added_tokens(self) -> list[str]:
        return list(self._loaded.get_added_vocab())

    @property
    def chat_template(self) -> str:
        return self._template(tools=None)

    @property
    def tool_template(self) -> str:
        return self._template(tools=[])

    def token_id(self, token: str) -> int | None:
        return self._loaded.get_vocab().get(token)

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        return self._loaded.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def parse_reply(self, ids: list[int], prompt: list[int], tools: list[Any]) -> dict[str, Any] | None:
        if getattr(self._loaded, "response_template", None) is None:
            return None
        try:
            return self._loaded.parse_response(ids, prefix=prompt, tools=tools or None)
        except (ValueError, TypeError):
            return None

    def identity(self) -> Any:
        return (
            [self._files_identity(), self._special_tokens] if self._special_tokens else self._files_identity()
        )

    def _files_identity(self) -> Any:
        if (folder := Path(self._name)).is_dir():
            files = [path for path in sorted(folder.iterdir()) if path.is_file()]
            return signature(path for path in files if path.suffix not in _WEIGHT_SUFFIXES)
        if self._downloaded_commit() is None:
            _ = self._loaded
        return [split_revision(self._name)[0], self._downloaded_commit()]

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [self._array(ids) for ids in self._encode(texts)["input_ids"]]

    def encode_with_ends(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        if not self._loaded.is_fast:
            raise UserError(
                f"data.tokenizer: {self._name} cannot say where its tokens lie in the text, which is how "
                "replies are found. Use a tokenizer that has a tokenizer.json."
            )
        encoded = self._encode(texts, return_offsets_mapping=True)
        return [
            (self._array(ids), np.array([end for _, end in offsets]))
            for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ]

    def render(self, template: str, messages: list[dict[str, Any]], prompt: bool, **variables: Any) -> str:
        return self._loaded.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=prompt, tokenize=False, **variables
        )

    def save(self, folder: Path) -> None:
        self._loaded.save_pretrained(folder)

    @cached_property
    def _loaded(self) -> Any:
        require("transformers", "hf")  # a missing package has its own advice
        advice = "Set data.tokenizer to `bytes`, or to a hub id or folder that has one."
        try:
            tokenizer = load_tokenizer(self._name, self._trust_remote_code)
        except Exception as error:  # `tokenizers` raises plain Exceptions
            reason = textwrap.shorten(str(error), 300)
            raise UserError(
                f"data.tokenizer: cannot load one from {self._name}: {reason} {advice}"
            ) from error
        # From a folder with only a model in it, transformers makes a tokenizer that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"data.tokenizer: {self._name} has no tokenizer files. {advice}")
        if self._special_tokens:
            self._largest_stored_id = max(tokenizer.get_vocab().values())
            tokenizer.add_special_tokens(
                {"extra_special_tokens": self._special_tokens}, replace_extra_special_tokens=False
            )
        if self.recipe_template:
            tokenizer.chat_template = self.recipe_template
        return tokenizer

    def _template(self, tools: list[Any] | None) -> str:
        if not self._loaded.chat_template and (of_processor := fetch(self._name, "chat_template.json")):
            return json.loads(of_processor.read_bytes())["chat_template"]
        if not self._loaded.chat_template:
            raise UserError(f"data.chat_template: the tokenizer of {self._name} has none. Give one here.")
        return self._loaded.get_chat_template(tools=tools)

    def _downloaded_commit(self) -> str | None:
        hub = require("huggingface_hub", "hf")
        name, revision = split_revision(self._name)
        for file in ("tokenizer_config.json", "tokenizer.json", "config.json"):
            try:
                path = hub.try_to_load_from_cache(name, file, revision=revision)
            except ValueError:  # not an id at all, which loading reports
                return None
            if isinstance(path, str):
                return Path(path).parent.name
        return None

    def _encode(self, texts: list[str], **options: bool) -> Any:
        return self._loaded(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )

    def _array(self, ids: list[int]) -> np.ndarray:
        return np.array(ids, np.uint16 if self.vocab_size <= 2**16 else np.uint32)


def _compile(template: str) -> Any:
    """With what transformers offers a template, so that it renders alike without transformers."""
    sandbox = require("jinja2.sandbox", "hf").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML and sorts keys
    functions = {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(GENERATION_TAG.sub(r"{%\1 if true %}{% endif \2%}", template), functions)


def _raise(message: str) -> None:
    raise ValueError(message)
