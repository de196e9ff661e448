"""Compares a report's JSON with the truth, and sums the results up."""

import dataclasses
from collections import namedtuple

from tests.support import synthetic_job as synthetic
from tests.support.accuracy.jobs import draw_case
from tests.support.accuracy.truth import Truth
from tests.support.runs import report_json

#: `target` is the share that must be right, or None for a figure that is only shown.
Measure = namedtuple("Measure", "title target")
MEASURES = {
    "first": Measure("The costliest continuing cause is first", 0.95),
    "gain": Measure("Its gain is within 3 points", 0.90),
    "ended": Measure("Ended faults that cost over 5% are listed", 1.0),
    "unaccused": Measure("Healthy jobs are not accused", 0.98),
    "no_all_clear": Measure("Jobs that still lose 10% are not called healthy", 1.0),
    "cleared": Measure("Healthy jobs are called healthy", None),
    "leak": Measure("Memory leaks are listed", None),
}
#: `about` is the fault that the mark concerns, if there is one.
Mark = namedtuple("Mark", "measure right about")
Result = namedtuple("Result", "seed marks description")

LEAST_COST, TIE, GAIN_TOLERANCE, GRAVE_LOSS = 0.05, 0.02, 0.03, 0.10
_MOST_RANKS_SHOWN = 8


def judge(seed, folder):
    case = draw_case(seed)
    for launch in case.launches:
        synthetic.write_run(folder, launch)
    report, truth = report_json(folder), Truth(case)
    return Result(seed, list(marks_of(case, truth, report)), _describe(case, truth, report))


def tally(results):
    """For each measure, how many were right and how many were scored."""
    marks = [mark for result in results for mark in result.marks]
    scored = {name: [mark.right for mark in marks if mark.measure == name] for name in MEASURES}
    return {name: (sum(rights), len(rights)) for name, rights in scored.items()}


def marks_of(case, truth, report):
    verdict = report["verdict"]
    findings = [finding for finding in report["findings"] if finding["cause"] != "bubble"]
    if not case.faults:
        yield Mark("unaccused", verdict not in ("degraded", "down") and not _accusations(case, findings), "")
        yield Mark("cleared", verdict == "healthy", "")
        return
    if truth.latest_loss() >= GRAVE_LOSS:
        yield Mark("no_all_clear", verdict != "healthy", "")
    for planted in case.faults:
        matching = [finding for finding in findings if _names(finding, planted, case, truth)]
        if planted.fault.cause == "memory_leak":
            yield Mark("leak", bool(matching), _label(planted))
            findings = [finding for finding in findings if finding not in matching]
        elif not planted.continues and truth.costs(planted)[0] > LEAST_COST:
            yield Mark("ended", bool(matching), _label(planted))
    yield from _marks_of_the_costliest(case, truth, findings)


def _accusations(case, findings):
    """The steps before a speed-up may be called a slowdown that has ended."""
    sped_up = case.launches[0].planted(synthetic.SlowCompute)
    return [f for f in findings if not (sped_up and f["cause"] == "job_slowdown" and f["last_step"])]


def _marks_of_the_costliest(case, truth, findings):
    costs = {planted: truth.costs(planted) for planted in case.faults if planted.continues}
    costliest = max(costs, key=costs.get, default=None)
    if not costliest or costs[costliest][0] < LEAST_COST:
        return
    tied = [planted for planted, (_, highest) in costs.items() if highest >= costs[costliest][0] - TIE]
    found = next((f for f in findings if any(_names(f, planted, case, truth) for planted in tied)), None)
    yield Mark("first", found is not None and found is findings[0], _label(costliest))
    close = (
        found is not None
        and found["gain_fraction"] is not None
        and any(abs(found["gain_fraction"] - gain) <= GAIN_TOLERANCE for gain in _gains(found, case, truth))
    )
    yield Mark("gain", close, _label(costliest))


def _steps_of(finding, truth):
    return finding["first_step"] or 1, finding["last_step"] or truth.last_step


def _gains(finding, case, truth):
    """Between the finding's own steps, for each fault that it names and for all of them together."""
    named = [planted for planted in case.faults if _names(finding, planted, case, truth)]
    fixes = [named, *([planted] for planted in named)] if named else []
    return [gain for fixed in fixes for gain in truth.gains(fixed, *_steps_of(finding, truth))]


def _names(finding, planted, case, truth):
    if finding["cause"] not in (planted.fault.cause, *planted.other_names):
        return False
    (first, last), (true_first, true_last) = _steps_of(finding, truth), truth.span(planted)
    if (finding["last_step"] is None) != planted.continues or first > true_last or last < true_first:
        return False
    if finding["cause"] in ("job_slowdown", "exposed_communication"):
        return True
    ranks = set(finding["ranks"])
    if planted.some_of:
        return bool(ranks & planted.some_of)
    alike = [other for other in case.faults if finding["cause"] in (other.fault.cause, *other.other_names)]
    places = [other.within or other.some_of for other in alike]
    return ranks >= planted.culprits and (not all(places) or ranks <= set().union(*places))


def _label(planted):
    return f"{type(planted.fault).__name__} ({planted.timing})"


def _brief(value):
    """A dataclass without its defaults."""
    if isinstance(value, float):
        return f"{value:.3g}"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    usual = type(value)()
    names = [field.name for field in dataclasses.fields(value) if field.name != "fault"]
    changed = [name for name in names if getattr(value, name) != getattr(usual, name)]
    return (
        f"{type(value).__name__}({', '.join(f'{name}={_brief(getattr(value, name))}' for name in changed)})"
    )


def _describe(case, truth, report):
    job, last = case.launches[0], case.launches[-1]
    lines = [_brief(job)]
    if last is not job:
        lines.append(
            f"restart: steps {last.first_step}-{last.last_step}, {last.host_names or last.arguments}"
        )
    lines += [f"harmless: {_brief(event)}" for event in job.faults[: len(job.faults) - len(case.faults)]]
    for planted in case.faults:
        (first_step, last_step), (lowest, highest) = truth.span(planted), truth.costs(planted)
        lines.append(
            f"truth: {_brief(planted.fault)} {planted.timing}, steps {first_step}-{last_step}, "
            f"costs {lowest:.1%} to {highest:.1%}" + "".join(f", or {name}" for name in planted.other_names)
        )
    lines.append(f"verdict: {report['verdict']}; the latest steps lose {truth.latest_loss():.1%}")
    for finding in report["findings"]:
        ranks, gain = finding["ranks"], finding["gain_fraction"]
        where = ranks if len(ranks) <= _MOST_RANKS_SHOWN else f"{len(ranks)} ranks"
        true_gains = " or ".join(dict.fromkeys(f"{gain:.1%}" for gain in _gains(finding, case, truth)))
        if finding["cause"] != "bubble":
            lines.append(
                f"found: {finding['cause']} on {where}, "
                f"steps {finding['first_step']}-{finding['last_step'] or ''}, "
                f"gain {'none' if gain is None else f'{gain:.1%}'} (true: {true_gains or 'matches no fault'})"
            )
    return "\n".join(lines)
