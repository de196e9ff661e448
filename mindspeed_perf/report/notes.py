"""Notes in words. Each part of the report registers the sentences for its own kinds of note."""

from __future__ import annotations

import functools

from mindspeed_perf.analysis import comparison, difference, gaps
from mindspeed_perf.analysis.notes import Note, PlainNote
from mindspeed_perf.analysis.sources import trace_run
from mindspeed_perf.analysis.sources.trace_checks import quoted
from mindspeed_perf.report import details, run_notes
from mindspeed_perf.report.plan import notes as plan_notes
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import ranks_text

PLAIN_SENTENCES = {
    PlainNote.NO_STEPS: "No step has finished yet.",
    PlainNote.GRAPHED_STEPS: (
        "Steps replay as one CUDA graph, which hides their forwards, backwards and transfers. "
        "To see those, run a few steps without the graph."
    ),
    PlainNote.MISSING_DEVICE_TIMES: (
        "Some steps lack device times. If the job's log says that all device events were in use, "
        "raise MINDSPEED_PERF_EVENTS."
    ),
    PlainNote.MISSING_DATA_WAIT: "Data wait is not measured: the loader is read where no hook sees it.",
    PlainNote.LATEST_CONFIGURATION: (
        "The job was restarted with other settings or hosts. Step time, throughput, MFU and the stages "
        "describe it since the last such change. Use --steps for earlier steps."
    ),
    PlainNote.STAGE_COUNTS_DIFFER: (
        "The runs have different numbers of stages, so phases are compared over all stages."
    ),
    PlainNote.BATCH_SIZES_DIFFER: "The batch sizes differ, so go by throughput and not by step time.",
}


@functools.singledispatch
def note_text(note: Note) -> str:
    raise NotImplementedError(f"no sentence is registered for {type(note).__name__}")


for sentence in (*run_notes.SENTENCES, *details.SENTENCES, *plan_notes.SENTENCES):
    note_text.register(sentence)


@note_text.register
def _plain(note: PlainNote) -> str:
    return PLAIN_SENTENCES[note]


@note_text.register
def _missing_ranks(note: gaps.MissingRanks) -> str:
    return f"No records from {ranks_text(note.ranks)}; only the other ranks are covered."


@note_text.register
def _silent_ranks(note: gaps.SilentRanks) -> str:
    return f"The records of {ranks_text(note.ranks)} end by step {note.last_step}, though the others went on."


@note_text.register
def _dropped_steps(note: gaps.DroppedSteps) -> str:
    most = counted(note.most_on_a_rank, "step")
    return f"The disk failed or lagged for {ranks_text(note.ranks)}: up to {most} were dropped."


@note_text.register
def _incomplete_steps(note: trace_run.IncompleteSteps) -> str:
    return f"The trace lacks {ranks_text(note.ranks)} in {note.steps} of its steps."


@note_text.register
def _unknown_optypes(note: trace_run.UnknownOptypes) -> str:
    listed = ", ".join(map(quoted, note.names[:4])) + (", ..." if len(note.names) > 4 else "")
    return f"Unknown optypes are kept, but count as neither compute nor communication: {listed}."


@note_text.register
def _note_on_run(note: comparison.NoteOnRun) -> str:
    return f"{note.label}: {note_text(note.note)}"


@note_text.register
def _is_down(note: comparison.IsDown) -> str:
    where = "its set-up" if note.step is None else f"step {note.step}"
    return f"The job {note.state} in {where}. Its report says more."


@note_text.register
def _shared_steps(note: comparison.SharedSteps) -> str:
    return (
        f"A and B both hold steps {note.first} to {note.last} of one run, which hides a change. "
        "Use --steps-a and --steps-b to set them apart."
    )


@note_text.register
def _too_few_steps(note: comparison.TooFewSteps) -> str:
    return (
        f"There are too few steps to tell a change from noise: {note.analysed} analysed, "
        f"and it takes {difference.FEWEST_STEPS}."
    )


@note_text.register
def _incomplete_arguments(note: comparison.IncompleteArguments) -> str:
    if note.is_trace:
        return "Of a trace file, only the layout is compared, so the jobs may differ in their arguments."
    return (
        "An older release recorded only some of its arguments (format 1), so the jobs may differ in others."
    )
