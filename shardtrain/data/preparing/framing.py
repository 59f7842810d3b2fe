"""Texts as whole inputs: between the special tokens that their model expects, and cut to fit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardtrain.config.problems import did_you_mean
from shardtrain.data.preparing.tokenizer import ByteTokenizer, PretrainedTokenizer, enough_of
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.byte_tokenizer import byte_level_tokenizer

_BYTES_SPECIALS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}


class Framed(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    """Which text of a pair each token is of. All zero unless the tokenizer tells them apart."""
    was_cut: bool


class FramingTokenizer(PretrainedTokenizer):
    """It always has a padding token. Here `bytes` has special tokens too, after its 256."""

    def __init__(
        self,
        name: str | None,
        trust_remote_code: bool,
        languages: dict[str, str] | None = None,
        added: Sequence[str] = (),
        chat_template: str | None = None,
    ) -> None:
        """`languages` has the recipe's `src_lang` and `tgt_lang`, if it gives them."""
        super().__init__(name or "bytes", chat_template, trust_remote_code, added)
        self._languages, self._takes_words = languages or {}, False

    @property
    def special_tokens(self) -> dict[str, int | None]:
        """Under the names that a model's config has for them."""
        return {key: getattr(self._loaded, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}

    @property
    def pad_id(self) -> int:
        return self._loaded.pad_token_id

    @property
    def mask_id(self) -> int:
        if self._loaded.mask_token_id is None:
            raise UserError(f"data.tokenizer: masked_lm needs a mask token, and {self._name} has none.")
        return self._loaded.mask_token_id

    @property
    def special_ids(self) -> list[int]:
        return self._loaded.all_special_ids

    @cached_property
    def frame(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that go before a text, and after it."""
        encoded = self._loaded("a", return_special_tokens_mask=True)
        ids, own = (
            self._array(encoded["input_ids"]),
            np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0)),
        )
        return ids[: own[0]], ids[own[-1] + 1 :]

    @cached_property
    def separator(self) -> np.ndarray:
        return self.frame[1] if len(self.frame[1]) else super().separator

    def identity(self) -> Any:
        own = self._name if self._name == "bytes" else super().identity()
        return ["framing", own, *self._languages.items()]

    def require_languages(self) -> None:
        """NLLB and mBART tag each text with its language, and take both for English unless told."""
        missing = [key for key in ("tgt_lang", "src_lang") if key not in self._languages]
        if missing and hasattr(self._loaded, "tgt_lang") and not self._came_with_languages:
            raise UserError(
                f"data.{missing[0]}: is missing, and the tokenizer of {self._name} tags each text with its "
                "language. Give data.src_lang and data.tgt_lang, in its codes."
            )

    def framed(
        self,
        texts: list[str],
        limit: int,
        seconds: list[str] | None = None,
        as_targets: bool = False,
        **settings: bool,
    ) -> list[Framed]:
        """Each text, or each pair of a text and a second one, in at most `limit` tokens."""
        self._require_room(limit, pair=seconds is not None)
        from_end = self._loaded.truncation_side == "left"
        texts = [enough_of(text, limit, self, from_end) for text in texts]
        seconds = seconds and [enough_of(text, limit, self, from_end) for text in seconds]

        def encode(places: Any, **options: Any) -> list[tuple[list[int], list[int] | None]]:
            chosen = {"text_target" if as_targets else "text": [texts[place] for place in places]}
            if seconds is not None:
                chosen["text_pair"] = [seconds[place] for place in places]
            encoded = self._loaded(
                **chosen, return_attention_mask=False, verbose=False, **settings, **options
            )
            types = encoded.get("token_type_ids") or [None] * len(places)
            return list(zip(encoded["input_ids"], types, strict=True))

        whole = encode(range(len(texts)))
        long = [place for place, (ids, _) in enumerate(whole) if len(ids) > limit]
        cut = dict(zip(long, encode(long, truncation=True, max_length=limit), strict=True)) if long else {}
        fitting = (cut.get(place, encoded) for place, encoded in enumerate(whole))
        return [
            Framed(self._array(ids), np.array(types or [0] * len(ids), np.uint8), place in cut)
            for place, (ids, types) in enumerate(fitting)
        ]

    def expect_words(self) -> None:
        """Before its first use: a list of words is to give the tokens of their sentence, in an export too."""
        self._takes_words = True

    def framed_words(self, sentences: list[list[str]], limit: int) -> list[tuple[Framed, dict[int, int]]]:
        """Each in at most `limit` tokens, and for each word that has tokens there, the first one's place."""
        if not self._loaded.is_fast:
            raise UserError(
                f"data.tokenizer: {self._name} cannot say which word a token is of. "
                "Use a tokenizer that has a tokenizer.json."
            )
        self._require_room(limit, pair=False)
        space = "" if self._parts_words else " "
        parts = [
            [space * bool(index) + enough_of(word, limit, self) for index, word in enumerate(words[:limit])]
            for words in sentences
        ]
        options = {"is_split_into_words": True, "return_attention_mask": False, "verbose": False}
        results = []
        for words, own, encoding in zip(
            sentences, parts, self._loaded(parts, **options).encodings, strict=True
        ):
            if was_cut := len(encoding) > limit or len(words) > limit:
                (encoding,) = self._loaded([own], truncation=True, max_length=limit, **options).encodings
            starts = {word: place for place, word in reversed([*enumerate(encoding.word_ids)])}
            starts.pop(None, None)
            framed = Framed(self._array(encoding.ids), np.zeros(len(encoding), np.uint8), was_cut)
            results.append((framed, starts))
        return results

    @cached_property
    def _parts_words(self) -> bool:
        """Whether it puts the spaces between a list's words itself."""
        return self._loaded(["a", "b"], is_split_into_words=True)["input_ids"] == self._loaded.encode("a b")

    def _require_room(self, limit: int, pair: bool) -> None:
        if limit <= (added := self._loaded.num_special_tokens_to_add(pair=pair)):
            raise UserError(f"data.seq_len: {limit} leaves no room beside {added} special tokens. Raise it.")

    @cached_property
    def _loaded(self) -> Any:
        if self._name == "bytes":
            tokenizer = _bytes_with_special_tokens()
            tokenizer.chat_template = ByteTokenizer(self.recipe_template).chat_template
        else:
            tokenizer = super()._loaded
        if self._takes_words and tokenizer.is_fast:
            _add_prefix_space(tokenizer)
        if tokenizer.pad_token is None:
            if (spare := tokenizer.eos_token or tokenizer.unk_token) is None:
                raise UserError(f"data.tokenizer: {self._name} has no padding or end token to pad with.")
            tokenizer.pad_token = spare
        self._came_with_languages = getattr(tokenizer, "tgt_lang", None) is not None
        for key, code in self._languages.items():
            _set_language(tokenizer, key, code)
        return tokenizer


def _add_prefix_space(tokenizer: Any) -> None:
    """RoBERTa's and GPT-2's would otherwise run a list's words together."""
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    if hasattr(splitter, "add_prefix_space"):
        splitter.add_prefix_space = tokenizer.add_prefix_space = True
        tokenizer.init_kwargs["add_prefix_space"] = True  # so that it is saved


def _set_language(tokenizer: Any, key: str, code: str) -> None:
    if not hasattr(tokenizer, key):
        raise UserError(f"data.{key}: the tokenizer tags no text with a language. Remove this key.")
    # An unknown code would become the unknown token, without a word.
    codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    if code not in codes and f"__{code}__" not in codes:
        hint = did_you_mean(code, codes) or f" Its codes look like {next(reversed(codes))}."
        raise UserError(f"data.{key}: the tokenizer knows no language {code}.{hint}")
    setattr(tokenizer, key, code)
    tokenizer.init_kwargs[key] = code  # so that it is saved


def _bytes_with_special_tokens() -> Any:
    tokenizers = require("tokenizers", "hf")
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *_BYTES_SPECIALS.values()]
    tokenizer = byte_level_tokenizer(tokens, **_BYTES_SPECIALS)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B </s>",
        special_tokens=[(token, tokens.index(token)) for token in ("<s>", "</s>")],
    )
    return tokenizer
