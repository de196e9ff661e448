"""What the commands that read runs have in common."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import io
import math
import os
import re
import sys
from typing import Callable, Iterator

from mindspeed_perf.schema.errors import UserError

_REPORT_EXTRA = ("numpy", "rich", "jinja2", "msgspec")
EVERY_STEP = (-math.inf, math.inf)


def missing_libraries() -> list[str]:
    return [name for name in _REPORT_EXTRA if importlib.util.find_spec(name) is None]


def require_report_extra() -> None:
    # Starting a thread for each core takes longer than our few small matrices do.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if missing := missing_libraries():
        raise UserError(f"reading a run needs the `report` extra: pip install {' '.join(missing)}")


@contextlib.contextmanager
def with_progress() -> Iterator[None]:
    """For a command that reads runs. It checks first that the libraries for that are installed."""
    require_report_extra()
    from mindspeed_perf.report.progress import showing_progress

    escape_what_stdout_cannot_encode()
    with showing_progress():
        yield


def escape_what_stdout_cannot_encode() -> None:
    """Names come from the run, and a container's locale may be plain ASCII."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def add_window(parser: argparse.ArgumentParser, default: str = "all") -> None:
    parser.add_argument(
        "--steps",
        metavar="A:B",
        type=window,
        default=EVERY_STEP,
        help=f"steps A to B, both included; either may be left out (default: {default})",
    )


def add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--launch",
        metavar="NAME",
        help="of different models in one folder, read the one that this launch trained (default: the latest)",
    )


def add_peak(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peak-tflops",
        metavar="N",
        type=number(lambda peak: peak > 0, "a number of TFLOPS above 0, such as 989"),
        help="what MFU is divided by (default: the device's bf16 peak)",
    )


def number(is_accepted: Callable[[float], bool], expected: str, unit: str = "") -> Callable[[str], float]:
    """An argument's `type`. `expected` ends the sentence "... is not", and `unit` may follow the digits."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = float(text.strip().rstrip(unit))
            if math.isfinite(value) and is_accepted(value):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse


def window(text: str) -> tuple[float, float]:
    match = re.fullmatch(r" *([0-9]{0,18}) *(?:(:) *([0-9]{0,18}) *)?", text)
    if match is None or not (match[1] or match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a window of steps such as 100:200, 100: or 150")
    last = match[3] if match[2] else match[1]
    ends = (int(match[1]) if match[1] else -math.inf, int(last) if last else math.inf)
    if ends[0] > ends[1]:
        raise argparse.ArgumentTypeError(f"the window {text!r} is reversed")
    return ends


@contextlib.contextmanager
def ignoring_a_closed_pipe() -> Iterator[None]:
    """Around the output of a command whose exit status is its answer, which `| head` must not change."""
    try:
        yield
        print(end="", flush=True)
    except (BrokenPipeError, SystemExit):  # Rich turns the first into the second.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Reading makes many objects and few cycles, so the collector would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
