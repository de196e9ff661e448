"""Runs commands in other Python environments, apart from this one's paths and settings."""

import subprocess

import tomllib
from packaging.requirements import Requirement

from tests.support.launch import ROOT, environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*words, cwd=None, paths=(), env=None, timeout=300):
    """Return the output of a command that must succeed. Only `paths` are on its PYTHONPATH."""
    variables = {**environment(env=env), "PYTHONPATH": ":".join(map(str, paths))}
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, f"{words}:\n{done.stdout[-6000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def declared(extra=None):
    """The package's requirements by name: its own, or those that one extra adds."""
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    return {Requirement(line).name: line for line in lines}
