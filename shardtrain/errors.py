"""The ways a command ends early. Each is shown as one message, without a traceback."""


class ShardtrainError(Exception):
    exit_status = 1


class UserError(ShardtrainError):
    """The input is wrong: running the same command again cannot help."""

    exit_status = 2


class RunError(ShardtrainError):
    """The run cannot go on, for a reason that the message states."""


class Stopped(ShardtrainError):
    """The run saved and stopped on request; the same command resumes it."""

    exit_status = 75  # EX_TEMPFAIL


def first_line(error: Exception) -> str:
    """Of a library's error, to quote in one of these."""
    return str(error).strip().partition("\n")[0]
