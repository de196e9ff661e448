"""Real `pretrain()` on 1 to 8 ranks, each with a simulated device, in virtual time.

    job = Job(ranks=4, flags="--pipeline-model-parallel-size 2", faults=[SlowDevice(ranks=[1], factor=1.5)])
    slow, healthy = cluster.run(job), cluster.run(job.healthy())
    cost = slow.cost_against(healthy)

docs/simulated-cluster.md says what it models. It shares no code with the analysis, so that it can judge it.
"""

from .faults import DeviceError, HostPause, HungKernel, Jitter, SlowDevice, SlowLink, UnevenMicrobatches
from .job import Costs, Job
from .launcher import Cluster

__all__ = [
    "Cluster",
    "Costs",
    "DeviceError",
    "HostPause",
    "HungKernel",
    "Jitter",
    "Job",
    "SlowDevice",
    "SlowLink",
    "UnevenMicrobatches",
]
