"""`mindspeed-perf profile`: asks a running job for a kernel trace of some ranks, and waits for it."""

from __future__ import annotations

import argparse
import re
import sys

from mindspeed_perf.cli.reading import escape_what_stdout_cannot_encode, require_report_extra
from mindspeed_perf.cli.stopping import interrupted_by_signals
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.profiles import MOST_RANKS, MOST_STEPS, POLL_S

_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run directory of a running job")
    parser.add_argument(
        "--ranks", required=True, type=_ranks, help=f"up to {MOST_RANKS} ranks to trace, such as 3,7 or 0-3"
    )
    parser.add_argument(
        "--num-steps",
        metavar="N",
        type=int,
        choices=range(1, MOST_STEPS + 1),
        default=2,
        help=f"how many steps to trace, up to {MOST_STEPS} (default: 2)",
    )


def execute(options: argparse.Namespace) -> int:
    require_report_extra()
    from mindspeed_perf.analysis.profiling.job import RunningJob, Untraceable
    from mindspeed_perf.analysis.profiling.request_file import pending
    from mindspeed_perf.report import profiling as words

    escape_what_stdout_cannot_encode()
    request = None
    try:
        with interrupted_by_signals():  # So that a closed terminal or a `kill` withdraws the request too.
            job = RunningJob(options.run, options.ranks)
            request = job.plan(options.num_steps)
            with pending(request, job.run_folders, job.is_over) as is_pending:
                print(words.asked(request, job.seconds_until(request.first_step)), flush=True)
                outcomes = job.wait_for(request, is_pending)
    except Untraceable as error:
        raise UserError(words.untraceable(error)) from None
    except KeyboardInterrupt:
        if request is not None:
            print(
                f"mindspeed-perf: the request is withdrawn. A rank that has begun its trace, or begins "
                f"within {POLL_S:g} s, still finishes it",
                file=sys.stderr,
            )
        return _INTERRUPTED
    for line in words.traces(outcomes, job.device_kind):
        print(line)
    for line in words.failures(outcomes):
        print(f"mindspeed-perf: {line}", file=sys.stderr)
    return 2 if any(outcome.problem for outcome in outcomes) else 0


def _ranks(text: str) -> list[int]:
    ranks: set[int] = set()
    for part in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks such as 3,7 or 0-3")
        ranks.update(span[: MOST_RANKS + 1])
    if len(ranks) > MOST_RANKS:
        raise argparse.ArgumentTypeError(f"at most {MOST_RANKS} ranks can be traced at once")
    return sorted(ranks)
