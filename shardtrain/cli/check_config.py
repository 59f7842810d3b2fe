"""`shardtrain check-config`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.cli.arguments import Overrides
from shardtrain.config.batch import BatchSizes
from shardtrain.config.files.document import Document
from shardtrain.config.files.formats import format_of, read_config
from shardtrain.config.foreign.reading import check, translate
from shardtrain.config.plan import plan_recipe
from shardtrain.config.problems import InvalidConfig, Problem, counted
from shardtrain.config.ranks import Ranks, detect_ranks
from shardtrain.errors import UserError
from shardtrain.storage import as_path
from shardtrain.terminal import log, printable


@dataclass
class _Findings:
    lines: list[str]
    numbers: dict[str, Any]
    warnings: list[Problem]


def check_config(
    file: Annotated[Path, typer.Argument(help="A recipe, a DeepSpeed config or an accelerate config.")],
    overrides: Overrides = None,
    world_size: Annotated[
        int | None, typer.Option(help="Ranks over all nodes. Default: the launcher's, else the visible GPUs.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="Nodes that the ranks are spread over.")] = None,
    deep: Annotated[
        bool,
        typer.Option("--deep", help="Also build the model without weights, open the data and size the job."),
    ] = False,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Say what fits in this, such as 80GB. Implies --deep.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, also on failure.")] = False,
) -> None:
    """Find a recipe's mistakes, and say what it means. It needs no GPU."""
    try:
        with redirect_stdout(sys.stderr):  # users' factories and engines print as they load
            memory = None if gpu_memory is None else _parse_memory(gpu_memory)
            document = read_config(file)
            if format_of(document.values) == "recipe":
                ranks = _spread(detect_ranks(world_size), nodes)
                findings = _check_recipe(file, overrides or (), ranks, deep or memory is not None, memory)
            elif deep or memory is not None:
                raise UserError(
                    "Only a recipe has a model to size. Make one with `shardtrain import-config`."
                )
            else:
                findings = _check_foreign(document, overrides or (), world_size, nodes)
    except UserError as error:
        invalid = error if isinstance(error, InvalidConfig) else InvalidConfig([Problem("", str(error))])
        if as_json:
            _print_json(invalid.errors, invalid.warnings, {})
            raise typer.Exit(error.exit_status) from None
        for problem in invalid.warnings:
            log.warning("%s", problem)
        raise
    if as_json:
        _print_json([], findings.warnings, findings.numbers)
        return
    print(printable("\n".join(findings.lines)), flush=True)
    for problem in findings.warnings:
        log.warning("%s", problem)
    caveat = f", with {counted(len(findings.warnings), 'warning')}" if findings.warnings else ""
    print(printable(f"{file} is a valid {findings.numbers['format']}{caveat}."))


def _check_recipe(
    file: Path, overrides: Sequence[str], ranks: Ranks, deep: bool, memory: int | None
) -> _Findings:
    plan = plan_recipe(file, overrides, ranks)
    if not CheckpointFolder(as_path(plan.recipe.output_dir).expanduser()).published():
        plan.require_stated_replicas()
    findings = _Findings(plan.describe(), _numbers("recipe", ranks, plan.batch, plan.replicas), plan.warnings)
    dims = plan.dims
    findings.numbers |= {"tensor_parallel": dims.tp, "context_parallel": dims.cp, "expert_parallel": dims.ep}
    if plan.recipe.train.steps:
        findings.numbers["steps"] = plan.recipe.train.steps
    if deep:
        from shardtrain.sizing import size_job  # imports torch

        sizes = size_job(plan, memory)
        findings.lines += ["", *sizes.lines()]
        findings.numbers |= sizes.as_json()
    return findings


def _check_foreign(
    document: Document, overrides: Sequence[str], world_size: int | None, nodes: int | None
) -> _Findings:
    config = translate(document, overrides)
    if world_size is None and config.processes:
        ranks = Ranks(config.processes, "the file", config.processes // config.machines)
    else:
        ranks = detect_ranks(world_size)
    checked = check(config, _spread(ranks, nodes))
    numbers = _numbers(f"{format_of(document.values)} config", checked.ranks, checked.batch, checked.replicas)
    numbers["grad_accum_steps"] = numbers["grad_accum_steps"] or config.recipe.get("batch.grad_accum_steps")
    return _Findings(checked.describe(), numbers, checked.warnings)


def _numbers(kind: str, ranks: Ranks, batch: BatchSizes | None, replicas: int) -> dict[str, Any]:
    return {
        "format": kind,
        "world_size": ranks.size,
        "world_size_source": ranks.source,
        "train_batch_size": batch and batch.train,
        "micro_batch_size": batch and batch.micro,
        "grad_accum_steps": batch and batch.accumulation,
        "replicas": replicas,
    }


def _spread(ranks: Ranks, nodes: int | None) -> Ranks:
    if nodes is None:
        return ranks
    if nodes < 1 or ranks.size % nodes:
        raise UserError(
            f"--nodes {nodes} does not divide {ranks}. --world-size counts the ranks on all nodes."
        )
    return replace(ranks, per_node=ranks.size // nodes)


def _parse_memory(text: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size == 0 or not text.strip()[-1].isalpha():
        raise UserError(f"--gpu-memory takes a size with its unit, such as 80GB or 24GiB, not {text!r}.")
    return size


def _print_json(errors: list[Problem], warnings: list[Problem], numbers: dict[str, Any]) -> None:
    def entry(problem: Problem) -> dict[str, Any]:
        file, line = (problem.origin.file, problem.origin.line) if problem.origin else (None, None)
        return {
            "key": problem.key,
            "message": " ".join(problem.message.split("\n")),
            "file": file and str(file),
            "line": line,
        }

    problems = {"errors": [*map(entry, errors)], "warnings": [*map(entry, warnings)]}
    print(json.dumps({"ok": not errors, **problems, **numbers}, indent=2))
