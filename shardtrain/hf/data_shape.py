"""What a model has to know of the data."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class DataShape:
    """None where the data does not say."""

    seq_len: int
    vocab_size: int | None = None
    largest_token: int | None = None
    classes: tuple[str, ...] = ()
    tokenizer: str | None = None  # `bytes`, a hub id or a folder
    chat_template: str | None = None  # of the `bytes` tokenizer; any other saves its own
    stop_tokens: tuple[int, ...] = ()  # those that the model learns to end a reply with
    added_tokens: tuple[int, ...] = ()  # those that the recipe adds to the tokenizer
    task: str | None = None
    regression: bool = False
    multi_label: bool = False
    special_tokens: dict[str, int | None] = field(default_factory=dict)  # where they frame and pad a text
    images: bool = False
    image_size: int | None = None  # unless a processor decides it
    chats_have_images: bool = False
    is_text_alone: Callable[[], bool] = field(default=lambda: False, compare=False)  # it may read samples

    @property
    def has_plain_bytes(self) -> bool:
        """Whether the model has to bring the tokenizer into its export."""
        return self.tokenizer == "bytes" and not self.special_tokens
