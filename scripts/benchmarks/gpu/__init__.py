"""What scripts/gpu-check runs. `__main__` supervises, and `worker` does the parts; see docs/gpu.md."""

# The most important come first, in case the machine is lent for only a few minutes.
PARTS = (
    "parity",
    "mfu",
    "trainer",
    "resume",
    "logits",
    "chats",
    "experts",
    "lora",
    "qlora",
    "grpo",
    "fsdp",
    "dropout",
    "muon",
    "zero",
    "compile",
    "shampoo",
    "soap",
    "demo",
)
