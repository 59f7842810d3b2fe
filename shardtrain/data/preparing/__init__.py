"""What the formats share: finding files, reading rows, tokenizers and the cache."""
