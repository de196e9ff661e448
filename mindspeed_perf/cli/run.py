"""`run`: start an unedited script as Python would, after our import."""

from __future__ import annotations

import argparse
import importlib
import os
import runpy
import sys

from mindspeed_perf.schema.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu", action="store_true", help="run Megatron on CPU and gloo, with no accelerator"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS...", help="the script and its own arguments"
    )


def execute(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UserError("name the script to run: mindspeed-perf run SCRIPT ARGS...")
    script = command[0]
    if not os.path.isfile(script):
        raise UserError(f"cannot run {script!r}: no such file")
    # MindSpeed parses sys.argv while it is imported, so this comes before anything else.
    sys.argv = command
    folder = os.path.dirname(os.path.realpath(script))
    if sys.path and os.path.abspath(sys.path[0]) == os.getcwd() and _started_with_dash_m():
        sys.path[0] = folder
    else:
        sys.path.insert(0, folder)
    if options.cpu:
        from mindspeed_perf import cpu_mode

        cpu_mode.enable()
    importlib.import_module("mindspeed_perf.patch")
    runpy.run_path(script, run_name="__main__")
    return 0


def _started_with_dash_m() -> bool:
    """`python -m` puts the working directory on the path, which `python SCRIPT` does not."""
    return getattr(sys.modules["__main__"], "__spec__", None) is not None
