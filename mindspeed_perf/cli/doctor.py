"""`doctor`: what is installed, which settings are in force, what would be patched and what to fix."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Iterator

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


@dataclass
class Torch:
    version: str
    device: str | None = None
    device_count: int = 0
    #: Why it cannot be imported.
    error: str | None = None


@dataclass
class Megatron:
    version: str
    layout: str
    folders: list[str]
    #: Whether it has a microbatch calculator, and `pretrain()`.
    calculator: bool
    training: bool


@dataclass
class SettingValue:
    value: object
    #: As it stands in the environment.
    text: str | None


@dataclass
class PatchPlan:
    would_apply: bool
    reason: str | None


@dataclass
class Problem:
    problem: str
    fix: str


@dataclass
class Facts:
    """The names of its fields, and of theirs, are the keys of `--json`."""

    mindspeed_perf: str
    python: str
    torch: Torch | None
    torch_npu: str | None
    megatron: Megatron | None
    mindspeed: str | None
    mindspeed_llm: str | None
    apex: str
    settings: dict[str, SettingValue]
    patches: dict[str, PatchPlan]
    problems: list[Problem]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(options: argparse.Namespace) -> int:
    facts = examine()
    print(json.dumps(asdict(facts), indent=2) if options.json else _as_text(facts))
    return 0


def examine() -> Facts:
    megatron = _examine_megatron()
    values, problems = _examine_settings()
    facts = Facts(
        mindspeed_perf=__version__,
        python=platform.python_version(),
        torch=_examine_torch(),
        torch_npu=installation.package_version("torch_npu"),
        megatron=megatron,
        mindspeed=installation.package_version("mindspeed"),
        mindspeed_llm=installation.mindspeed_llm_version(),
        apex=installation.apex(),
        settings=values,
        patches=_plan(megatron, blocked=bool(problems)),
        problems=problems,
    )
    facts.problems += _stack_problems(facts)
    return facts


def _examine_megatron() -> Megatron | None:
    found = releases.installed()
    if found is None:
        return None
    calculator = found.has_module(found.layout.builder_module)
    return Megatron(found.version, found.layout.releases, list(found.folders), calculator, found.has_pretrain)


def _examine_torch() -> Torch | None:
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
        return Torch(version, error=f"importing it took more than {_PROBE_TIMEOUT_S} s")
    if child.returncode == 0:
        return Torch(**json.loads(child.stdout.splitlines()[-1]))
    causes = [line for line in child.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
    return Torch(version, error="; ".join(causes) or f"exit status {child.returncode}")


def _examine_settings() -> tuple[dict[str, SettingValue], list[Problem]]:
    values, problems = {}, []
    for setting in session.SETTINGS:
        try:
            value = setting.read()
        except SettingError as error:
            value = None
            problems.append(Problem(str(error), f"Correct or unset {setting.variable}."))
        if isinstance(value, list):
            value = ";".join(map(format_core_list, value))
        values[setting.variable] = SettingValue(value, os.environ.get(setting.variable))
    if label := values["ML_VERSION"].value:
        try:
            releases.check_ml_version(str(label), releases.installed())
        except SettingError as error:
            problems.append(Problem(str(error), "Correct or unset ML_VERSION."))
    variables = {setting.variable for setting in session.SETTINGS}
    for name in sorted(os.environ):
        if name.startswith("MINDSPEED_PERF_") and name not in variables:
            values[name] = SettingValue("(not a setting; ignored)", os.environ[name])
    return values, problems


def _plan(megatron: Megatron | None, blocked: bool) -> dict[str, PatchPlan]:
    if blocked:
        reasons = {feature.key: "a bad setting would stop the job at start-up" for feature in FEATURES}
    else:
        reasons = session.reasons_to_stay_off()
    for feature in FEATURES:
        if feature.needs_megatron and megatron is None:
            reasons.setdefault(feature.key, "Megatron is not installed")
    if megatron is not None and not megatron.calculator:
        reasons.setdefault(Calculator.key, NO_CALCULATOR)
    return {
        feature.key: PatchPlan(feature.key not in reasons, reasons.get(feature.key)) for feature in FEATURES
    }


def _stack_problems(facts: Facts) -> Iterator[Problem]:
    torch, megatron = facts.torch, facts.megatron
    if torch is None:
        yield Problem(
            "torch is not installed.", "Install the build of torch 2.1 or later for your accelerator."
        )
    elif torch.error:
        on_ascend = facts.torch_npu or any(word in torch.error for word in ("torch_npu", "hccl"))
        yield Problem(f"import torch fails: {torch.error}", _CANN_ADVICE if on_ascend else "Reinstall torch.")
    elif torch.device == "cpu" and facts.torch_npu:
        yield Problem("torch_npu is installed, but finds no NPU.", _CANN_ADVICE)
    elif torch.device == "cpu":
        yield Problem("torch finds no accelerator.", "To try a launch on this machine, use `run --cpu`.")
    if megatron is None:
        yield Problem(
            "Megatron is not installed.",
            "Put a Megatron-LM checkout on PYTHONPATH, or install megatron-core.",
        )
    elif not megatron.training:
        yield Problem(
            "Only megatron.core is installed, so there is no pretrain().",
            "That suits a loop of your own; otherwise use a checkout, or megatron-core 0.17.1 or later.",
        )
    if facts.apex == "unrelated":
        yield Problem(
            "The installed apex is a web toolkit.", "Uninstall it; apex comes from NVIDIA or Ascend."
        )


def _as_text(facts: Facts) -> str:
    torch = megatron = None
    if facts.torch is not None:
        devices = (
            f"{facts.torch.device_count} x {facts.torch.device}" if facts.torch.device_count else "CPU only"
        )
        torch = f"{facts.torch.version} ({'cannot be imported' if facts.torch.error else devices})"
    if facts.megatron is not None:
        folders = ", ".join(facts.megatron.folders)
        megatron = f"{facts.megatron.version} (layout {facts.megatron.layout}) in {folders}"
    sections: dict[str, dict[str, str | None]] = {
        "Installed": {
            "mindspeed_perf": f"{facts.mindspeed_perf} on Python {facts.python}",
            "torch": torch,
            "torch_npu": facts.torch_npu,
            "Megatron": megatron,
            "MindSpeed": facts.mindspeed,
            "MindSpeed-LLM": facts.mindspeed_llm,
            "apex": _APEX_MEANINGS[facts.apex],
        },
        "Settings": {name: _setting_as_text(entry) for name, entry in facts.settings.items()},
        "Patches": {
            name: "would be applied" if plan.would_apply else f"skipped: {plan.reason}"
            for name, plan in facts.patches.items()
        },
    }
    lines = []
    for title, rows in sections.items():
        width = max(map(len, rows))
        lines += [title, *(f"  {name:{width}}  {text or 'absent'}" for name, text in rows.items()), ""]
    lines.append("To fix" if facts.problems else "Nothing to fix.")
    lines += [f"  - {entry.problem}\n    {entry.fix}" for entry in facts.problems]
    return "\n".join(lines)


def _setting_as_text(setting: SettingValue) -> str:
    if not setting.text:
        return "unset" if setting.value is None else f"{setting.value} (default)"
    if setting.value is None or str(setting.value) == setting.text:
        return repr(setting.text)
    return f"{setting.text!r} -> {setting.value}"
