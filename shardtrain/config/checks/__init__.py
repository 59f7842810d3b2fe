"""What makes a recipe invalid: a wrong value, keys that exclude each other, or a key with no effect."""
