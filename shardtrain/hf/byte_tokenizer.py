"""The `bytes` tokenizer in transformers' format, so that an exported model can read and write text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardtrain.extras import require

# Byte-level tokenizers spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = iter(range(256, 512))
BYTE_TOKENS = [chr(byte if byte in _PRINTABLE else next(_STAND_INS)) for byte in range(256)]


def byte_level_tokenizer(tokens: Sequence[str], **settings: Any) -> Any:
    """One with no merges. `tokens`, in the order of their ids, has a character for each byte."""
    tokenizers, transformers = require("tokenizers", "hf"), require("transformers", "hf")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        # Spelt out, or a model type's own tokenizer class would add its own beyond the rows.
        **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")) | settings,
    )


def save_byte_tokenizer(folder: Path, chat_template: str | None) -> None:
    byte_level_tokenizer(BYTE_TOKENS, chat_template=chat_template).save_pretrained(folder)
