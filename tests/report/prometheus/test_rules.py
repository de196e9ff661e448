"""The shipped rules, under `promtool test rules`. Series have a sample every minute."""

import json
import re
from pathlib import Path

import pytest

from mindspeed_perf.report.prometheus.metrics import HELP, PREFIX
from tests.support.launch import ROOT
from tests.support.prometheus import SHIPPED, promtool

RULES = (SHIPPED / "rules.yml").read_text()
SOUND = {
    "refresh_timestamp_seconds": "0+60x90",
    "last_step_timestamp_seconds": "0+60x90",
    "last_step_duration_seconds": "5x90",
    "samples_per_second": "100x90",
    "memory_headroom_ratio": "0.2x90",
    'finding_gain_ratio,cause="bubble"': "0.3x90",
    'verdict,verdict="down"': "0x90",
    'phase,phase="training"': "1x90",
    'phase,phase="ended"': "0x90",
}
# What happens, happens in minute 40.
ON, OFF, FROZEN = "0x39 1x50", "1x39 0x50", "0+60x39 2400x50"
NO_STEPS = {"last_step_timestamp_seconds": FROZEN}
DOWN = {**NO_STEPS, 'verdict,verdict="down"': ON}
SAVING = {**NO_STEPS, 'phase,phase="training"': OFF, 'phase,phase="checkpoint"': ON}
ENDED = {**NO_STEPS, 'phase,phase="training"': OFF, 'phase,phase="ended"': ON}
SLOW = {"samples_per_second": "100x39 80x50"}
STRAGGLER = {'finding_gain_ratio,cause="slow_rank",ranks="3"': "_x40 0.2x50"}
FULL = {"memory_headroom_ratio": "0.2x39 0.01x50"}
#: The series that differ from a sound job's, and by minute the alerts that fire.
CASES = {
    "sound": ({}, {90: []}),
    "down": (DOWN, {40: [], 42: ["Down"], 60: ["Down", "Hang"]}),
    "unnoticed hang": (NO_STEPS, {50: [], 52: ["Hang"]}),
    "long steps": ({**NO_STEPS, "last_step_duration_seconds": "200x90"}, {70: []}),
    "long checkpoint": (SAVING, {90: []}),
    "step after a long checkpoint": ({**NO_STEPS, 'phase,phase="training"': "1x39 0x29 1x20"}, {77: []}),
    "hang in a checkpoint": ({**DOWN, **SAVING}, {49: [], 51: ["DownOutsideSteps"]}),
    "old file": ({**NO_STEPS, "refresh_timestamp_seconds": FROZEN}, {45: [], 90: ["StaleData"]}),
    "watch is gone": (
        {name: values.replace("x90", "x40 stale") for name, values in SOUND.items()},
        {45: [], 48: ["StaleData"]},
    ),
    "ended": ({**ENDED, **SLOW, **STRAGGLER, **FULL, "refresh_timestamp_seconds": FROZEN}, {60: []}),
    "unreadable": ({'phase,phase="unreadable"': ON}, {49: [], 51: ["Unreadable"]}),
    "slowdown": (SLOW, {54: [], 56: ["Slowdown"]}),
    "small slowdown": ({"samples_per_second": "100x39 90x50"}, {60: []}),
    "straggler": (STRAGGLER, {54: [], 56: ["CostlyFault"]}),
    "full device": (FULL, {44: [], 46: ["MemoryRunningOut"]}),
    "leak": ({"memory_time_left_seconds": "24000-60x90"}, {44: [], 47: ["MemoryRunningOut"]}),
}


def series(name, values):
    metric, comma, labels = name.partition(",")
    return {"series": f'{PREFIX}{metric}{{run="/r",instance="a"{comma}{labels}}}', "values": values}


def firing(minute, alerts):
    return {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing", run="/r"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="MindspeedPerf{name}"}}', "value": 1} for name in alerts],
    }


@pytest.mark.slow
def test_each_rule_fires_when_it_should_and_only_then():
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [series(*pair) for pair in {**SOUND, **changes}.items()],
            "promql_expr_test": [firing(*pair) for pair in by_minute.items()],
        }
        for name, (changes, by_minute) in CASES.items()
    ]
    Path("tests.yml").write_text(json.dumps({"rule_files": [str(SHIPPED / "rules.yml")], "tests": tests}))
    promtool("test", "rules", "tests.yml")
    fired = {name for _, by_minute in CASES.values() for names in by_minute.values() for name in names}
    assert fired == set(re.findall(r"alert: MindspeedPerf(\w+)", RULES))


def test_the_rules_read_only_metrics_that_exist():
    assert set(re.findall(PREFIX + r"(\w+)", RULES)) <= set(HELP)


def test_the_manuals_joins_find_the_suspects_device():
    dcgm, npu = re.findall(r"```promql\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)
    clocks = {f'{PREFIX}suspect_info{{run="/r",rank="1"}}': 1}
    for rank, (host, device) in enumerate(["a0", "a1", "b1"]):
        labels = f'run="/r",rank="{rank}",host="{host}",device="{device}",uuid="GPU-{rank}"'
        clocks[f"{PREFIX}rank_info{{{labels}}}"] = 1
        clocks[f'DCGM_FI_DEV_SM_CLOCK{{UUID="GPU-{rank}"}}'] = 1000 + rank
        clocks[f'npu_chip_info_aicore_current_freq{{id="{device}",instance="{host}:8082"}}'] = 1000 + rank
    expected = [{"labels": '{rank="1"}', "value": 1001}]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": str(value)} for name, value in clocks.items()],
        "promql_expr_test": [
            {"expr": f"sum by (rank) ({join})", "exp_samples": expected} for join in (dcgm, npu)
        ],
    }
    Path("tests.yml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", "tests.yml")
