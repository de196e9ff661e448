"""One question to `plan`, with its answer beside what the cluster then did."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from mindspeed_perf.cli import main
from tests.support.simulated_cluster import Job

from .scenarios import SEARCH
from .training import OUT_OF_MEMORY, Measured, number_of, with_flags


class Refused(Exception):
    """`plan` gave no answer. The text is what it said instead."""


@dataclass(frozen=True)
class Trial:
    question: str
    #: As `plan --json` printed it.
    candidate: dict[str, Any]
    before: Measured
    after: Measured

    @property
    def is_recommended(self) -> bool:
        """Whether the search chose it, and not the user."""
        return not {"--", "--without"} & set(self.question.split())

    @property
    def changes_micro_batch(self) -> bool:
        return len({number_of(one.job, "--micro-batch-size") for one in (self.before, self.after)}) > 1

    @property
    def time_error(self) -> float:
        return self.candidate["step_ms"] / self.after.step_ms - 1

    @property
    def memory_error(self) -> float:
        """Of the stage that is furthest off."""
        return _worst_error(self.candidate["peak_memory_bytes"], self.after.peak_bytes)

    @property
    def time_error_of_no_change(self) -> float:
        """Of the guess that a sample takes as long as before."""
        return self.before.sample_ms / self.after.sample_ms - 1

    @property
    def memory_error_of_no_change(self) -> float:
        before, after = self.before.peak_bytes, self.after.peak_bytes
        return _worst_error(before, after) if len(before) == len(after) else max(before) / max(after) - 1

    @property
    def time_is_in_range(self) -> bool:
        low, high = self.candidate["step_ms_range"]
        return low <= round(self.after.step_ms, 3) <= high

    @property
    def memory_is_in_range(self) -> bool:
        ranges = self.candidate["peak_memory_bytes_range"]
        return all(low <= peak <= high for (low, high), peak in zip(ranges, self.after.peak_bytes))

    @property
    def harm(self) -> str | None:
        """What went wrong for a user who believed the answer."""
        after, is_recommended = self.after, self.is_recommended
        if after.failure == OUT_OF_MEMORY:
            return "it ran out of memory" if is_recommended or self.candidate["fits"] else None
        if after.failure:
            return f"Megatron did not train it:\n{after.failure}"
        if after.job.arguments()[1:] == with_flags(self.before.job, (), ()).arguments()[1:]:
            return "no flag was printed" if after.job.ranks == self.before.job.ranks else None
        # On a device that is nearly full, the search may offer a slower configuration, and says so.
        if is_recommended and self.candidate["gain_fraction"] >= 0 and self.time_error_of_no_change < 0:
            return "it was slower"
        return None


def plan_json(run: Path, question: str = SEARCH) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:  # noqa: SIM117
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            status = main(["plan", str(run), "--json", *question.split()])
    if status:
        raise Refused(complaint.getvalue().strip())
    return json.loads(printed.getvalue())


def try_out(before: Measured, question: str, train: Callable[[Job], Measured]) -> Trial | None:
    """Train what `plan` printed first. None if the search found nothing better."""
    candidates = plan_json(before.run, question)["candidates"]
    if not candidates:
        return None
    best = candidates[0]
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int)
    devices = parser.parse_known_args(question.split())[0].devices
    after = train(with_flags(before.job, best["flags"], best["remove_flags"], devices))
    return Trial(question, best, before, after)


def _worst_error(predicted, true):
    assert len(predicted) == len(true), f"{len(predicted)} stages were predicted, and {len(true)} trained"
    return max((guess / peak - 1 for guess, peak in zip(predicted, true)), key=abs)
