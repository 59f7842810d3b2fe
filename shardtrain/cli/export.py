"""`shardtrain export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Base, size_in_bytes
from shardtrain.errors import UserError
from shardtrain.storage import as_path, is_url
from shardtrain.terminal import log


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"
    source = "source"


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run's folder for its newest one.")],
    output: Annotated[Path, typer.Argument(help="The folder to create.")],
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False, help="Of the written weights.")] = Dtype.fp32,
    merge: Annotated[bool, typer.Option("--merge", help="Fold LoRA adapters into the model.")] = False,
    unquantized: Annotated[
        bool,
        typer.Option(
            "--unquantized", help="Merge a 4-bit run into its base's files, not the rounded weights."
        ),
    ] = False,
    ema: Annotated[bool, typer.Option("--ema", help="Write the average that train.ema kept.")] = False,
    max_file_size: Annotated[str, typer.Option(help="Split the weights into files of this size.")] = "50GB",
    base: Base = None,
) -> None:
    """Write a checkpoint's weights as safetensors, in one process."""
    file_bytes = size_in_bytes(max_file_size, "--max-file-size")
    checkpoint, output = as_path(checkpoint), as_path(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists already. Name a new or empty folder.")
    from shardtrain.backends.precision import DTYPES
    from shardtrain.checkpoint.averaged import AveragedCheckpoint
    from shardtrain.checkpoint.export.contents import needs_whole_model
    from shardtrain.checkpoint.export.weights import Export
    from shardtrain.checkpoint.folder import locate_checkpoint
    from shardtrain.checkpoint.format import EMA, ORIGIN
    from shardtrain.checkpoint.reader import Checkpoint

    source = (AveragedCheckpoint if ema else Checkpoint)(locate_checkpoint(checkpoint))
    source.verify()
    if ema and not source.replicas(EMA):
        raise UserError(f"--ema: {source.path} has no average, since its recipe had no train.ema.")
    if dtype is Dtype.source:
        if ORIGIN not in source.manifest.values:
            raise UserError(f"--dtype: {source.path} does not record its source's. Name bf16, fp16 or fp32.")
        dtype = Dtype(source.manifest.values[ORIGIN]["dtype"])
    if merge or needs_whole_model(source):
        source.find_base(base and (str(as_path(base)) if is_url(base) else base))
    contents = Export(source, DTYPES[dtype], merge, file_bytes, unquantized)
    contents.write(output.absolute())
    if contents.merged_into:
        log.info(f"Merged the adapters into {contents.merged_into}.")
    log.info(f"Wrote the weights of step {source.manifest.progress.step} to {output}.")
