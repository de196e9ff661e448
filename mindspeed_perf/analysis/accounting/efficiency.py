"""The FLOPs that a job achieves, against its devices' peak."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.stacks import flops


@dataclass(frozen=True)
class Efficiency:
    tflops_per_device: float | None
    peak_tflops: float | None
    #: None if the user gave the peak.
    peak_of_device: str | None
    #: The arguments with which the device does less than is counted.
    overstated_by: list[str]
    #: The job computes in FP8 or FP4, and the peak is that of bf16.
    has_higher_peak: bool

    @property
    def mfu_fraction(self) -> float | None:
        if self.tflops_per_device is None or self.peak_tflops is None:
            return None
        return self.tflops_per_device / self.peak_tflops


def efficiency(
    run: StepTable, samples_per_second: float | None, given_peak_tflops: float | None
) -> Efficiency:
    header = run.header
    per_sample = flops.flops_per_sample(header.model, header.arguments)
    tflops = None
    if per_sample is not None and samples_per_second is not None:
        tflops = per_sample * samples_per_second / run.layout.world_size / 1e12
    # With devices of several kinds, no one peak is right.
    names = {log.header.device_name for log in run.launches[run.launch_of.max(initial=0)].logs.values()}
    name = header.device_name if len(names) == 1 and given_peak_tflops is None else None
    return Efficiency(
        tflops,
        given_peak_tflops or flops.peak_tflops(name or ""),
        name,
        flops.overstating_arguments(header.arguments),
        has_higher_peak=given_peak_tflops is None and flops.uses_low_precision(header.arguments),
    )
