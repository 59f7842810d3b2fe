"""Losses over a vocabulary, in chunks, so that the logits never exist whole."""
