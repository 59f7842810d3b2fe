"""Check this machine's GPUs: parity with a plain loop, then speed and memory beside their targets.

Results are written as they come. The exit status is 0 only if every check was met or has no target here.
"""

# Only the standard library may be imported here: the rest is installed from --wheels.
import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from scripts.benchmarks.gpu import PARTS, results
from scripts.benchmarks.gpu.results import Check, Status


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--gpus", type=int, default=os.environ.get("GPUS", "1"), help="default: $GPUS, or 1")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="as scripts/gpu-wheels prepares it")
    parser.add_argument("--out", type=Path, metavar="FOLDER", default=Path("runs/gpu-check"))
    parser.add_argument("--timeout", type=float, metavar="SECONDS", default=400, help="for a part (400)")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, only to see that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}.")
    if arguments.gpus < 1:
        parser.error(f"--gpus must be at least 1, not {arguments.gpus}.")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} holds no wheels. Prepare them with scripts/gpu-wheels.")
    wanted = {*arguments.parts, *(["mfu"] if "trainer" in arguments.parts else [])}
    arguments.parts = [part for part in PARTS if part in wanted or not wanted]
    return arguments


def install(wheels: Path, site: Path) -> None:
    """Into a temporary folder that later processes search first. The machine's own packages are untouched."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    if subprocess.run([*pip, "--target", site, *wheels.glob("*.whl")], check=False).returncode:
        python = "{}.{}".format(*sys.version_info)
        sys.exit(f"The wheels did not install. They must come from scripts/gpu-wheels --python {python}.")
    for variable, folder in (("PYTHONPATH", site), ("PATH", site / "bin")):
        os.environ[variable] = os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))


def show_only(gpus: int) -> None:
    """Trainer takes every GPU that it can see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:gpus])


class Supervisor:
    """Runs parts in worker processes, and outlives whatever happens to them."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        arguments.out.mkdir(parents=True, exist_ok=True)
        self.results, self._log = arguments.out / "results.jsonl", arguments.out / "log.txt"
        self.results.touch()
        self._log.touch()
        self._lines_seen = len(results.read(self.results))  # an earlier command's stay in the file
        self._started = time.monotonic()
        self.tally = Counter[str]()

    def run(self, parts: list[str]) -> list[str]:
        """Returns the parts that the worker did not reach."""
        (state_file := self._scratch / "state.json").unlink(missing_ok=True)
        log_size = self._log.stat().st_size
        ending = self._wait_for(self._start_worker(parts), self._arguments.timeout * len(parts))
        if ending is None:
            return []
        if not state_file.exists():
            said = self._log.read_bytes()[log_size:].decode(errors="replace")
            sys.exit(f"{said}The check could not start: {ending}.")
        state = json.loads(state_file.read_text())
        failure = Check("stopped", Status.FAILED, f"{state.get('error', ending)}; see {self._log}")
        results.append(self.results, state["part"], failure, state["machine"])
        self._show_new_results()
        return parts[parts.index(state["part"]) + 1 :]

    def _start_worker(self, parts: list[str]) -> subprocess.Popen[bytes]:
        gpus = self._arguments.gpus
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={gpus}"] if gpus > 1 else []
        orders = {
            "parts": parts,
            "toy": self._arguments.toy,
            "scratch": str(self._scratch),
            "results_file": str(self.results),
        }
        command = [sys.executable, "-u", *launcher, "-m", "scripts.benchmarks.gpu.worker", json.dumps(orders)]
        with self._log.open("a") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _wait_for(self, worker: subprocess.Popen[bytes], timeout_s: float) -> str | None:
        """Returns what went wrong, if anything did."""
        deadline = time.monotonic() + timeout_s
        try:
            while worker.returncode is None and time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(0.5)
                self._show_new_results()
            status = worker.returncode
        finally:
            # A rank takes SIGTERM as a request to finish its step. torchrun needs it, to kill its ranks.
            worker.send_signal(signal.SIGTERM if self._arguments.gpus > 1 else signal.SIGKILL)
            worker.wait()
        if status is None:
            return f"no end after {timeout_s:g} s (--timeout)"
        if status < 0:
            return f"killed by {signal.Signals(-status).name}"
        return f"exit status {status}" if status else None

    def _show_new_results(self) -> None:
        for line in results.read(self.results)[self._lines_seen :]:
            if not self.tally:
                size = ", at toy size" if line["toy"] else ""
                print(f"{line['ranks']} × {line['device']}, torch {line['torch']}{size}")
            self._lines_seen += 1
            self.tally[line["status"]] += 1
            minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
            title = f"{line['part']}: {line['name']}"
            print(f"{minutes:>2}:{seconds:02}  {line['status']:<9}{title:<44} {line['summary']}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker goes too
    show_only(arguments.gpus)
    with tempfile.TemporaryDirectory(prefix="shardtrain-gpu-check-") as scratch:
        if arguments.wheels:
            install(arguments.wheels, Path(scratch, "site"))
        supervisor, waiting = Supervisor(arguments, Path(scratch)), arguments.parts
        while waiting:
            # Alone in a process, a part inherits no other's memory. Toy figures are not worth the imports.
            together = len(waiting) if arguments.toy else 1
            waiting = supervisor.run(waiting[:together]) + waiting[together:]
    counts = ", ".join(f"{count} {status}" for status, count in supervisor.tally.items())
    print(f"{counts}. The figures are in {supervisor.results}.")
    sys.exit(0 if set(supervisor.tally) <= {Status.MET, Status.MEASURED} else 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. The results so far are kept.")
