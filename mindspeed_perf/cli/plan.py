"""`plan`: the step time and memory of other configurations, predicted from a run."""

from __future__ import annotations

import argparse
import json
import shlex

from mindspeed_perf.cli import reading
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.stacks.configuration.choices import Refusal

_WITHOUT = "--without"
_OWN_OPTIONS = ("--devices", _WITHOUT, "--steps", "--launch", "--json")
_MOST_DEVICES = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR [options] [-- FLAGS...]"
    parser.epilog = (
        "Without FLAGS it searches for the best configurations. With Megatron's flags after --, "
        "it predicts the recorded launch with those flags added."
    )
    parser.add_argument("paths", nargs="+", metavar="DIR", help="a run directory or its parts")
    parser.add_argument(
        "--devices",
        metavar="N",
        type=reading.number(
            lambda count: 1 <= count <= _MOST_DEVICES and count.is_integer(),
            "a number of devices, such as 64",
        ),
        help="plan for this many devices (default: as recorded)",
    )
    parser.add_argument(
        _WITHOUT,
        metavar="FLAG",
        action="append",
        default=[],
        help="predict the launch without this Megatron flag; may be repeated",
    )
    reading.add_window(parser)
    reading.add_launch(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """argparse would take Megatron's flags for options or for more directories."""
    end = words.index("--") if "--" in words else len(words)
    own: list[str] = []
    for word in words[:end]:
        if own[-1:] == [_WITHOUT] and word not in _OWN_OPTIONS:
            own[-1] += "=--" + word.lstrip("-")
        else:
            own.append(word)
    options, unknown = parser.parse_known_args(own)
    options.flags = words[end + 1 :]
    if unknown and unknown[0].startswith("--"):
        example = shlex.join(["mindspeed-perf", "plan", "RUN", "--", *unknown, *options.flags])
        hint = f", as in: {example}" if example.isprintable() else ""
        raise UserError(f"plan has no option {unknown[0]!r}; Megatron's flags go after --{hint}")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    for word in options.flags:
        if (name := word.partition("=")[0]) in _OWN_OPTIONS:
            raise UserError(f"{name} is an option of plan, not of Megatron; put it before the --")
    return options


@reading.without_collections()
@reading.with_progress()
def execute(options: argparse.Namespace) -> int:
    from mindspeed_perf.analysis.plan import Question, make_plan
    from mindspeed_perf.analysis.sources.opening import open_run
    from mindspeed_perf.report.plan.json_output import plan_json
    from mindspeed_perf.report.plan.terminal import show
    from mindspeed_perf.report.wording import printable

    run = open_run(options.paths, options.steps, options.launch)
    question = Question(options.flags, options.without, options.devices and int(options.devices))
    try:
        plan = make_plan(run, run.rows(options.steps), question)
    except Refusal as refusal:  # It repeats flags and recorded values, which may hold control characters.
        raise UserError(printable(str(refusal)).replace("\n", "\\n")) from refusal
    if options.json:
        print(json.dumps(plan_json(plan), indent=2))
    else:
        show(plan)
    return 0
