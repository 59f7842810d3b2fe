"""The commands that the docs show really run, and their links lead somewhere."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.ranks import ROOT, finish, start

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- file: (?P<file>\S+) -->\n)?```(?P<language>\w*)\n(?P<text>.*?)```", re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```console" in p.read_text()], ids=lambda page: page.name
)
def test_console_blocks_run(page, tmp_path, warm):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for block in BLOCK.finditer(page.read_text()):
        if block["file"]:
            (tmp_path / block["file"]).write_text(block["text"])
        for command in re.findall(
            r"^\$ (.*)", block["text"] if block["language"] == "console" else "", re.MULTILINE
        ):
            status, output = finish(start("bash", "-c", command, env=path | warm, cwd=tmp_path))
            assert status == 0, f"{command}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
