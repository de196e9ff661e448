"""The table of Megatron releases, and which of them is installed. Imports no part of Megatron."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from typing import NamedTuple

from mindspeed_perf.schema.errors import SettingError
from mindspeed_perf.stacks.hook_targets import Target

#: MindSpeed-LLM's labels, and the Megatron release that each runs on. They are not ordered.
ML_VERSIONS = {
    "1.0": (0, 4),
    "1.1": (0, 6),
    "1.2": (0, 6),
    "1.0.0": (0, 6),
    "2.0.0": (0, 8),
    "2.1.0": (0, 8),
    "2.2.0": (0, 12),
    "2.3.0": (0, 12),
    "26.0.0": (0, 12),
    "26.1.0": (0, 12),
}


class CalculatorLayout(NamedTuple):
    """Where a range of releases keeps its microbatch calculator."""

    releases: str
    since: tuple[int, int]
    builder_module: str
    builder: str
    #: The module whose global the schedule reads.
    holder_module: str
    parameters: tuple[str, ...]

    @property
    def ignores_rampup(self) -> bool:
        return "step_batch_size_schedule" in self.parameters

    @property
    def builder_targets(self) -> tuple[Target, ...]:
        return (Target(self.builder_module, self.builder),)

    @property
    def rampup_dropping_targets(self) -> tuple[Target, ...]:
        """The functions that accept a ramp-up, and drop it before the builder sees it."""
        names = ("init_num_microbatches_calculator", "reconfigure_num_microbatches_calculator")
        return tuple(Target(self.builder_module, name) for name in names if self.ignores_rampup)


_CORE = "megatron.core.num_microbatches_calculator"
_BUILD = "build_num_microbatches_calculator"
_SIZES = ("global_batch_size", "micro_batch_size", "data_parallel_size")
_DECREASE = "decrease_batch_size_if_needed"

LAYOUTS = (
    CalculatorLayout("0.4-0.5", (0, 0), "megatron.microbatches", _BUILD, "megatron.global_vars", ("args",)),
    CalculatorLayout(
        "0.6-0.7",
        (0, 6),
        "megatron.training.microbatches",
        _BUILD,
        "megatron.training.global_vars",
        ("args",),
    ),
    CalculatorLayout("0.8", (0, 8), _CORE, _BUILD, _CORE, ("rank", "rampup_batch_size", *_SIZES)),
    CalculatorLayout(
        "0.9-0.17", (0, 9), _CORE, "_" + _BUILD, _CORE, ("rank", "rampup_batch_size", *_SIZES, _DECREASE)
    ),
    CalculatorLayout(
        "0.18 and later",
        (0, 18),
        _CORE,
        "_" + _BUILD,
        _CORE,
        ("rank", *_SIZES, _DECREASE, "step_batch_size_schedule", "seq_length"),
    ),
)


class Installed(NamedTuple):
    version: str
    layout: CalculatorLayout
    folders: tuple[str, ...]

    def has_module(self, name: str) -> bool:
        return _source_path(self.folders, name) is not None

    @property
    def has_pretrain(self) -> bool:
        return self.has_module("megatron.training.training") or self.has_module("megatron.training")


def layout_of(release: tuple[int, int]) -> CalculatorLayout:
    return [layout for layout in LAYOUTS if layout.since <= release][-1]


def installed() -> Installed | None:
    folders = _package_folders()
    info = _read(_source_path(folders, "megatron.core.package_info"))
    numbers = re.findall(r"^(?:MAJOR|MINOR|PATCH) *= *(\d+)", info, re.MULTILINE)
    # The source decides first, since a checkout between two releases carries the next one's number.
    layout = next((layout for layout in reversed(LAYOUTS) if _matches(folders, layout)), None)
    if layout is None and len(numbers) >= 2:
        layout = layout_of((int(numbers[0]), int(numbers[1])))
    return None if layout is None else Installed(".".join(numbers) or "of unknown version", layout, folders)


def parse_ml_version(text: str) -> str | None:
    label = text.lower()
    if label == "auto":
        return None
    if label.startswith("v"):
        label = label[1:]
    # In this order, because 1.0 and 1.0.0 are different releases.
    for spelling in (label, label + ".0"):
        if spelling in ML_VERSIONS:
            return spelling
    raise ValueError(text)


def check_ml_version(label: str | None, found: Installed | None) -> None:
    if label is None or found is None:
        return
    wanted = layout_of(ML_VERSIONS[label])
    if wanted != found.layout:
        raise SettingError(
            f"ML_VERSION={label} means the layout of Megatron {wanted.releases}, but {advice(found)}"
        )


def advice(found: Installed | None) -> str:
    """The installed release, and the values of ML_VERSION that suit it."""
    if found is None:
        return "No Megatron is on the path yet. Set ML_VERSION=auto to detect it."
    labels = [label for label, release in ML_VERSIONS.items() if layout_of(release) == found.layout]
    others = f" (or {', '.join(labels)})" if labels else ""
    layout = found.layout.releases
    return f"Megatron {found.version} is installed (layout {layout}). Set ML_VERSION=auto{others}."


def _package_folders() -> tuple[str, ...]:
    if "megatron" in sys.modules:
        return tuple(getattr(sys.modules["megatron"], "__path__", ()))
    spec = importlib.util.find_spec("megatron")
    return tuple(spec.submodule_search_locations or ()) if spec else ()


def _source_path(folders: tuple[str, ...], module: str) -> str | None:
    parts = module.split(".")[1:]
    for folder in folders:
        # Only the first folder that holds the subpackage counts, as for Python itself.
        if len(parts) == 1 or os.path.isdir(os.path.join(folder, parts[0])):
            path = os.path.join(folder, *parts) + ".py"
            return path if os.path.isfile(path) else None
    return None


def _read(path: str | None) -> str:
    if path is None:
        return ""
    with open(path, encoding="utf-8", errors="replace") as source:
        return source.read()


def _matches(folders: tuple[str, ...], layout: CalculatorLayout) -> bool:
    source = _read(_source_path(folders, layout.builder_module))
    signature = re.search(rf"^def {layout.builder}\((.*?)\)", source, re.MULTILINE | re.DOTALL)
    return signature is not None and set(layout.parameters) <= set(re.findall(r"\w+", signature.group(1)))
