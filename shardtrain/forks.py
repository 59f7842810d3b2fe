"""Keeping a forked process from freeing its parent's garbage.

Garbage may own threads, as a process group does. A fork has none, and joining them crashes or hangs.
"""

import gc
import os
from functools import cache

_was_collecting = True


@cache
def guard_forks() -> None:
    """From now on, a fork collects only the objects that it has made itself."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_disown)


def _pause() -> None:
    """Other libraries' hooks run in the child before ours, and could set off a collection."""
    global _was_collecting
    _was_collecting = gc.isenabled()
    gc.disable()


def _resume() -> None:
    if _was_collecting:
        gc.enable()


def _disown() -> None:
    gc.freeze()
    _resume()
