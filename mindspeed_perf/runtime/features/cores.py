"""MINDSPEED_PERF_CORES: shares a machine's cores out among the ranks of a job."""

from __future__ import annotations

import os
import re
from typing import Sequence

from mindspeed_perf.runtime import affinity, notices
from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.guard import APPLIED, SKIPPED
from mindspeed_perf.runtime.settings import Setting
from mindspeed_perf.schema.core_list import format_core_list, parse_core_list
from mindspeed_perf.schema.errors import SettingError

# A spawned data worker imports us again, and must not divide its rank's share a second time.
_BOUND_RANK = "_MINDSPEED_PERF_BOUND_RANK"


def _parse_cores(text: str) -> str | list[set[int]] | None:
    if text.lower() in ("auto", "all"):
        return "auto" if text.lower() == "auto" else None
    return [parse_core_list(part) for part in text.rstrip(";").split(";")]


CORES = Setting(
    "MINDSPEED_PERF_CORES", None, "auto, a core list, or one for each rank joined by ;", _parse_cores
)


class CoreBinding(Feature):
    key = "cores"
    settings = (CORES,)
    needs_megatron = False
    _bound = False

    @classmethod
    def why_off(cls) -> str | None:
        if CORES.read() is None:
            return "MINDSPEED_PERF_CORES names no cores"
        # torch_npu gives up its own binding when it finds the mask narrowed.
        if re.search(r"(^|,|mode:)\s*[12]\s*(,|$)", os.environ.get("CPU_AFFINITY_CONF", "")):
            return "CPU_AFFINITY_CONF already binds"
        return None

    def start(self) -> None:
        """At the import, so that the threads and memory which the job creates are in the right place.

        torch's thread count stays as it is: changing it could change sums made on the CPU.
        """
        wanted = CORES.read()
        local_rank = os.environ.get("LOCAL_RANK", "0")
        local_ranks = os.environ.get("LOCAL_WORLD_SIZE")
        if wanted != "auto" and 1 < len(wanted) < int(local_ranks or 1):
            raise SettingError(
                f"{CORES.variable}={os.environ[CORES.variable]!r} has {len(wanted)} lists "
                f"for {local_ranks} local ranks; give one list for each, or one to share out"
            )
        try:
            if os.environ.get(_BOUND_RANK) == local_rank:
                cores = affinity.allowed_cores()
            elif local_ranks is None and os.environ.get("WORLD_SIZE", "1") != "1":
                raise OSError("the launcher has not set LOCAL_WORLD_SIZE")
            else:
                share = share_of(int(local_rank), int(local_ranks or 1), wanted, affinity.allowed_cores())
                cores = affinity.bind(share)
        except (OSError, LookupError, ValueError) as error:
            self.set(SKIPPED, f"cannot bind: {error}")
            notices.warn(f"{CORES.variable} {self.reason}")
            return
        os.environ[_BOUND_RANK], self._bound = local_rank, True
        self.set(APPLIED, f"bound to cores {format_core_list(cores)}")

    def release(self) -> None:
        if self._bound:
            self._bound = False
            os.environ.pop(_BOUND_RANK, None)
            affinity.bind(affinity.allowed_cores())


def share_of(
    local_rank: int, local_ranks: int, wanted: str | Sequence[set[int]], allowed: set[int]
) -> set[int]:
    if not isinstance(wanted, str):
        if len(wanted) > 1:
            return wanted[local_rank]
        return _split(sorted(wanted[0] & allowed), local_ranks)[local_rank]
    # Here, since it loads subprocess and few jobs need it.
    from mindspeed_perf.runtime.device import topology

    homes = [cores & allowed for cores in (topology.cores_near_devices() or [])[:local_ranks]]
    usable = len(homes) == local_ranks and all(
        len(home) >= homes.count(home) and all(home == other or not home & other for other in homes)
        for home in homes
    )
    if not usable:
        homes = [allowed] * local_ranks
    home = homes[local_rank]
    # Hardware threads of one core stay together, so that two ranks do not share it.
    ordered = sorted(home, key=lambda core: (topology.first_sibling(core), core))
    return _split(ordered, homes.count(home))[homes[:local_rank].count(home)]


def _split(cores: list[int], parts: int) -> list[set[int]]:
    if len(cores) < parts:
        raise OSError(f"{parts} local ranks cannot share out {len(cores)} allowed cores")
    return [
        set(cores[part * len(cores) // parts : (part + 1) * len(cores) // parts]) for part in range(parts)
    ]
