"""How each process of a verified job tells `verify` its patches, versions and settings."""

from __future__ import annotations

import atexit
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

from mindspeed_perf import __version__
from mindspeed_perf.runtime import device, guard, notices, session, settings
from mindspeed_perf.runtime.recording.settings import DIR
from mindspeed_perf.stacks import installation


def attend(folder: str) -> None:
    """Called in the job, by the patch's import."""
    # Here and not in the launch's environment, since a launch script may name a run directory itself.
    os.environ[DIR.variable] = os.path.join(folder, "recording")
    path = Path(folder, f"process-{platform.node()}-{os.getpid()}.json")
    # Now too, so that a process which skips its exit handlers is still known to have loaded us.
    _write(path, at_exit=False)
    atexit.register(_write_at_exit, path, os.getpid())


def read(folder: Path) -> list[dict[str, Any]]:
    """One account for each rank, in order."""
    accounts = [json.loads(path.read_text()) for path in sorted(folder.glob("process-*.json"))]
    # Data workers and helper scripts share a rank with the process that trains, and apply less.
    accounts.sort(
        key=lambda account: (len(patches_in(account, guard.APPLIED, guard.FAILED)), account["at_exit"])
    )
    by_rank = {account["rank"]: account for account in accounts}
    return [by_rank[rank] for rank in sorted(by_rank)]


def patches_in(account: dict[str, Any], *states: str) -> list[str]:
    return [name for name, patch in account["patches"].items() if patch["state"] in states]


def _write_at_exit(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits exit handlers.
        _write(path, at_exit=True)


def _write(path: Path, at_exit: bool) -> None:
    try:
        account = {"rank": notices.rank(), "at_exit": at_exit, "patches": {}, **(_facts() if at_exit else {})}
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(account))
        unfinished.replace(path)
    except Exception as error:
        notices.warn(f"cannot report to verify ({type(error).__name__}: {error})")


def _facts() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    world_size = os.environ.get("WORLD_SIZE", "")
    versions = {
        "mindspeed_perf": __version__,
        "Python": platform.python_version(),
        "torch": getattr(torch, "__version__", None),
        "torch_npu": getattr(sys.modules.get("torch_npu"), "__version__", None),
        "Megatron": (installation.megatron() or {}).get("version"),
        "MindSpeed": installation.package_version("mindspeed"),
        "MindSpeed-LLM": installation.mindspeed_llm_version(),
    }
    used = None
    if torch is not None:
        chosen = device.current()
        used = {"kind": chosen.kind, "name": chosen.name() if chosen.is_initialized() else None}
        versions.update(chosen.toolkit())
    users_own = (setting.variable for setting in session.SETTINGS if setting not in (settings.ENABLED, DIR))
    return {
        "patches": session.status(),
        "world_size": int(world_size) if world_size.isdecimal() else 1,
        "versions": {name: version for name, version in versions.items() if version},
        "device": used,
        "settings": {name: os.environ[name] for name in users_own if os.environ.get(name)},
    }
