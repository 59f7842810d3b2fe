"""Ranks: starting them, grouping them, and ending them together."""

import signal

# Each asks the ranks to save at the next step and exit.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
