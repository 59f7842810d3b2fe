"""From a prompt to the tokens that a model was trained to see, and from its tokens back to text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardtrain.config.schema.data import is_jinja
from shardtrain.data.formats.chat.samples import PlacedImage
from shardtrain.data.formats.chat.template import Template, Turn
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.data.preparing.framing import FramingTokenizer
from shardtrain.data.preparing.tokenizer import CHAT_TEMPLATE_FILE, ByteTokenizer, Tokenizer, open_tokenizer
from shardtrain.errors import UserError
from shardtrain.hf.processor import Processor, has_processor
from shardtrain.hf.towers import takes_images
from shardtrain.inference.language_model import LanguageModel

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_REPLY = "A reply."
_WHOLE = 2**31  # tokens: a prompt is never cut


@dataclass(frozen=True)
class Posed:
    ids: list[int]
    end_tokens: set[int | None]
    end_text: str = ""  # with which the template ends a reply
    continued: str | None = None  # the prompt, if what is written goes on from it
    hidden_tokens: tuple[int | None, ...] = ()
    images: Sequence[PlacedImage] = ()


def open_saved_tokenizer(model: LanguageModel, given: str | None) -> Tokenizer:
    saved = model.saved
    if given is None and any((saved.assets / name).exists() for name in _TOKENIZER_FILES):
        given = str(saved.assets)
    elif given is None and saved.base:
        given = saved.base.source
    elif given is None and (model.vocab_size > 256 or saved.settings.get("data.format") in (None, "tokens")):
        raise UserError(f"{saved.path} has no tokenizer. Give --tokenizer: bytes, a hub id or a folder.")
    if model.has_encoder:
        return FramingTokenizer(given, trust_remote_code=False)
    if given == str(saved.assets):
        return open_tokenizer(given, None, trust_remote_code=False)
    template = saved.settings.get("data.chat_template")
    if (file := Path(saved.assets, CHAT_TEMPLATE_FILE)).exists():
        template = str(file)
    elif template and not is_jinja(template):  # a file, of which earlier releases kept no copy for bytes
        raise UserError(f"{saved.path} lacks its chat template. Copy {template} to {file}.")
    return open_tokenizer(given, template, trust_remote_code=False)


def open_saved_vision(model: LanguageModel, tokenizer: Tokenizer) -> Vision:
    saved = model.saved
    if not takes_images(model.module) or model.has_encoder:
        raise UserError(f"--image: {saved.path} holds a model that takes no images in a chat.")
    source = str(saved.assets) if has_processor(str(saved.assets)) or not saved.base else saved.base.source
    return Vision(Processor(source, {}, False), tokenizer, saved.settings.get("data.max_image_size"))


def pose(
    prompt: str,
    system: str | None,
    chat: bool | None,
    model: LanguageModel,
    tokenizer: Tokenizer,
    images: Sequence[Path] = (),
) -> Posed:
    settings, template = model.saved.settings, None if model.has_encoder else _template(tokenizer)
    if model.vision:
        if chat is False:
            raise UserError("--image: only a chat has a place for one. Leave out --raw.")
        chat, template = True, model.vision.template
    if chat is None:  # a tokenizer may have a template that this model has never seen
        chat = bool(template) and (bool(system) or settings.get("data.format") not in ("text", "tokens"))
    if (chat or system) and not template:
        raise UserError(f"{'--system' if system else '--chat'}: {model.saved.path} has no chat template.")
    if system and not chat:
        raise UserError("--system: a raw prompt has no system message. Leave out one of the two.")
    ends = {*model.end_tokens, tokenizer.token_id(tokenizer.eos_token)}
    if isinstance(tokenizer, FramingTokenizer):
        (source,) = tokenizer.framed([(settings.get("data.source_prefix") or "") + prompt], _WHOLE)
        posed = Posed(source.ids.tolist(), ends, hidden_tokens=tuple(tokenizer.special_tokens.values()))
    elif chat and template:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        text, end_text = _render(Template(tokenizer, template), messages)
        posed = Posed(tokenizer.encode([text])[0].tolist(), ends, end_text)
        if model.vision:
            ids, placed = model.vision.question(tokenizer, messages, images, "--image")
            posed = Posed(ids, ends, end_text, images=placed)
    else:
        adds_bos = tokenizer.adds_bos if (setting := settings.get("data.add_bos")) is None else setting
        ids = tokenizer.encode([(tokenizer.bos_token if adds_bos else "") + prompt])[0].tolist()
        posed = Posed(ids or tokenizer.separator.tolist(), ends, continued=prompt)
    if (largest := max(posed.ids, default=0)) >= model.vocab_size:
        raise UserError(f"The prompt has token {largest}, and the model only {model.vocab_size:,} tokens.")
    return posed


def _template(tokenizer: Tokenizer) -> str | None:
    try:
        return tokenizer.chat_template
    except UserError:
        tokenizer.encode([""])  # unless it is the tokenizer itself that does not load
        return None


def _render(template: Template, messages: list[Turn]) -> tuple[str, str]:
    """The text that asks for a reply, and the text that would follow one."""
    try:
        asked = template.render(messages, {}, prompt=True)
        answered = template.render([*messages, {"role": "assistant", "content": _REPLY}], {})
    except Exception as error:  # a template raises what it likes
        raise UserError(f"The chat template refuses this prompt: {error}") from error
    after = answered.rpartition(_REPLY)[2] if _REPLY in answered else ""
    return asked, after.strip() or after


class Transcript:
    """Shows text as it is written, but for what may yet turn out to be half a character, or a reply's end."""

    def __init__(self, posed: Posed, tokenizer: Tokenizer, show: Callable[[str], None]) -> None:
        self._posed, self._tokenizer, self._show = posed, tokenizer, show
        # Some tokenizers drop the space before a text's first word.
        self._ids = [] if posed.continued is None else list(posed.ids)
        self._skipped = len(tokenizer.decode(self._ids))
        self._text, self._shown = "", 0
        self._known = 256 if isinstance(tokenizer, ByteTokenizer) else tokenizer.vocab_size
        self._lead = posed.continued or ""

    def add(self, token: int) -> bool:
        """Returns whether the text is over."""
        if token in self._posed.end_tokens:
            return True
        if token < self._known and token not in self._posed.hidden_tokens:  # a model may have spare rows
            self._ids.append(token)
        self._text, end = self._tokenizer.decode(self._ids)[self._skipped :], self._posed.end_text
        if end and end in self._text:
            self._text = self._text.partition(end)[0]
            return True
        self._show_up_to(len(self._text.rstrip("\N{REPLACEMENT CHARACTER}")) - len(end))
        return False

    def finish(self) -> None:
        self._show_up_to(len(self._text))

    def _show_up_to(self, length: int) -> None:
        length = max(length, self._shown)
        self._show(self._lead + self._text[self._shown : length])
        self._lead, self._shown = "", length
