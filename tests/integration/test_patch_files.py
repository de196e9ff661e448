"""The diffs in patches/ add our import and nothing else, with either tool."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "patches"
PATCHES = sorted(FOLDER.glob("*.patch"))
OUR_LINE = "import mindspeed_perf.patch\n"
INSERTION = re.compile(r"--- a/(\w+\.py)\n\+\+\+ b/\1\n@@ -(\d+),0 \+(\d+) @@\n\+" + re.escape(OUR_LINE))
TOOLS = [["git", "apply", "--unidiff-zero"], ["patch", "-p1"]]

every_patch = pytest.mark.parametrize("patch", PATCHES, ids=lambda path: path.stem)


@every_patch
def test_a_patch_holds_only_our_line(patch):
    remainder, insertions = INSERTION.subn("", patch.read_text())
    assert remainder == ""
    assert insertions > 0


@every_patch
@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool[0])
def test_the_line_lands_where_the_patch_says_and_comes_out_again(patch, tool, tmp_path):
    if shutil.which(tool[0]) is None:
        pytest.skip(f"{tool[0]} is not installed")
    # Inside another repository, git would take the paths as relative to that one's root.
    environment = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}

    def apply(*options):
        command = [*tool, *options]
        subprocess.run(
            command, input=patch.read_bytes(), cwd=tmp_path, env=environment, check=True, timeout=30
        )

    original = [f"line_{number} = {number}\n" for number in range(40)]
    lines_before = {name: int(before) for name, before, _ in INSERTION.findall(patch.read_text())}
    for name in lines_before:
        (tmp_path / name).write_text("".join(original))
    apply()
    for name, before in lines_before.items():
        assert (tmp_path / name).read_text() == "".join([*original[:before], OUR_LINE, *original[before:]])
    apply("-R")
    assert {(tmp_path / name).read_text() for name in lines_before} == {"".join(original)}


def test_the_readme_lists_each_patch_with_its_scripts():
    rows = re.findall(r"^\| `(.+\.patch)` \| (.+?) \|", (FOLDER / "README.md").read_text(), re.MULTILINE)
    listed = {name: re.findall(r"`(.+?)`", scripts) for name, scripts in rows}
    assert listed == {
        path.name: [name for name, *_ in INSERTION.findall(path.read_text())] for path in PATCHES
    }
