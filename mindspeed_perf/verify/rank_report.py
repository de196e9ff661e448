"""How each process of a verified job tells `verify` its patches, versions and settings."""

from __future__ import annotations

import atexit
import json
import os
import platform
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mindspeed_perf import __version__
from mindspeed_perf.runtime import device, guard, notices, session, settings
from mindspeed_perf.runtime.recording.settings import DIR
from mindspeed_perf.schema.atomic_file import replacing
from mindspeed_perf.stacks import installation, releases


@dataclass
class PatchStatus:
    state: str
    reason: str | None
    counters: dict[str, float]


@dataclass
class DeviceInUse:
    kind: str
    name: str | None


@dataclass
class RankReport:
    rank: int
    #: False for the report from a process's start, which knows only its rank.
    at_exit: bool = False
    world_size: int = 0
    patches: dict[str, PatchStatus] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=lambda: {"mindspeed_perf": __version__})
    device: DeviceInUse | None = None
    settings: dict[str, str] = field(default_factory=dict)

    def patches_in(self, *states: str) -> list[str]:
        return [name for name, patch in self.patches.items() if patch.state in states]


def report_to_verify(folder: str) -> None:
    """Called in the job, by the patch's import."""
    # Here and not in the launch's environment, since a launch script may name a run directory itself.
    os.environ[DIR.variable] = os.path.join(folder, "recording")
    path = Path(folder, f"process-{platform.node()}-{os.getpid()}.json")
    # Now too, so that a process which skips its exit handlers is still known to have loaded us.
    _write(path, at_exit=False)
    atexit.register(_write_at_exit, path, os.getpid())


def read_reports(folder: Path) -> list[RankReport]:
    """One for each rank, in order."""
    reports = [_read(path) for path in sorted(folder.glob("process-*.json"))]
    # Data workers and helper scripts share a rank with the process that trains, and apply less.
    reports.sort(key=lambda report: (len(report.patches_in(guard.APPLIED, guard.FAILED)), report.at_exit))
    by_rank = {report.rank: report for report in reports}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _read(path: Path) -> RankReport:
    values = json.loads(path.read_bytes())
    values["patches"] = {name: PatchStatus(**patch) for name, patch in values["patches"].items()}
    if values.get("device"):
        values["device"] = DeviceInUse(**values["device"])
    return RankReport(**values)


def _write_at_exit(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits exit handlers.
        _write(path, at_exit=True)


def _write(path: Path, at_exit: bool) -> None:
    try:
        report = _final_report() if at_exit else RankReport(notices.rank())
        with replacing(path) as file:
            file.write(json.dumps(asdict(report)).encode())
    except Exception as error:
        notices.warn(f"cannot report to verify ({type(error).__name__}: {error})")


def _final_report() -> RankReport:
    megatron = releases.installed()
    torch = sys.modules.get("torch")
    world_size = os.environ.get("WORLD_SIZE", "")
    versions = {
        "mindspeed_perf": __version__,
        "Python": platform.python_version(),
        "torch": getattr(torch, "__version__", None),
        "torch_npu": getattr(sys.modules.get("torch_npu"), "__version__", None),
        "Megatron": megatron.version if megatron else None,
        "MindSpeed": installation.package_version("mindspeed"),
        "MindSpeed-LLM": installation.mindspeed_llm_version(),
    }
    used = None
    if torch is not None:
        chosen = device.current()
        used = DeviceInUse(chosen.kind, chosen.name() if chosen.is_initialized() else None)
        versions.update(chosen.toolkit())
    users_own = (setting.variable for setting in session.SETTINGS if setting not in (settings.ENABLED, DIR))
    return RankReport(
        notices.rank(),
        at_exit=True,
        world_size=int(world_size) if world_size.isdecimal() else 1,
        patches={name: PatchStatus(**status) for name, status in session.status().items()},
        versions={name: str(version) for name, version in versions.items() if version},
        device=used,
        settings={name: os.environ[name] for name in users_own if os.environ.get(name)},
    )
