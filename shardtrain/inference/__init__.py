"""Using saved weights: evaluating them, and writing text with them."""
