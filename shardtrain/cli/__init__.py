"""The `shardtrain` program. Each command is the function of its name in the file of its name."""

import importlib
import logging
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from shardtrain import __version__
from shardtrain.cli.help import PlainCommand
from shardtrain.errors import ShardtrainError
from shardtrain.redaction import redact
from shardtrain.terminal import log, printable, report_failure

COMMANDS = (
    "init",
    "check-config",
    "show-data",
    "prepare",
    "run",
    "eval",
    "generate",
    "verify",
    "slurm",
    "report",
    "export",
    "cache",
    "import-config",
    "schema",
)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = without_local_rank(sys.argv[1:] if arguments is None else arguments)
    _log_plain_lines()
    # Importing only the command that was asked for keeps check-config quick, whatever the others need.
    app = build_app([name for name in arguments[:1] if name in COMMANDS] or COMMANDS)
    try:
        app(arguments, prog_name="shardtrain")
    except ShardtrainError as error:
        if message := str(error):
            report_failure(message)
        sys.exit(error.exit_status)
    except Exception:  # its message may quote a secret
        report_failure(traceback.format_exc().rstrip())
        sys.exit(1)


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_program)
    for command in commands:
        name = command.replace("-", "_")
        function = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        app.command(
            command, cls=PlainCommand, short_help=function.__doc__.partition(". ")[0].rstrip(".") + "."
        )(function)
    return app


def without_local_rank(arguments: Iterable[str]) -> list[str]:
    """Launchers add this flag, deepspeed before the subcommand. They all set LOCAL_RANK too."""
    kept = []
    remaining = iter(arguments)
    for argument in remaining:
        if re.fullmatch(r"--local[-_]rank", argument):
            next(remaining, None)
        elif not re.match(r"--local[-_]rank=", argument):
            kept.append(argument)
    return kept


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardtrain {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train a PyTorch recipe to the same weights on any backend, rank count and optimizer."""


class _PlainLines(logging.Handler):
    """Looks up stderr for each line, so that a progress display that has taken it over stays intact."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(printable(prefix + redact(self.format(record))), file=sys.stderr, flush=True)


def _log_plain_lines() -> None:
    log.handlers = [_PlainLines()]
    log.setLevel(logging.INFO)
    log.propagate = False
