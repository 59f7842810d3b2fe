"""What a model has to know of the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataShape:
    """None where the data does not say."""

    seq_len: int
    vocab_size: int | None = None
    largest_token: int | None = None
    classes: int | None = None
    tokenizer: str | None = None  # `bytes`, a hub id or a folder
    chat_template: str | None = None  # of the `bytes` tokenizer; any other saves its own
    stop_tokens: tuple[int, ...] = ()  # those that the model learns to end a reply with
