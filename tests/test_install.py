"""Installed from a wheel or from git, far from the checkout, `init` then `run` trains."""

import shutil
import sys

import pytest

from tests.support.ranks import ROOT, Run, finish, start

pytestmark = pytest.mark.slow


def succeed(*command, **options):
    status, output = finish(start(*command, **options))
    assert status == 0, output
    return output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_its_starter(tmp_path, source):
    shutil.copytree(ROOT / "shardtrain", (project := tmp_path / "project") / "shardtrain")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        package = next((project / "dist").glob("*.whl"))
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
            succeed("git", *command.split(), cwd=project)
        package = f"git+{project.as_uri()}"
    target = tmp_path / "site"
    succeed(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        f"--target={target}",
        package,
    )

    (work := tmp_path / "work").mkdir()
    installed = {"env": {"PYTHONPATH": str(target)}, "cwd": work}
    assert str(target) in succeed(
        sys.executable, "-c", "import shardtrain; print(shardtrain.__file__)", **installed
    )
    succeed(target / "bin" / "shardtrain", "init", "custom", **installed)
    succeed(target / "bin" / "shardtrain", "run", "recipe.yaml", "train.steps=30", **installed)
    succeed(target / "bin" / "shardtrain", "report", "runs/custom", **installed)
    losses = Run(work / "runs" / "custom").column("loss")
    assert len(losses) == 30 and losses[-1] < losses[0]
