"""What a test asks the cluster to run."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping, Sequence

from tests.support.launch import DEFAULT_MEGATRON, JOBS, TINY_MODEL_FLAGS

from .faults import Fault


@dataclass(frozen=True)
class Costs:
    """A part of the model takes `kernel_ms`, plus its time for each token divided by the TP size."""

    embedding_us: float = 2
    attention_us: float = 40
    core_attention_us: float = 10  # The part of attention that selective recomputation repeats.
    mlp_us: float = 75
    experts_us: float = 75
    output_layer_us: float = 25  # With the loss.
    kernel_ms: float = 0.05
    backward_factor: float = 2
    optimizer_ns_per_parameter: float = 50

    latency_ms: float = 0.02
    # Slow, so that the tiny model's messages take the share of a step that a large model's do.
    bytes_per_ms: float = 50_000

    host_launch_ms: float = 0.005  # For each kernel and collective.
    npu_launch_ms: float = 0.002  # The NPU's launch thread, for each task.
    queued_kernels: int = 1024

    def forward_ms(self, part: str, tokens: int, tensor_parallel: int = 1) -> float:
        return self.kernel_ms + getattr(self, f"{part}_us") * tokens / tensor_parallel / 1e3

    def transfer_ms(self, nbytes: float) -> float:
        return self.latency_ms + nbytes / self.bytes_per_ms


@dataclass(frozen=True)
class Job:
    ranks: int = 1
    #: Megatron's flags. They override those of the tiny model.
    flags: str = ""
    steps: int = 6
    device: str = "cuda"
    megatron: str = DEFAULT_MEGATRON
    patched: bool = True
    env: Mapping[str, object] = field(default_factory=dict)
    faults: Sequence[Fault] = ()
    costs: Costs = Costs()
    memory_gib: float = 80
    ranks_per_host: int | None = None
    #: What `time.time()` reads when the ranks start; by default the real time.
    start_s: float | None = None
    script: Path = JOBS / "cluster_job.py"
    #: Python source that each rank runs before the script, with its `Rank` as the global `rank`.
    hook: str = ""
    timeout_s: float = 240

    def healthy(self) -> Job:
        return replace(self, faults=())

    def unpatched(self) -> Job:
        return replace(self, patched=False)

    def arguments(self) -> list[str]:
        # Megatron takes one or the other, and a ramp-up needs samples.
        length = [] if "--train-samples" in self.flags else ["--train-iters", str(self.steps)]
        return [str(self.script), *TINY_MODEL_FLAGS, *length, *self.flags.split()]
