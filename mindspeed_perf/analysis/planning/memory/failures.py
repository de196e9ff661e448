"""Other configurations with which the same job has run out of memory."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from mindspeed_perf.analysis.health.out_of_memory import deaths_in
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob, configuration_of
from mindspeed_perf.analysis.sources.configurations import speed_changes
from mindspeed_perf.stacks.configuration.choices import Configuration, Refusal

# With another of these, a configuration needs another amount of memory.
_OTHER_SIZES = ("tp", "cp", "ep", "seq_length", "hidden_size")


@dataclass(frozen=True)
class FailedLaunch(Note):
    name: str
    configuration: Configuration

    def ran_with(self, configuration: Configuration) -> bool:
        """More microbatches need no less memory."""
        is_no_smaller = configuration.global_batch_size >= self.configuration.global_batch_size
        return is_no_smaller and _same_but_for_batch_size(configuration, self.configuration)


def failed_launches(job: RecordedJob) -> list[FailedLaunch]:
    """The latest for each configuration."""
    failed, layers = {}, sum(job.configuration.placement.layers)
    for launch in filter(deaths_in, job.run.launches if len(job.rows) else ()):
        changes = speed_changes(job.run.latest_launch(job.rows), launch)
        if not changes or any(change.name in _OTHER_SIZES for change in changes):
            continue
        with suppress(Refusal):
            failure = FailedLaunch(launch.name, configuration_of(launch))
            is_other = not _same_but_for_batch_size(failure.configuration, job.configuration)
            if is_other and sum(failure.configuration.placement.layers) == layers:
                failed[failure.configuration] = failure
    return list(failed.values())


def _same_but_for_batch_size(one: Configuration, other: Configuration) -> bool:
    return replace(one, global_batch_size=other.global_batch_size) == other
