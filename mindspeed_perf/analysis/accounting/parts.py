"""The parts into which a job's time is split."""

from __future__ import annotations

import enum
from typing import Dict, Optional


class Part(str, enum.Enum):
    """The value is the key in JSON."""

    STARTUP = "startup"
    RESTARTS = "restarts"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    HOST_WORK = "host_work"
    DATA_WAIT = "data_wait"
    BUBBLE = "bubble"
    STRAGGLER_WAIT = "straggler_wait"
    COMMUNICATION_TP = "communication_tp"
    COMMUNICATION_CP = "communication_cp"
    COMMUNICATION_EP = "communication_ep"
    COMMUNICATION_PP = "communication_pp"
    COMMUNICATION_DP = "communication_dp"
    RECOMPUTE = "recompute"
    OPTIMIZER = "optimizer"
    COMPUTE = "compute"
    UNEXPLAINED = "unexplained"


OUTSIDE_STEPS = (Part.STARTUP, Part.RESTARTS, Part.CHECKPOINT, Part.EVALUATION)
#: A part that is None or absent is not measured.
Parts = Dict[Part, Optional[float]]
