"""All that is known of transformers' and peft's models."""
