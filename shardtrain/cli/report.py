"""`shardtrain report`."""

from pathlib import Path
from typing import Annotated

import typer

from shardtrain.errors import UserError
from shardtrain.reporting.report import read_run, render_report
from shardtrain.storage import as_path
from shardtrain.terminal import printable

_TITLE = b"<title>shardtrain report</title>"


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The output_dir of each run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one self-contained HTML page that compares runs."""
    output = as_path(output)
    page = render_report([read_run(run) for run in dict.fromkeys(map(as_path, runs))])
    try:
        if output.is_file() and output.stat().st_size and _TITLE not in _beginning(output):
            raise UserError(f"{output} exists, and is not a report. Name another file with -o.")
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from None
    print(printable(f"Wrote {output}."))


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)
