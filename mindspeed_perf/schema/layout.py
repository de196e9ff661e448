"""How a job is spread over its ranks, and where one rank stands in it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    world_size: int = 1
    #: The pipeline's size.
    stages: int = 1
    dp_size: int = 1
    tp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1
    #: Model chunks on each stage; more than one with interleaving.
    chunks: int = 1
    #: "none", "1f1b", "interleaved", or the name of the option that brings another schedule.
    schedule: str = "none"

    @property
    def has_compute_groups(self) -> bool:
        """Whether ranks wait for each other inside their forwards and backwards."""
        return self.tp_size * self.cp_size * self.ep_size > 1

    @property
    def parallel_sizes(self) -> dict[str, int]:
        return {
            "tp": self.tp_size,
            "pp": self.stages,
            "dp": self.dp_size,
            "cp": self.cp_size,
            "ep": self.ep_size,
        }


@dataclass(frozen=True)
class Rank:
    """A rank's place in the job."""

    rank: int
    world_size: int = 1
    host: str = ""
    #: Ranks with the same value share a clock.
    node: str = ""
    device: str = ""
    total_bytes: int | None = None
    stage: int = 0
    stages: int = 1
    dp_rank: int = 0
    dp_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1
    prev_rank: int | None = None
    next_rank: int | None = None

    def layout(self, chunks: int, schedule: str) -> Layout:
        return Layout(
            self.world_size,
            self.stages,
            self.dp_size,
            self.tp_size,
            self.cp_size,
            self.ep_size,
            chunks,
            schedule,
        )
