"""Ranks: starting them, grouping them, and ending them together."""

import signal

# Each asks the ranks to save at the next step and exit.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def stopped_in_set_up(number: int) -> str:
    """That is a failure: a job that was requeued for it would get no further in its next turn."""
    message = f"{signal.Signals(number).name} came during set-up, so nothing was trained or saved."
    if number == signal.SIGUSR1:
        message += " If it was Slurm's warning of the time limit, ask for a longer --time."
    return message
