"""`shardtrain slurm`."""

import re
import shlex
import sys
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.config.loading import draft_recipe
from shardtrain.config.loading.environment import overrides_with_placeholders
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.errors import Stopped, UserError
from shardtrain.storage import as_path
from shardtrain.terminal import log

_SLURM_TIME = re.compile(r"(?:(?P<days>\d{1,4})-)?(?P<clock>\d{1,6}(:\d\d?){0,2})", re.ASCII)
_DEFAULT_SAVE_SECONDS = 300


def slurm(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes to ask for.")] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=0, help="GPUs on each node; 0 trains on CPUs.")] = 8,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks on each node. Default: one a GPU.")] = None,
    cpus_per_node: Annotated[int | None, typer.Option(min=1, help="CPUs to ask for. Default: all.")] = None,
    time: Annotated[str, typer.Option(help="The time limit of each turn, as sbatch takes it.")] = "04:00:00",
    save_seconds: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Save this long before the limit. Default: 300.")
    ] = None,
    partition: Annotated[str | None, typer.Option(help="The partition to run in.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    job_name: Annotated[str | None, typer.Option(help="Default: the recipe's name.")] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Another sbatch option. Repeatable.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Where node 0 listens. Default: from the job's id.")
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="Restart from the last checkpoint on failure.")
    ] = 0,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Print a job without GPUs that only prepares the data.")
    ] = False,
) -> None:
    """Print an sbatch script that saves before the time limit and requeues itself."""
    if prepare and (nproc or port or max_restarts):
        raise UserError("--nproc, --port and --max-restarts are for training, and not for --prepare.")
    gpus_per_node = 0 if prepare else gpus_per_node
    local_ranks = nproc or gpus_per_node or 1
    if 0 < gpus_per_node < local_ranks:
        raise UserError(f"--nproc {local_ranks} needs as many GPUs, but --gpus-per-node is {gpus_per_node}.")
    directives: dict[str, object] = {
        "job-name": job_name or recipe.stem + "-prepare" * prepare,
        "partition": partition,
        "account": account,
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpus_per_node or None,
        "cpus-per-task": cpus_per_node,
        "exclusive": None if cpus_per_node else True,
        "time": time,
        "signal": f"USR1@{_save_seconds(save_seconds, time)}",
        "requeue": True,
        "open-mode": "append",
    }
    directives |= _other_options(sbatch or [], taken=[name for name, value in directives.items() if value])
    ranks = Ranks(
        nodes * local_ranks, "--nodes and --nproc" if nproc else "--nodes and --gpus-per-node", local_ranks
    )
    plan = None if prepare else plan_recipe(recipe, overrides or (), ranks)
    if plan is None:
        if draft_recipe(recipe, overrides or ()).finish().data.factory:
            raise UserError("--prepare: only a built-in data.format has anything to prepare.")
    elif not any(as_path(plan.recipe.output_dir).expanduser().glob("checkpoints/step-*")):
        plan.require_stated_replicas()
    for override in overrides or ():
        if overrides_with_placeholders([override], {}) != [override] and "${" not in override:
            raise UserError(
                f"{override.partition('=')[0]}: the script would store this secret. Write '${{secret:NAME}}' "
                "in its place, and export NAME before you call sbatch."
            )

    launcher = [
        sys.executable,
        "-m",
        "shardtrain",
        "prepare" if prepare else "run",
        str(recipe.absolute()),
        *(overrides or ()),
    ]
    launcher += [] if prepare else ["--nproc", str(local_ranks)]
    launcher += ["--max-restarts", str(max_restarts)] if max_restarts else []
    cpus = f"--cpus-per-task={cpus_per_node}" if cpus_per_node else "--cpu-bind=none"
    script = (
        resources.files(__package__)
        .joinpath("templates/job.sbatch")
        .read_text(encoding="utf-8")
        .format(
            directives="".join(
                _directive(name, value) for name, value in directives.items() if value is not None
            ),
            folder=shlex.quote(str(Path.cwd())),
            port=f"export MASTER_PORT={port}\n" if port else "",
            launcher=shlex.join(launcher),
            srun_options=f"--ntasks={nodes} --ntasks-per-node=1 {cpus} --kill-on-bad-exit=0",
            stopped=Stopped.exit_status,
        )
    )
    if plan is not None:
        log.info("\n".join(plan.describe()))
        for problem in plan.warnings:
            log.warning("%s", problem)
    print(script, end="")


def time_limit_seconds(text: str) -> int:
    """Slurm reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (match := _SLURM_TIME.fullmatch(text)):
        raise UserError(f"--time takes MINUTES, HH:MM:SS or DAYS-HH:MM:SS, not {text!r}.")
    parts = [int(part) for part in match["clock"].split(":")]
    units = (3600, 60, 1) if match["days"] or len(parts) == 3 else (60, 1)
    return 86400 * int(match["days"] or 0) + sum(
        part * unit for part, unit in zip(parts, units, strict=False)
    )


def _save_seconds(asked: int | None, time: str) -> int:
    limit = time_limit_seconds(time)
    seconds = asked or max(1, min(_DEFAULT_SAVE_SECONDS, limit // 4))
    if seconds >= limit:
        raise UserError(
            f"--time {time} leaves no time to train before the {seconds} seconds kept for saving."
        )
    return seconds


def _other_options(options: list[str], taken: list[str]) -> dict[str, object]:
    parsed: dict[str, object] = {}
    for option in options:
        name, equals, value = option.removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise UserError(f"--sbatch takes a long option of sbatch, such as mem=200G, not {option!r}.")
        if name in taken:
            raise UserError(
                f"--sbatch cannot set {name}, which the script sets. See `shardtrain slurm --help`."
            )
        parsed[name] = value if equals else True
    return parsed


def _directive(name: str, value: object) -> str:
    """sbatch, not the shell, reads these lines. It knows quotes and backslashes, but no line breaks."""
    text = str(value)
    if not text.isprintable():
        raise UserError(f"sbatch's --{name} cannot hold a line break or a control character: {text!r}.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}\n" if value is True else f"#SBATCH --{name}={text}\n"
