"""`checkpoint` in words, and the note on costly evaluation."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.accounting.evaluation import CostlyEvaluation
from mindspeed_perf.analysis.causes.checkpoint import Checkpoint
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import duration
from mindspeed_perf.stacks import checkpoint_flags as flags


@describe.register(Checkpoint)
def _checkpoint(saves: Checkpoint, finding: Finding[Any]) -> Description:
    saving = saves.saving
    evidence = (
        f"A save holds up training for {duration(saves.save_ms / 1e3)}, after every "
        f"{counted(saves.interval, 'step')}, which take {duration(saves.interval_ms / 1e3)}."
    )
    how = f" with {' '.join(saves.rarer.add)}" if saves.rarer.add else ""
    rarer = f"every {saves.advised_interval:,} steps{how}; a failure then loses more work."
    if saving.asynchronous_flags.add:
        advice = f"Save in the background with {' '.join(saving.asynchronous_flags.add)}."
        if saving.changes_format:
            advice += " That changes the checkpoint's format."
        if saving.needs_package:
            advice += f" It needs the package {flags.ASYNC_SAVE_PACKAGE}."
        advice += f" The copy off the device still takes some time. Or save only {rarer}"
    elif saving.is_asynchronous:
        evidence += " Saves are already asynchronous."
        advice = f"Check the storage and the hosts' free memory, or save only {rarer}"
    else:
        advice = (
            f"This launch has no flag for saving in the background. Use faster storage, or save only {rarer}"
        )
    figures = {
        "saves": saves.saves,
        "save_ms": round(saves.save_ms, 3),
        "interval_steps": saves.interval,
        "advised_interval_steps": saves.advised_interval,
        "asynchronous": saving.is_asynchronous,
    }
    return Description("Slow checkpoints", evidence, advice, figures)


@note_text.register(CostlyEvaluation)
def _costly_evaluation(note: CostlyEvaluation) -> str:
    return (
        f"Evaluation takes {note.share:.0%} of the time after start-up. If that is more than you need, "
        f"raise {flags.EVALUATION_INTERVAL_FLAG} or lower {flags.EVALUATION_LENGTH_FLAG}."
    )
