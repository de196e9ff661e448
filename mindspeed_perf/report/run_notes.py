"""The sentences for what opening a run directory finds."""

from __future__ import annotations

from pathlib import Path

from mindspeed_perf.analysis.sources import run_notes as notes
from mindspeed_perf.analysis.sources.rank_log import LARGEST_HEARTBEAT_BYTES
from mindspeed_perf.analysis.sources.slow_steps import SlowSteps
from mindspeed_perf.analysis.sources.step_file import LONGEST_LINE_BYTES, MOST_LINES_WITHOUT_A_STEP
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import duration, milliseconds, ranks_text


def _label(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _empty_folder(note: notes.EmptyFolder) -> str:
    return f"{note.folder} holds no records."


def _stray_files(note: notes.StrayFiles) -> str:
    return f"Ignored {counted(note.count, 'stray file')}, such as {note.example.name}."


def _packed_files(note: notes.PackedFiles) -> str:
    files = counted(note.count, "compressed file")
    return f"Ignored {files}, such as {_label(note.example)}. Unpack those that belong to the run."


def _unreachable_paths(note: notes.UnreachablePaths) -> str:
    return f"Cannot open {counted(note.count, 'path')}, such as {note.example}: {note.cause}."


def _ranks_in_one_folder(note: notes.RanksInOneFolder) -> str:
    return (
        f"{note.folder} holds the files of several ranks. Their spans and heartbeats are ignored, because "
        "these do not say whose they are. Give each rank a folder of its own."
    )


def _file_left_out(note: notes.FileLeftOut) -> str:
    return f"{_label(note.path)} is left out: {note.cause}."


def _damaged_records(note: notes.DamagedRecords) -> str:
    return f"{_label(note.path)}: {counted(note.count, 'torn or damaged record')} skipped."


def _file_cut_off(note: notes.FileCutOff) -> str:
    return (
        f"{_label(note.path)} is read only up to byte {note.offset:,}, where it has a line longer than "
        f"{LONGEST_LINE_BYTES >> 20} MiB, or {MOST_LINES_WITHOUT_A_STEP:,} lines without a step."
    )


def _oversized_heartbeat(note: notes.OversizedHeartbeat) -> str:
    return f"{_label(note.path)} is ignored: it is larger than {LARGEST_HEARTBEAT_BYTES >> 20} MiB."


def _more_damaged_files(note: notes.MoreDamagedFiles) -> str:
    return f"{note.count} more files are damaged or left out."


def _deleted_records(note: notes.DeletedRecords) -> str:
    return (
        f"The files of {ranks_text(note.ranks)} were deleted while the job ran: "
        f"the records of up to {counted(note.most_on_a_rank, 'step')} are lost."
    )


def _other_models(note: notes.OtherModels) -> str:
    differences = ", ".join(f"{name} {own}, not {other}" for name, (own, other) in note.differences.items())
    options = " or ".join(f"--launch {name}" for name in note.others)
    return (
        f"The folder holds {len(note.others) + 1} different models. This is the one of launch {note.shown} "
        f"({differences}). To see another, run report with {options}."
    )


def _other_layouts(note: notes.OtherLayouts) -> str:
    return (
        "Launches with another parallel layout than the latest are left out of the figures. "
        f"To see one, use --steps {note.first_step}:{note.last_step}."
    )


def _abandoned_steps(note: notes.AbandonedSteps) -> str:
    return (
        "These steps were abandoned: a later launch resumed from an earlier checkpoint. "
        "They do not describe the job as it runs now."
    )


def _sampled_steps(note: notes.SampledSteps) -> str:
    return (
        f"A sample of this long run was analysed: {note.sampled:,} of {note.steps:,} steps, evenly spread. "
        "Counts, peak memory and the report's throughput cover all of them. A narrow --steps reads all."
    )


def _rare_stalls(note: notes.RareStalls) -> str:
    window = f"{max(0, note.slowest_step - 10)}:{note.slowest_step + 10}"
    return (
        f"At least {counted(note.count, 'step')} took far longer than the usual {note.usual_ms:,.1f} ms, "
        f"and cost {note.time_fraction:.1%} of the time or more. Findings from a sample can miss the cause. "
        f"The slowest is step {note.slowest_step}, at {note.slowest_ms:,.1f} ms: see --steps {window}."
    )


def _slow_steps(note: SlowSteps) -> str:
    times = f"{milliseconds(note.step_ms)}, against the usual {milliseconds(note.usual_ms)}"
    lost = duration(note.lost_ms / 1e3)
    if note.period is None:
        first, last = note.first_step, note.last_step
        steps = f"Steps {first} to {last}, which the sample lacks,"
    else:
        first, last = note.last_step - 3 * note.period, note.last_step
        until = "on" if note.continues else f"to step {last}"
        steps = f"One step in every {note.period:,}, from step {note.first_step} {until},"
    return f"{steps} took {times}. That cost {lost}: see --steps {max(0, first - 20)}:{last + 20}."


def _only_latest_steps(note: notes.OnlyLatestSteps) -> str:
    return f"Only the latest {note.count:,} steps are read. Choose others with --steps."


SENTENCES = (
    *(_empty_folder, _stray_files, _packed_files, _unreachable_paths, _file_left_out, _damaged_records),
    *(
        _file_cut_off,
        _oversized_heartbeat,
        _more_damaged_files,
        _deleted_records,
    ),
    *(_other_layouts, _abandoned_steps, _slow_steps),
    *(_other_models, _sampled_steps, _rare_stalls, _only_latest_steps, _ranks_in_one_folder),
)
