"""The package as users get it: from a wheelhouse or a git URL, with the checkout out of reach."""

import json
import re
import shutil
import sys
import sysconfig
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.environments import PROJECT, declared, run
from tests.support.launch import ROOT, megatron_path

pytestmark = pytest.mark.slow

PIP = (sys.executable, "-m", "pip")
OLD_NUMPY = "1.26.4"
# torch is the cluster's own, matched to its torch_npu, and never goes into a wheelhouse.
WHEELHOUSE = [line for name, line in {**declared(), **declared("report")}.items() if name != "torch"]
WHERE = """
import json, numpy, torch
print(json.dumps([[module.__version__, module.__file__] for module in (torch, numpy)]))
"""


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed afresh, so that what git ignores is missing as it would be in a clone."""
    folder = tmp_path / "repository"
    run("git", "init", "-q", folder)
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "mindspeed_perf", folder / "mindspeed_perf")
    run("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "-q", "-m", "Snapshot", cwd=folder)
    return folder


def new_environment(tmp_path, without=()):
    """A virtual environment that borrows our packages, torch among them, from where pip cannot alter them."""
    folder, borrowed = tmp_path / "environment", tmp_path / "borrowed"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    hidden = {path.parts[0] for name in without for path in distribution(name).files}
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name not in hidden and "mindspeed_perf" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    return folder / "bin"


def check_report(programs, folder, tmp_path):
    origin = run(programs / "python", "-c", "import mindspeed_perf; print(mindspeed_perf.__file__)")
    assert programs.parent in Path(origin.strip()).parents
    run(programs / "mindspeed-perf", "report", folder, "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    for asset in ("page.css", "timeline.js"):
        assert max((ROOT / "mindspeed_perf/report/page" / asset).read_text().splitlines(), key=len) in page


def test_the_wheel_installs_offline_beside_torch_and_numpy_and_runs(repository, tmp_path):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "wheelhouse", repository)
    (wheel,) = (tmp_path / "wheelhouse").iterdir()
    tracked = run("git", "ls-files", "mindspeed_perf", cwd=repository).split()
    packed = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(packed) == sorted(tracked) and "mindspeed_perf/py.typed" in packed
    assert wheel.name.endswith("-py3-none-any.whl")

    run(*PIP, "download", "--only-binary=:all:", "--dest", "wheelhouse", *WHEELHOUSE)
    programs = new_environment(tmp_path, without=["wrapt", "numpy", "rich", "pyarrow"])
    python = programs / "python"
    # Older than the wheelhouse's, so that pip has something to upgrade.
    run(python, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", f"numpy=={OLD_NUMPY}")
    assert not list(tmp_path.glob(f"wheelhouse/numpy-{OLD_NUMPY}-*"))
    before = json.loads(run(python, "-c", WHERE))

    offline = ("--isolated", "install", "--no-compile", "--no-index", "--find-links", "wheelhouse")
    log = run(python, "-m", "pip", *offline, "mindspeed-perf[report]")
    added = {word.rpartition("-")[0] for word in re.search("Successfully installed (.*)", log)[1].split()}
    assert {"wrapt", "rich", "pyarrow"} <= added and not added & {"torch", "numpy"}
    assert json.loads(run(python, "-c", WHERE)) == before
    env = {"MINDSPEED_PERF_DIR": tmp_path / "run", "TMPDIR": tmp_path}
    demo = run(programs / "mindspeed-perf", "demo", "--steps", 3, paths=[megatron_path("0.17.1")], env=env)
    assert "Megatron 0.17.1" in demo and "report.html" in demo
    check_report(programs, "run", tmp_path)


def test_an_install_from_a_git_url_runs(repository, tmp_path):
    programs = new_environment(tmp_path)
    url = f"git+file://localhost{repository}"  # Older pips take no URL without a host after a name.
    run(programs / "python", "-m", "pip", "install", f"mindspeed-perf[report] @ {url}")
    shutil.rmtree(repository)
    check_report(programs, ROOT / "tests/samples/format-2", tmp_path)


@pytest.mark.parametrize("python", ["3.8", "3.10"])
def test_every_dependency_has_aarch64_wheels(tmp_path, python):
    target = ("--only-binary=:all:", "--platform", "manylinux2014_aarch64", "--python-version", python)
    run(*PIP, "download", *target, "--dest", "wheelhouse", *WHEELHOUSE)
    names = {
        wheel.name.partition("-")[0].lower().replace("_", "-") for wheel in tmp_path.glob("wheelhouse/*.whl")
    }
    assert names >= {Requirement(line).name for line in WHEELHOUSE}

    # These are large, and the index's list of matching wheels says enough.
    for line in (declared()["torch"], *declared("npu").values()):
        requirement = Requirement(line)
        listing = run(*PIP, "index", "versions", *target, requirement.name)
        versions = re.search("Available versions: (.*)", listing)[1].split(", ")
        assert list(requirement.specifier.filter(versions))


def test_no_requirement_names_mindspeed_or_apex():
    """Under those names pip finds a placeholder and an unrelated web toolkit."""
    lines = [line for extra in (None, *PROJECT["optional-dependencies"]) for line in declared(extra).values()]
    for path in ROOT.glob("scripts/requirements-*.txt"):
        lines += [line for line in path.read_text().splitlines() if line[:1].isalpha()]
    names = {Requirement(line).name.lower() for line in lines}
    assert {"torch", "pytest"} <= names and not names & {"mindspeed", "mindspeed-llm", "apex"}
