"""The `chat` format: conversations, with the loss on the replies only."""
