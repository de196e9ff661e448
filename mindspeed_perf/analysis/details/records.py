"""The detail records of several steps and ranks in one array, with names and groups numbered alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details.selection import Selection
from mindspeed_perf.analysis.groups import group_ids, group_means
from mindspeed_perf.analysis.job_facts import compute_group_size, compute_groups, rank_attribute
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.figures import DETAIL_PLACE, SPAN_PLACE
from mindspeed_perf.analysis.sources.rank_log import DETAIL_DTYPE, SPAN_DTYPE, Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.details import Group
from mindspeed_perf.schema.spans import SAMPLED, SpanKind, Trait

_PAUSES = (SpanKind.DATA, SpanKind.PARAM_WAIT)


@dataclass
class RankSteps:
    """A rank step is one rank in one detail step. Other tables point into these arrays by `rank_step`."""

    #: By detail step, oldest first: its row in the step table, and its number.
    rows: Array
    steps: Array
    #: By rank step: its place in `steps`, and its rank's column, stage and number in `compute_groups`.
    step: Array
    column: Array
    stage: Array
    group: Array
    #: By rank step: how many ranks it stands for.
    weight: Array
    #: The ranks in a TP, CP and EP group, read or not.
    group_size: int


@dataclass
class Records:
    rank_steps: RankSteps
    #: The sampled forwards and backwards in order, their rank steps, and how many passes each stands for.
    passes: Array
    pass_rank_step: Array
    pass_weight: Array
    #: By sampled pass: how much those passes differ in length, as a standard deviation over their mean.
    pass_variation: Array
    #: The waits for data and for parameters, and their rank steps.
    pauses: Array
    pause_rank_step: Array
    #: The detail records. Their `name` and `group` count in the lists below, `span` in `passes`, and
    #: `parent` in this array.
    details: Array
    rank_step: Array
    #: By detail record: how many like it the whole step had.
    weight: Array
    names: list[str]
    groups: list[Group]


def load_records(run: StepTable, selection: Selection) -> Records | None:
    logs = run.launches[run.launch_of[selection.rows[0]]].logs
    places = np.stack([run.table[name][selection.rows] for name in (*SPAN_PLACE, *DETAIL_PLACE)], axis=2)
    names: dict[str, int] = {"": 0}
    groups: dict[Group, int] = {}
    found, all_spans, all_details = [], [], []
    for column in tracked(np.flatnonzero(selection.weights).tolist(), Work.READING_RANKS):
        log = logs.get(run.ranks[column].rank)
        if log is None:
            continue
        # The last entry of each is for a number that the rank never explained.
        name_ids = np.array([*(names.setdefault(name, len(names)) for name in log.names), 0])
        group_numbers = np.array([*(groups.setdefault(group, len(groups)) for group in log.groups), -1])
        for step, place in enumerate(places[:, column].tolist()):
            spans, details = log.spans(*place[:3]), log.details(*place[3:])
            # A damaged span is left out, and the details would then point at the wrong ones.
            if spans is not None and details is not None and len(spans) == place[2]:
                name = name_ids[np.minimum(details["name"], len(name_ids) - 1)]
                group = group_numbers[np.clip(details["group"], -1, len(group_numbers) - 1)]
                found.append((selection.rows[step], column, name, group))
                all_spans.append(spans)
                all_details.append(details)
    if not found:
        return None
    rank_step_rows, columns, name_parts, group_parts = zip(*found)
    column_of = np.array(columns)
    rows, step_of = np.unique(rank_step_rows, return_inverse=True)
    stage_of, group_of = rank_attribute(run, "stage")[column_of], compute_groups(run)[column_of]
    rank_steps = RankSteps(
        rows,
        run.steps[rows],
        step_of,
        column_of,
        stage_of,
        group_of,
        selection.weights[column_of],
        compute_group_size(run),
    )

    spans, span_rank_step = _joined(all_spans, SPAN_DTYPE)
    details, rank_step = _joined(all_details, DETAIL_DTYPE)
    details["name"] = np.concatenate(name_parts)
    details["group"] = np.concatenate(group_parts)
    details["parent"] = _in_joined(details["parent"], rank_step, rank_step)
    sampled, pass_weight, pass_variation = _sampled_passes(spans, span_rank_step)
    pass_of_span = np.full(len(spans) + 1, -1)
    pass_of_span[sampled] = np.arange(len(sampled))
    details["span"] = pass_of_span[_in_joined(details["span"], rank_step, span_rank_step)]
    weight = np.where(details["flags"] & SAMPLED, np.append(pass_weight, 1)[details["span"]], 1)
    paused = np.isin(spans["kind"], _PAUSES)
    return Records(
        rank_steps,
        passes=spans[sampled],
        pass_rank_step=span_rank_step[sampled],
        pass_weight=pass_weight,
        pass_variation=pass_variation,
        pauses=spans[paused],
        pause_rank_step=span_rank_step[paused],
        details=details,
        rank_step=rank_step,
        weight=weight,
        names=list(names),
        groups=list(groups),
    )


def _joined(parts: list[Array], dtype: np.dtype) -> tuple[Array, Array]:
    # As bytes, since numpy would compare the record types of thousands of arrays field by field.
    records = np.frombuffer(bytearray().join(part.tobytes() for part in parts), dtype)
    return records, np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def _in_joined(places: Array, rank_step: Array, target_rank_step: Array) -> Array:
    """From places that count within a rank step to places in the joined array; -1 where there is none."""
    counts = np.bincount(target_rank_step)
    firsts = np.cumsum(counts) - counts
    return np.where((places >= 0) & (places < counts[rank_step]), firsts[rank_step] + places, -1)


def _sampled_passes(spans: Array, rank_step: Array) -> tuple[Array, Array, Array]:
    passes = np.flatnonzero(np.isin(spans["kind"], SpanKind.having(Trait.COMPUTE)))
    alike = group_ids(rank_step[passes], spans["kind"][passes], spans["chunk"][passes])
    sampled = (spans["flags"][passes] & SAMPLED) > 0
    of_sampled = alike[sampled]
    length_ms = spans["device_ms"][passes].astype(float)
    variation = np.sqrt(group_means(alike, (length_ms / group_means(alike, length_ms) - 1) ** 2))
    return (
        passes[sampled],
        np.bincount(alike)[of_sampled] / np.bincount(of_sampled)[of_sampled],
        variation[sampled],
    )
