"""Which samples are held out, which are in each step, and which rank takes them."""
