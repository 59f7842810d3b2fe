"""Fill a folder with all that `scripts/gpu-check --wheels` needs on a Linux machine that has only torch.

The versions are those installed here, so run `scripts/setup deepspeed,hf` first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = ("deepspeed", "hf")
# The machine has torch. No check reads through datasets, scores with scikit-learn, or downloads.
LEFT_OUT = {"torch", "datasets", "scikit-learn", "hf-xet"}
MOST_MIB = 56  # so that they and the repository together stay under 64 MiB
SOURCE_ONLY = {"deepspeed"}  # built here: its wheel is pure Python, and compiles its kernels on first use
GLIBC_MINORS = range(17, 29)  # up to manylinux_2_28, which torch's own wheels need


def needed_versions(python: str, machine: str) -> dict[str, str]:
    """pip cannot resolve this itself, because it would fetch torch and its gigabytes of CUDA libraries."""
    target = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    versions, seen = {}, set()

    def add(lines: list[str], extra: str = "") -> None:
        for requirement in map(Requirement, lines):
            name, marker = canonicalize_name(requirement.name), requirement.marker
            if name in LEFT_OUT or (marker and not marker.evaluate(target | {"extra": extra})):
                continue
            versions[name] = metadata.version(name)
            for wanted in ("", *requirement.extras):
                if (name, wanted) not in seen:
                    seen.add((name, wanted))
                    add(metadata.requires(name) or [], wanted)

    add(PROJECT["dependencies"])
    for extra in EXTRAS:
        add(PROJECT["optional-dependencies"][extra])
    return versions


def fetch(versions: dict[str, str], python: str, machine: str, folder: str) -> None:
    def pip(command: str, *options: str, names: set[str]) -> None:
        pins = [f"{name}=={versions[name]}" for name in sorted(names)]
        subprocess.run([sys.executable, "-m", "pip", command, "-q", "--no-deps", *options, *pins], check=True)

    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    target = [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    pip("download", "--only-binary=:all:", f"--dest={folder}", *target, names=set(versions) - SOURCE_ONLY)
    pip("wheel", "--no-build-isolation", f"--wheel-dir={folder}", names=SOURCE_ONLY)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-wheels", description=__doc__)
    parser.add_argument("folder", type=Path)
    here = "{}.{}".format(*sys.version_info)
    parser.add_argument("--python", metavar="X.Y", default=here, help=f"that machine's Python ({here})")
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64", help="its processor")
    arguments = parser.parse_args()
    folder, target = arguments.folder, (arguments.python, arguments.machine)
    if any(folder.glob("*.whl")):
        parser.error(
            f"{folder} already holds wheels, and two versions of one would clash. Name a new folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            fetch(needed_versions(*target), *target, unfinished)
            wheels = [wheel.rename(folder / wheel.name) for wheel in list(Path(unfinished).iterdir())]
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed here. Run scripts/setup {','.join(EXTRAS)} first.")
    except subprocess.CalledProcessError:
        sys.exit(f"pip could not get every wheel for Python {arguments.python} on {arguments.machine}.")
    size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    if size > MOST_MIB:
        largest = ", ".join(x.name.partition("-")[0] for x in sorted(wheels, key=os.path.getsize)[:-6:-1])
        sys.exit(f"The wheels take {size:.1f} MiB, and the limit is {MOST_MIB}. The largest are {largest}.")
    print(f"{len(wheels)} wheels, {size:.1f} MiB. On that machine: scripts/gpu-check --wheels {folder}")


if __name__ == "__main__":
    main()
