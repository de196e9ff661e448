"""The command line. Each subcommand is a module with `add_arguments`, `execute` and perhaps `parse`."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import sys
from typing import Callable, Sequence

from mindspeed_perf import __version__
from mindspeed_perf.schema.errors import UserError

_COMMANDS = {
    "run": "run an unedited training script with the patches on",
    "report": "show where a run's time went",
    "watch": "follow a running job, with alerts and Prometheus metrics",
    "plan": "predict the step time and memory of other configurations",
    "trace": "write a window of steps as a Perfetto trace",
    "profile": "ask a running job for a kernel trace of some ranks",
    "compare": "show what changed between two runs",
    "export": "write a run as a Parquet data set, for DuckDB, Spark or ClickHouse",
    "doctor": "say what is installed, what would be patched and what to fix",
    "verify": "run your launch command with the package off and on, and compare",
    "demo": "train a small GPT through Megatron's pretrain()",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="mindspeed-perf", description="Performance tools for Megatron jobs."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    parse: Callable[[], argparse.Namespace] = functools.partial(parser.parse_args, words)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # `run` is part of the training process, which must not load what other commands need.
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(execute=module.execute)
            if hasattr(module, "parse"):
                parse = functools.partial(module.parse, command, words[1:])
    try:
        options = parse()
        return int(options.execute(options))
    except UserError as error:
        print(f"mindspeed-perf: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`.
        if words[0] == "run":
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
