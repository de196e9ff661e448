"""Which cores lie near which device, from the vendors' tools and sysfs. It opens no device."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from mindspeed_perf.schema.core_list import parse_core_list

SYSFS = Path("/sys")
_TOOL_TIMEOUT_S = 20


def cores_near_devices() -> list[set[int]] | None:
    """One set for each visible device, by the index that torch gives it; None if that is unknown."""
    try:
        return _near_npus() or _near_gpus() or None
    except (OSError, LookupError, ValueError):
        return None  # The tools' output varies by model, and an even split does no harm.


def _near_gpus() -> list[set[int]]:
    table = _ask("nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader")
    gpus = [[cell.strip() for cell in line.split(",")] for line in table.splitlines() if line.strip()]
    chosen = []
    for word in _visible("CUDA_VISIBLE_DEVICES", [gpu[0] for gpu in gpus]):
        chosen.append(
            next(iter([bus for index, uuid, bus in gpus if word == index or uuid.startswith(word)]), "")
        )
    return [_near_bus(bus) for bus in chosen]


def _near_npus() -> list[set[int]]:
    # Columns: card, chip on the card, logical id. A management chip has a dash for the last.
    chips = re.findall(r"^\s*(\d+)\s+\d+\s+(\d+)\s", _ask("npu-smi", "info", "-m"), re.MULTILINE)
    if not chips:
        return []
    card_of = {logical: card for card, logical in chips}
    listed = dict(
        re.findall(r"^NPU(\d+)\s.*\s(\d[\d,-]*)\s*$", _ask("npu-smi", "info", "-t", "topo"), re.MULTILINE)
    )
    cards = [card_of[word] for word in _visible("ASCEND_RT_VISIBLE_DEVICES", sorted(card_of, key=int))]
    return [parse_core_list(listed[card]) if card in listed else _near_card(card) for card in cards]


def _near_card(card: str) -> set[int]:
    board = _ask("npu-smi", "info", "-t", "board", "-i", card)
    return _near_bus(re.findall(r"PCIe Bus Info\s*:\s*(\S+)", board)[0])


def _near_bus(address: str) -> set[int]:
    # nvidia-smi prints eight digits of the PCI domain, and sysfs four.
    node = int((SYSFS / "bus/pci/devices" / address.lower()[-12:] / "numa_node").read_text())
    return parse_core_list((SYSFS / f"devices/system/node/node{node}/cpulist").read_text())


def _visible(variable: str, everything: list[str]) -> list[str]:
    if variable not in os.environ:
        return everything
    return [word.strip() for word in os.environ[variable].split(",") if word.strip()]


def _ask(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TOOL_TIMEOUT_S, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def first_sibling(core: int) -> int:
    """The lowest hardware thread of the physical core that `core` belongs to."""
    try:
        siblings = (SYSFS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return min(parse_core_list(siblings))
    except (OSError, ValueError):
        return core
