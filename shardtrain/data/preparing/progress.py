"""Progress of a long preparation: a bar on a terminal, a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

from shardtrain.terminal import format_bytes

Advance = Callable[[int], None]

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def progress(
    action: str, total: int, words: Callable[[int], str] = format_bytes, is_shown: bool = True
) -> Iterator[Advance]:
    """Yield a function to call with each number done, usually of bytes. A total of 0 is an unknown one."""
    # Not through the log, which shows the first rank only: the work falls to whichever rank comes first.
    console = Console(stderr=True, quiet=not is_shown)
    interval = _SECONDS_BETWEEN_REDRAWS if console.is_terminal else _SECONDS_BETWEEN_LINES
    started = time.monotonic()
    done, due = 0, started + interval
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(action, total=total or None)

        def advance(count: int) -> None:
            nonlocal done, due
            done += count
            if time.monotonic() < due or not count:
                return
            due = time.monotonic() + interval
            bar.update(task, completed=done)
            if not console.is_terminal:
                of_total = f" of {words(total)}" if total else ""
                seconds = (time.monotonic() - started) * (total - done) / done
                left = f", {timedelta(seconds=round(seconds))} left" if done < total else ""
                console.out(f"{action}: {words(done)}{of_total}{left}", highlight=False)

        yield advance
