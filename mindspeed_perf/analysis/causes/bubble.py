"""The idle time that a pipeline has by design, and the accepted setting that would shrink it most."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes import layers as layering
from mindspeed_perf.analysis.causes.case import Case, Finding
from mindspeed_perf.analysis.numbers import largest, mean, median, ratio
from mindspeed_perf.analysis.summary import bubble_fraction

_LEAST_GAIN = 0.01
# More chunks mean more transfers, which the formula does not charge for.
_MOST_CHUNKS = 4


def find(case: Case) -> list[Finding]:
    run = case.run
    stages, chunks, count = run.ranks[0].stages, run.chunks, median(case.column("microbatches")[-1])
    if run.schedule not in ("1f1b", "interleaved") or stages < 2 or not count >= 1:
        return []
    microbatches, micro, batch = (
        int(count),
        layering.whole(run, "micro_batch_size"),
        case.column("batch_size")[-1],
    )
    scheduled = np.clip(ratio(mean(largest(case.column("pipeline_ms"), axis=1)), case.step_ms), 0, 1)
    now = bubble_fraction(stages, microbatches, chunks)

    options: list[tuple[int, int, list[str] | None, str]] = []
    for more in _chunk_counts(case, microbatches):
        layers = layering.layers_per_stage(run) or (0,)
        flags = ["--num-layers-per-virtual-pipeline-stage", str(layers[0] // more)]
        if layering.whole(run, "num_virtual_stages_per_pipeline_rank"):
            flags = ["--num-virtual-stages-per-pipeline-rank", str(more)]
        conversion = ", and convert the checkpoint" * layering.needs_conversion(run)
        advice = f"Interleave {more} chunks with {' '.join(flags)}{conversion}."
        advice += " It adds transfers and needs more memory."
        options.append((microbatches, more, flags, advice))
    if micro is not None and micro % 2 == 0:
        flags = ["--micro-batch-size", str(micro // 2)]
        advice = f"Run {2 * microbatches} microbatches with {' '.join(flags)}."
        advice += " Smaller ones may compute less efficiently."
        options.append((2 * microbatches, chunks, flags, advice))
    if not options:
        doubled = ["--global-batch-size", str(2 * int(median(batch)))] if median(batch) > 0 else None
        how = f" with {' '.join(doubled)}" if doubled else ""
        advice = (
            f"Run {2 * microbatches} microbatches a step{how}, if training allows; the gain is per sample."
        )
        options.append((2 * microbatches, chunks, doubled, advice))

    new_count, new_chunks, flags_, advice = min(
        options, key=lambda option: bubble_fraction(stages, *option[:2])
    )
    then = bubble_fraction(stages, new_count, new_chunks)
    gain = float(scheduled * (1 - (1 - now) / (1 - then)))
    if not gain >= _LEAST_GAIN:
        return []
    evidence = (
        f"By the formula, {stages} stages with {microbatches} microbatches are idle for {now:.1%} "
        f"of the schedule, and for {then:.1%} after the change."
    )
    figures = {"bubble_fraction": round(now, 4), "microbatches": new_count, "chunks": new_chunks}
    return [Finding("bubble", [], None, gain, evidence, advice, figures, flags_)]


def _chunk_counts(case: Case, microbatches: int) -> list[int]:
    run, layers = case.run, layering.layers_per_stage(case.run)
    uneven_flags = ("num_layer_list", "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
    if layers is None or microbatches % len(layers) or any(run.arguments.get(name) for name in uneven_flags):
        return []
    # Before 0.8, interleaving needs more than two stages; later, only where transfers do not overlap.
    old = str(run.header.versions.get("megatron")).startswith(("0.4.", "0.5.", "0.6.", "0.7."))
    if len(layers) == 2 and old:
        return []
    return [
        count
        for count in range(run.chunks + 1, max(_MOST_CHUNKS, 2 * run.chunks) + 1)
        if layers[0] % count == 0
    ]
