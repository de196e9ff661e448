"""Restarts with other settings or hosts, in words."""

from __future__ import annotations

from mindspeed_perf.analysis.changed_settings import ChangedSetting
from mindspeed_perf.analysis.configuration_changes import ConfigurationChange
from mindspeed_perf.analysis.difference import Difference
from mindspeed_perf.analysis.predicted_gains import is_modelled
from mindspeed_perf.report.plural import counted, plural
from mindspeed_perf.report.wording import NOISE_VERDICTS, number, ranks_text, setting_value
from mindspeed_perf.stacks.launch_options import flag_of

_MOST_CHANGES, _MOST_SETTINGS, _MOST_HOSTS, _MOST_LEFT_OUT = 4, 6, 3, 3


def change_figures(changes: list[ConfigurationChange]) -> list[tuple[str, str]]:
    """Labels with their texts."""
    rows = [(f"Change at step {change.step}", _text(change)) for change in changes[-_MOST_CHANGES:]]
    if earlier := len(changes) - len(rows):
        rows.insert(0, ("Earlier changes", f"{earlier}; --json lists them"))
    return rows


def _text(change: ConfigurationChange) -> str:
    changed = [*_hosts(change), *map(_setting, change.settings[:_MOST_SETTINGS])]
    if len(change.settings) > _MOST_SETTINGS:
        changed.append(counted(len(change.settings) - _MOST_SETTINGS, "more setting"))
    effects = [
        _effect("Step time", change.step_ms, "ms"),
        _effect("Throughput", change.samples_per_second, "samples/s"),
        _prediction(change),
    ]
    return " ".join(["; ".join(changed) + ".", *filter(None, effects)])


def _effect(title: str, figure: Difference, unit: str) -> str:
    if figure.change_fraction is None:
        return ""
    verdict = (
        "too few steps to tell" if figure.exceeds_noise is None else NOISE_VERDICTS[figure.exceeds_noise]
    )
    amounts = f"{number(figure.a, 1)} -> {number(figure.b, 1)} {unit}"
    return f"{title} {amounts} ({figure.change_fraction:+.1%}, {verdict})."


def _prediction(change: ConfigurationChange) -> str:
    if change.predicted_gain_fraction_range is None:
        return ""
    low, high = change.predicted_gain_fraction_range
    text = f"{change.predicted_gain_fraction:.1%} predicted ({low:.1%} to {high:.1%})"
    if change.gain_fraction is not None:
        text += f", {change.gain_fraction:.1%} measured"
    others = [_name(setting) for setting in change.settings if not is_modelled(setting)]
    if len(others) > _MOST_LEFT_OUT:
        others[_MOST_LEFT_OUT:] = [counted(len(others) - _MOST_LEFT_OUT, "more setting")]
    if change.moved_ranks and change.hosts_removed and change.hosts_added:
        others.append("the hosts")
    left_out = f" The prediction leaves out the change of {', '.join(others)}." if others else ""
    return f"Gain per sample: {text}.{left_out}"


def _hosts(change: ConfigurationChange) -> list[str]:
    removed, added = change.hosts_removed, change.hosts_added
    if removed and added:
        return [f"{_listed(removed)} replaced by {_listed(added)}"]
    if removed or added:
        return [f"{_listed(removed or added)} {'removed' if removed else 'added'}"]
    return [f"{ranks_text(change.moved_ranks)} moved to another device"] if change.moved_ranks else []


def _listed(hosts: list[str]) -> str:
    more = f" and {len(hosts) - _MOST_HOSTS} more" if len(hosts) > _MOST_HOSTS else ""
    return f"{plural('host', len(hosts))} {', '.join(hosts[:_MOST_HOSTS])}{more}"


def _setting(change: ChangedSetting) -> str:
    return f"{_name(change)} {setting_value(change.a)} -> {setting_value(change.b)}"


def _name(change: ChangedSetting) -> str:
    if change.group == "arguments":
        return flag_of(change.name)
    return f"device {change.name}" if change.group == "device" else change.name
