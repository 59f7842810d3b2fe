"""What transformers does once in a process, for a server to do before it forks."""

from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("llama")  # compiles the patterns of every model
for name in ("auto.tokenization_auto", "auto.processing_auto", "llama.modeling_llama"):
    import_module(f"transformers.models.{name}")
