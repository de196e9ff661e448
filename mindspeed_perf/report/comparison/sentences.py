"""The sentences that lead a comparison. They hold no text from the runs."""

from __future__ import annotations

from mindspeed_perf.analysis.comparison import Comparison, Throughput, Unit
from mindspeed_perf.analysis.difference import BETWEEN_LAUNCHES, FEWEST_STEPS, Difference
from mindspeed_perf.analysis.gate import Doubt, Gate, Result
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.report.wording import percent

_DOUBTS = {
    Doubt.B_IS_DOWN: "B has stalled, stopped or failed, so its steps do not show that it works. "
    "To judge them all the same, end --steps-b before its last step",
    Doubt.B_HAS_NOT_TRAINED: "B's latest launch has finished no step, so the figures are of an earlier one",
    Doubt.SHARED_STEPS: "A and B share steps of one run, which hides a loss. "
    "Use --steps-a and --steps-b to set them apart",
    Doubt.FEW_STEPS: f"There are too few steps to tell: each run needs {FEWEST_STEPS} after its warm-up",
    Doubt.NO_THROUGHPUT: "The runs have no measure of throughput in common",
    Doubt.BETWEEN_LAUNCHES: "The loss of throughput is above the limit, but two launches of one job "
    f"can differ by {BETWEEN_LAUNCHES:.0%}",
    Doubt.MAY_BE_PADDING: "Samples/s fell by more than the limit, and tokens/s did not. "
    "B's extra tokens may be padding",
}


def headline(comparison: Comparison) -> str:
    """Throughput, and then each figure that points another way, with the reason."""
    throughput, step_ms = comparison.throughput, comparison.step_ms
    if step_ms.difference is None:
        return "There are too few steps to tell whether the throughput changed."
    if throughput is None:
        return f"{_why_no_throughput(comparison)} {_step_time(step_ms)}"
    sentences = [_throughput(throughput)]
    if throughput.figure.exceeds_noise is None:
        return sentences[0]
    samples = comparison.samples_per_second
    if throughput.unit is Unit.TOKENS and samples.noise and _trend(samples) != _trend(throughput.figure):
        sentences.append(f"Samples/s is {_higher_or_lower(samples)}: the samples differ in length.")
    if not throughput.is_same_work:
        work = _change(throughput.work_ratio - 1, "more", "fewer")
        time = _change(step_ms.change_fraction, "more", "less")
        sentences.append(f"A step of B holds {work} {throughput.unit.value}, and takes {time} time.")
    elif step_ms.exceeds_noise:
        sentences.append(_step_time(step_ms))
    if (per_device := comparison.throughput_per_device) is not None:
        before, after = comparison.a.layout.world_size, comparison.b.layout.world_size
        sentences.append(
            f"The number of devices went from {before:,} to {after:,}, "
            f"and the throughput per device is {_higher_or_lower(per_device)}."
        )
    return " ".join(sentences)


def gate_sentence(comparison: Comparison, gate: Gate) -> str:
    if gate.doubt in _DOUBTS:
        return f"{_DOUBTS[gate.doubt]}."
    assert comparison.throughput is not None
    limit, largest_loss = f"{100 * gate.limit_fraction:g}%", comparison.throughput.largest_loss
    if gate.result is Result.FAILED:
        return f"The loss of throughput is above the limit of {limit}, and beyond noise."
    if gate.doubt is Doubt.NOISE:
        return (
            f"A loss above the limit of {limit} can be neither shown nor excluded: "
            f"with this noise it may be up to {percent(min(largest_loss, 1))}. Compare more steps."
        )
    if largest_loss <= 0:
        return f"No throughput is lost; the limit is {limit}."
    sentence = f"The loss of throughput is at most {percent(largest_loss)}, with 95% confidence"
    if largest_loss > gate.limit_fraction:
        return f"{sentence}. The limit is {limit}, but two launches of one job can differ by that much."
    return f"{sentence}; the limit is {limit}."


def steps_text(summary: Summary) -> str:
    analysed = summary.analysed_steps
    return f"steps {analysed.first} to {analysed.last}" if analysed.count else "no steps"


def _throughput(throughput: Throughput) -> str:
    figure = throughput.figure
    change = f"{_change(figure.change_fraction, 'higher', 'lower')} than A's, in {throughput.unit.value}/s"
    if figure.noise is None or not figure.a:
        return f"There are too few steps to tell whether the throughput changed. In those, B's is {change}."
    if figure.exceeds_noise:
        return f"B's throughput is {change}."
    return (
        f"B's throughput differs from A's by no more than the noise: {figure.change_fraction:+.1%} "
        f"in {throughput.unit.value}/s, with a noise of {percent(figure.noise / figure.a)}."
    )


def _why_no_throughput(comparison: Comparison) -> str:
    if comparison.samples_per_second.difference is None:
        return "Throughput cannot be compared, since the runs did not both record their samples or tokens."
    return "Throughput cannot be compared: the sequence lengths differ, and a run did not count its tokens."


def _step_time(step_ms: Difference) -> str:
    if step_ms.exceeds_noise is None:
        return "There are too few steps to tell whether the step time changed."
    if not step_ms.exceeds_noise:
        return "The step times differ by no more than the noise."
    return f"A step of B takes {_change(step_ms.change_fraction, 'more', 'less')} time."


def _higher_or_lower(figure: Difference) -> str:
    change = _change(figure.change_fraction, "higher", "lower")
    return f"{change}, within the noise" if figure.exceeds_noise is False else change


def _change(fraction: float | None, up: str, down: str) -> str:
    return f"{percent(abs(fraction or 0.0))} {up if (fraction or 0.0) >= 0 else down}"


def _trend(figure: Difference) -> bool | None:
    """Whether it rose. None within the noise."""
    return (figure.difference or 0.0) > 0 if figure.exceeds_noise else None
