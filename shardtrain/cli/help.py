"""What `--help` prints: whole summaries, values by their usual names, and examples."""

import re
from typing import Any

from typer.core import TyperCommand

EXAMPLES = {
    "init": ["init", "init chat -o my-chat/recipe.yaml"],
    "check-config": ["check-config recipe.yaml --world-size 8", "check-config recipe.yaml --gpu-memory 80GB"],
    "show-data": ["show-data recipe.yaml -n 5"],
    "prepare": ["prepare recipe.yaml"],
    "run": ["run recipe.yaml", "run recipe.yaml optimizer.lr=3e-4 backend.name=fsdp --nproc 8"],
    "eval": ["eval recipe.yaml --weights runs/recipe/best data.eval=test.jsonl"],
    "generate": ['generate runs/recipe "Once upon a time" --temperature 0.8'],
    "verify": ["verify recipe.yaml --nproc 2"],
    "slurm": [
        "slurm recipe.yaml --nodes 4 --time 12:00:00 > job.sbatch",
        "slurm recipe.yaml --prepare --nodes 8 > prepare.sbatch",
    ],
    "report": ["report runs/adamw runs/muon -o compared.html"],
    "export": ["export runs/recipe weights --dtype bf16"],
    "cache": ["cache", "cache prune --older-than 30"],
    "import-config": ["import-config ds_config.json > engine.yaml"],
    "schema": ["schema > recipe.schema.json"],
}
_VALUES = {"int": "N", "integer": "N", "float": "NUMBER", "path": "PATH", "str": "TEXT", "text": "TEXT"}
_RANGE = re.compile(r"(; )?([\d.]+<=?)?x[<>]=?[\d.]+")


class PlainCommand(TyperCommand):
    """typer shows Python's types and its own checks, as in `<list[str]>` and `[x>=1]`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (param for param in self.get_params(ctx) if param.param_type_name == "argument")
        return [*map(_in_usage, arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"argument": [], "option": []}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                sections[param.param_type_name].append(_row(param, *record))
        for kind, rows in sections.items():
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        examples = EXAMPLES[str(self.name)]
        with formatter.section("Examples" if examples[1:] else "Example"):
            formatter.write("".join(f"  shardtrain {example}\n" for example in examples))


def _name_of(argument: Any) -> str:
    return (argument.metavar or argument.name.upper()).replace("[", "").replace("]", "")


def _in_usage(argument: Any) -> str:
    return _name_of(argument) if argument.required else f"[{_name_of(argument)}]"


def _row(param: Any, label: str, text: str) -> tuple[str, str]:
    text = re.sub(r"\s*\[(required)?\]$", "", _RANGE.sub("", text))
    choices = re.search(r"\w+(\|\w+)+", label)
    if choices and not param.metavar:
        text = re.sub(
            r"(  \[.*)?$", lambda end: f" One of: {choices[0].replace('|', ', ')}.{end[0]}", text, count=1
        )
    if param.param_type_name == "argument":
        return _name_of(param), text
    if param.metavar or param.is_flag:
        return label, text
    flags, kind = re.split(r" (?=[<\[A-Z])", label, maxsplit=1)
    item = re.findall("[a-z]+", kind.lower().replace("list", ""))  # a repeated option takes one at a time
    return f"{flags} {'NAME' if choices else _VALUES[item[0]]}", text
