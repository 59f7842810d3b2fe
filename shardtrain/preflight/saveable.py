"""Whether a checkpoint can be written."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.preflight.harness import Finding
from shardtrain.terminal import format_bytes


def check_room(output_dir: Path, weight_bytes: int, save_assets: Callable[[Path], None]) -> Finding:
    folder = CheckpointFolder(output_dir).path
    folder = folder if os.path.lexists(folder) else output_dir
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as trial:
            save_assets(Path(trial, "assets"))
        room = shutil.disk_usage(folder)
    except OSError as error:
        return Finding(f"output_dir: cannot write checkpoints in {folder}: {error.strerror}.")
    if room.free < weight_bytes and room.total:  # some file systems report nothing
        return Finding(
            f"output_dir: {folder} has {format_bytes(room.free)} free, and the weights in one checkpoint "
            f"alone take {format_bytes(weight_bytes)}. Free some space, or choose another folder."
        )
    return Finding()
