"""What opening a run directory finds missing, damaged or left out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from mindspeed_perf.analysis.notes import Note


@dataclass(frozen=True)
class EmptyFolder(Note):
    folder: Path


@dataclass(frozen=True)
class StrayFiles(Note):
    count: int
    example: Path


@dataclass(frozen=True)
class PackedFiles(Note):
    """Files of a run that are compressed or in an archive."""

    count: int
    example: Path


@dataclass(frozen=True)
class UnreachablePaths(Note):
    """Links that lead nowhere, and folders that cannot be listed."""

    count: int
    example: Path
    cause: str


@dataclass(frozen=True)
class RanksInOneFolder(Note):
    """Their spans and heartbeats have the same names, and do not say whose they are."""

    folder: Path


@dataclass(frozen=True)
class FileLeftOut(Note):
    path: Path
    cause: str


@dataclass(frozen=True)
class DamagedRecords(Note):
    path: Path
    count: int


@dataclass(frozen=True)
class FileCutOff(Note):
    path: Path
    offset: int


@dataclass(frozen=True)
class OversizedHeartbeat(Note):
    path: Path


@dataclass(frozen=True)
class MoreDamagedFiles(Note):
    count: int


@dataclass(frozen=True)
class DeletedRecords(Note):
    """The run directory was deleted while the job ran."""

    ranks: list[int]
    most_on_a_rank: int


@dataclass(frozen=True)
class OtherModels(Note):
    #: The latest launch of the model that is shown, and of each that is not.
    shown: str
    others: list[str]
    #: For each value in which the first of the others differs: the shown model's, and its own.
    differences: dict[str, tuple[object, object]]


@dataclass(frozen=True)
class OtherLayouts(Note):
    """Launches with other parallel sizes are left out. The steps are those of the latest of them."""

    first_step: int
    last_step: int


@dataclass(frozen=True)
class AbandonedSteps(Note):
    """The window holds no others."""


@dataclass(frozen=True)
class SampledSteps(Note):
    sampled: int
    steps: int


@dataclass(frozen=True)
class RareStalls(Note):
    """Steps far slower than usual. A roll-up keeps one for each block, so there may be more."""

    count: int
    slowest_step: int
    slowest_ms: float
    usual_ms: float
    time_fraction: float


@dataclass(frozen=True)
class OnlyLatestSteps(Note):
    count: int
