"""`doctor`: what is installed, which settings are in force, what would be patched and what to mend."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from typing import Any

from mindspeed_perf import __version__
from mindspeed_perf.runtime import session
from mindspeed_perf.runtime.features import FEATURES
from mindspeed_perf.runtime.features.calculator import NO_CALCULATOR, Calculator
from mindspeed_perf.schema.core_list import format_core_list
from mindspeed_perf.schema.errors import SettingError
from mindspeed_perf.stacks import installation, releases

# In a child, because a failed import of torch_npu cannot be undone, and a bad driver can crash.
_PROBE = """
import json, torch
from mindspeed_perf.runtime import device
found = device.current()
print()
print(json.dumps({"version": torch.__version__, "device": found.kind, "device_count": found.count()}))
"""
_PROBE_TIMEOUT_S = 180
_CANN_ADVICE = (
    "Install CANN and source its set_env.sh. To work without an NPU, "
    "set TORCH_DEVICE_BACKEND_AUTOLOAD=0 or uninstall torch-npu."
)
_APEX_MEANINGS = {
    "real": "real",
    "stand-in": "absent; MindSpeed supplies a stand-in",
    "absent": "absent; from 0.8 Megatron falls back on torch",
    "unrelated": "the unrelated PyPI package of that name",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    facts = examine()
    print(json.dumps(facts, indent=2) if options.json else _as_text(facts))
    return 0


def examine() -> dict[str, Any]:
    problems: list[dict[str, str]] = []
    facts: dict[str, Any] = {
        "mindspeed_perf": __version__,
        "python": platform.python_version(),
        "torch": _examine_torch(),
        "torch_npu": installation.package_version("torch_npu"),
        "megatron": installation.megatron(),
        "mindspeed": installation.package_version("mindspeed"),
        "mindspeed_llm": installation.mindspeed_llm_version(),
        "apex": installation.apex(),
        "settings": _examine_settings(problems),
    }
    facts["patches"] = _plan(facts["megatron"], blocked=bool(problems))
    facts["problems"] = problems + [{"problem": what, "fix": fix} for what, fix in _stack_problems(facts)]
    return facts


def _examine_torch() -> dict[str, Any] | None:
    version = installation.package_version("torch")
    if version is None:
        return None
    try:
        child = subprocess.run(
            [sys.executable, "-c", _PROBE],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return {"version": version, "error": f"importing it took more than {_PROBE_TIMEOUT_S} s"}
    if child.returncode == 0:
        return {**json.loads(child.stdout.splitlines()[-1]), "error": None}
    causes = [line for line in child.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
    return {"version": version, "error": "; ".join(causes) or f"exit status {child.returncode}"}


def _examine_settings(problems: list[dict[str, str]]) -> dict[str, Any]:
    values = {}
    for setting in session.SETTINGS:
        try:
            value = setting.read()
        except SettingError as error:
            value = None
            problems.append({"problem": str(error), "fix": f"Correct or unset {setting.variable}."})
        if isinstance(value, list):
            value = ";".join(map(format_core_list, value))
        values[setting.variable] = {"value": value, "text": os.environ.get(setting.variable)}
    if values["ML_VERSION"]["value"]:
        try:
            releases.check_ml_version(values["ML_VERSION"]["value"], releases.installed())
        except SettingError as error:
            problems.append({"problem": str(error), "fix": "Correct or unset ML_VERSION."})
    known = {setting.variable for setting in session.SETTINGS}
    for name in sorted(os.environ):
        if name.startswith("MINDSPEED_PERF_") and name not in known:
            values[name] = {"value": "(not a setting; ignored)", "text": os.environ[name]}
    return values


def _plan(megatron: dict[str, Any] | None, blocked: bool) -> dict[str, Any]:
    if blocked:
        reasons = {feature.key: "a bad setting would stop the job at start-up" for feature in FEATURES}
    else:
        reasons = session.reasons_to_stay_off()
    for feature in FEATURES:
        if feature.needs_megatron and megatron is None:
            reasons.setdefault(feature.key, "Megatron is not installed")
    if megatron is not None and not megatron["calculator"]:
        reasons.setdefault(Calculator.key, NO_CALCULATOR)
    return {
        feature.key: {"would_apply": feature.key not in reasons, "reason": reasons.get(feature.key)}
        for feature in FEATURES
    }


def _stack_problems(facts: dict[str, Any]) -> list[tuple[str, str]]:
    torch, megatron = facts["torch"], facts["megatron"]
    found = []
    if torch is None:
        found.append(
            ("torch is not installed.", "Install the build of torch 2.1 or later for your accelerator.")
        )
    elif torch["error"]:
        on_ascend = facts["torch_npu"] or any(word in torch["error"] for word in ("torch_npu", "hccl"))
        found.append(
            (f"import torch fails: {torch['error']}", _CANN_ADVICE if on_ascend else "Reinstall torch.")
        )
    elif torch["device"] == "cpu" and facts["torch_npu"]:
        found.append(("torch_npu is installed, but finds no NPU.", _CANN_ADVICE))
    elif torch["device"] == "cpu":
        found.append(("torch finds no accelerator.", "To try a launch on this machine, use `run --cpu`."))
    if megatron is None:
        found.append(
            (
                "Megatron is not installed.",
                "Put a Megatron-LM checkout on PYTHONPATH, or install megatron-core.",
            )
        )
    elif not megatron["training"]:
        found.append(
            (
                "Only megatron.core is installed, so there is no pretrain().",
                "That suits a loop of your own; otherwise use a checkout, or megatron-core 0.17.1 or later.",
            )
        )
    if facts["apex"] == "unrelated":
        found.append(
            ("The installed apex is a web toolkit.", "Uninstall it; apex comes from NVIDIA or Ascend.")
        )
    return found


def _as_text(facts: dict[str, Any]) -> str:
    torch, megatron = facts["torch"], facts["megatron"]
    if torch is not None:
        devices = (
            f"{torch.get('device_count')} x {torch.get('device')}"
            if torch.get("device_count")
            else "CPU only"
        )
        torch = f"{torch['version']} ({'cannot be imported' if torch['error'] else devices})"
    if megatron is not None:
        megatron = f"{megatron['version']} (layout {megatron['layout']}) in {', '.join(megatron['folders'])}"
    sections = {
        "Installed": {
            "mindspeed_perf": f"{facts['mindspeed_perf']} on Python {facts['python']}",
            "torch": torch,
            "torch_npu": facts["torch_npu"],
            "Megatron": megatron,
            "MindSpeed": facts["mindspeed"],
            "MindSpeed-LLM": facts["mindspeed_llm"],
            "apex": _APEX_MEANINGS[facts["apex"]],
        },
        "Settings": {name: _setting_as_text(**entry) for name, entry in facts["settings"].items()},
        "Patches": {
            name: "would be applied" if plan["would_apply"] else f"skipped: {plan['reason']}"
            for name, plan in facts["patches"].items()
        },
    }
    lines = []
    for title, rows in sections.items():
        width = max(map(len, rows))
        lines += [title, *(f"  {name:{width}}  {text or 'absent'}" for name, text in rows.items()), ""]
    lines.append("To mend" if facts["problems"] else "Nothing to mend.")
    lines += [f"  - {entry['problem']}\n    {entry['fix']}" for entry in facts["problems"]]
    return "\n".join(lines)


def _setting_as_text(value: Any, text: str | None) -> str:
    if text:
        return f"{text!r}" + (f" -> {value}" if value is not None and str(value) != text else "")
    return "unset" if value is None else f"{value} (default)"
