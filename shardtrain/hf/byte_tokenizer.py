"""The `bytes` tokenizer in transformers' format, so that an exported model can read and write text."""

from pathlib import Path

from shardtrain.extras import require

# Byte-level tokenizers spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}


def save_byte_tokenizer(folder: Path, chat_template: str | None) -> None:
    tokenizers, transformers = require("tokenizers", "hf"), require("transformers", "hf")
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in _PRINTABLE else next(stand_ins)): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        # Spelt out, or a model type's own tokenizer class would add its own beyond the 256 rows.
        **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
    ).save_pretrained(folder)
