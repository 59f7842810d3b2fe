"""A run's claim on its output folder."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from filelock import FileLock, Timeout

from shardtrain.config.plan import Plan
from shardtrain.distributed.rendezvous import name_ranks
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.storage import RemotePath, as_path, is_remote, move, remove_tree
from shardtrain.storage.lease import Lease, scratch_of
from shardtrain.storage.mirror import Mirror

STARTED = ".started"
WEIGHT_FOLDERS = ("final", "best", "ema", "checkpoints")
LOCK_PATIENCE_S = 3.0  # the ranks of a killed run may take a moment to notice


def anchored(plan: Plan) -> Plan:
    """With an absolute `output_dir`, since the user's code may change the working folder."""
    output_dir = str(as_path(plan.recipe.output_dir).expanduser().absolute())
    return replace(plan, recipe=plan.recipe.model_copy(update={"output_dir": output_dir}))


def claim(output_dir: Path, world: World) -> AbstractContextManager[Mirror]:
    """Keep other runs out. The result's `local` is the folder for what is appended to, such as logs."""
    return _claim_remote(output_dir, world) if is_remote(output_dir) else _claim_local(output_dir, world)


@contextmanager
def _claim_local(output_dir: Path, world: World) -> Iterator[Mirror]:
    """The system drops the lock of a process that dies, so none goes stale."""
    lock = FileLock(output_dir / ".lock", timeout=LOCK_PATIENCE_S)
    probe = output_dir / f".seen-by-all-{uuid4().hex}"
    is_new = world.is_first and not os.path.lexists(output_dir)
    if world.is_first:
        try:
            output_dir.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            probe.touch()
        except Timeout:
            raise _in_use(output_dir) from None
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {output_dir}: {error.strerror}.") from error
    try:
        seen = world.everyone.gather((output_dir / world.everyone.gather(probe.name)[0]).exists())
        probe.unlink(missing_ok=True)
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise UserError(
                f"output_dir: what rank 0 writes in {output_dir} is not seen by {name_ranks(blind)}. "
                "Choose a folder on a file system that all nodes share."
            )
        yield Mirror(output_dir)
    finally:
        if world.is_first and not (output_dir / STARTED).exists():  # the run was refused
            Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        if is_new:
            with suppress(OSError):  # unless it is empty
                output_dir.rmdir()


@contextmanager
def _claim_remote(output_dir: RemotePath, world: World) -> Iterator[Mirror]:
    lease = Lease(output_dir / ".lock", timeout=LOCK_PATIENCE_S)
    with ExitStack() as stack:
        if world.is_first:
            try:
                lease.acquire()
            except Timeout:
                raise _in_use(output_dir) from None
            except FileNotFoundError:
                raise UserError(f"output_dir: there is no {output_dir.parts[0]}. Create it first.") from None
            stack.callback(lease.release)
        held = world.everyone.gather(lease.claim)[0]
        seen = world.everyone.gather((output_dir / ".lock" / held).is_file())
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise UserError(
                f"output_dir: what rank 0 writes in {output_dir} is not seen by {name_ranks(blind)}. "
                "Give all nodes the same endpoint and credentials."
            )
        stack.enter_context(output_dir.guarded(partial(lease.require, held)))
        scratch = TemporaryDirectory(prefix="shardtrain-", dir=scratch_of(held) if world.is_first else None)
        mirror = Mirror(output_dir, Path(stack.enter_context(scratch), output_dir.name))
        mirror.local.mkdir()
        with mirror.kept_current():
            yield mirror


def _in_use(output_dir: Path) -> UserError:
    return UserError(f"output_dir: another run is using {output_dir}. Stop it, or choose another.")


def recipe_file(output_dir: Path) -> Path:
    """Where the resolved recipe goes: `recipe.yaml`, unless the user has written or edited that file."""
    usual, other = output_dir / "recipe.yaml", output_dir / "recipe.resolved.yaml"
    return other if other.exists() or is_users_recipe(usual) else usual


def is_users_recipe(path: Path) -> bool:
    started = path.with_name(STARTED)
    # The first release wrote no header, and one line in `.started`.
    is_from_first_release = (
        path.name == "recipe.yaml" and started.exists() and "\n" not in started.read_text()
    )
    if is_from_first_release or not path.exists():
        return False
    header, _, rest = path.read_bytes().partition(b"\n")
    return header != _header(rest)


def write_recipe(path: Path, text: str) -> None:
    (draft := path.with_name(".recipe.yaml")).write_bytes(_header(text.encode()) + b"\n" + text.encode())
    draft.replace(path)


def _header(content: bytes) -> bytes:
    return f"# Resolved by shardtrain run. Checksum: {hashlib.sha256(content).hexdigest()[:16]}".encode()


def clear_leftovers(output_dir: Path) -> None:
    """What a killed run was writing or replacing."""
    if is_remote(output_dir):
        output_dir.remove_incomplete(within=rf"({'|'.join(WEIGHT_FOLDERS)}|\.best-\w+|earlier-\d+)/")
    if (old := output_dir / ".best-old").exists() and not (output_dir / "best").exists():
        old.rename(output_dir / "best")  # its replacement never arrived
    for pattern in (".writing-*", ".best-old", ".best-new", ".seen-by-all-*", "trackers.partial"):
        for path in output_dir.glob(pattern):
            with suppress(OSError):
                remove_tree(path) if path.is_dir() else path.unlink()


def set_aside(output_dir: Path, paths: Iterable[Path]) -> Path | None:
    """Move an earlier run's files into a new `earlier-N/`, and return that folder if there were any."""
    paths = [path for path in paths if path.exists()]
    if not paths:
        return None
    folder = next(path for n in count(1) if not (path := output_dir / f"earlier-{n}").exists())
    for path in paths:
        move(path, folder / path.relative_to(output_dir))
    return folder
