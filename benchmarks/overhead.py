"""What the package adds to a step of real `pretrain()`, from jobs with it off and on.

The recorder's own estimate, `overhead_ms`, is checked against that. Two jobs take turns step by step,
and the cost is the CPU time of all threads. Two processes differ a little by chance, so each fresh
pair of jobs counts as one sample. Needs Megatron on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import paired
import run_files
import turns

from mindspeed_perf.runtime import device

#: Small, since the noise grows with the step and our cost does not. Megatron's Python still cools the caches.
MODEL = "--num-layers 1 --seq-length 16 --micro-batch-size 1 --global-batch-size 8"
WARM_UP_STEPS = 5
PAIR_TIMEOUT_S = 600
#: CPU mode replaces these with lambdas. The event path must meet torch's own.
_TORCHS_OWN = (
    "current_stream",
    "current_device",
    "is_current_stream_capturing",
    "is_available",
    "_lazy_init",
)


class Sample(NamedTuple):
    step_ms: float
    added_ms: float
    estimate_ms: float
    spans: int


def load(stubbed_cuda: bool) -> None:
    os.environ.update(OMP_NUM_THREADS="1")  # Before torch loads. Its idle threads spin, and would be counted.
    import torch

    originals = {name: getattr(torch.cuda, name) for name in _TORCHS_OWN}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron lists the libraries that it misses.
        turns.load_megatron(cpu=True)
    if stubbed_cuda:
        import stubbed

        stubbed.install()
        vars(torch.cuda).update(originals)
        device.forget()
    gc.freeze()  # Or a full collection of torch's objects would land on one job.


def one_pair(folder: Path, steps: int, on_first: bool, stubbed_cuda: bool) -> Sample:
    variants = {"on" if on else "off": turns.Variant(on, MODEL.split()) for on in (on_first, not on_first)}
    deadline_s = time.monotonic() + PAIR_TIMEOUT_S
    with turns.started(variants, folder, True, deadline_s, fork=True) as jobs:
        turns.one_round(jobs, 0, WARM_UP_STEPS, deadline_s)
        # In one order, so that no step follows its own job's and finds the caches warm.
        rounds = [turns.one_round(jobs, 0, 1, deadline_s) for _ in range(steps)]
        for job in jobs:
            job.finish(deadline_s)
    pairs = [(round_["off"][0], round_["on"][0]) for round_ in rounds]
    if any(off.loss != on.loss for off, on in pairs):
        sys.exit("The losses differ between off and on")
    lines = run_files.steps(next(job.run_directory for job in jobs if job.variant.on))[-steps:]
    # Every interval of a stubbed event is 1 ms, which the host clock never gives.
    on_events = all(line["device_ms"]["optimizer"] == 1 for line in lines)
    if len(lines) != steps or on_events != stubbed_cuda:
        sys.exit(f"{len(lines)} of {steps} steps were recorded, {'on' if on_events else 'without'} events")
    # The writer works in batches, which a median would leave out.
    writer_ms = statistics.mean(on.other_threads_ms - off.other_threads_ms for off, on in pairs)
    return Sample(
        statistics.median(off.thread_ms for off, _ in pairs),
        statistics.median(on.thread_ms - off.thread_ms for off, on in pairs) + writer_ms,
        statistics.median(line["overhead_ms"] for line in lines),
        lines[0]["spans"][2],
    )


def show(samples: list[Sample]) -> None:
    step_ms, spans = statistics.median(sample.step_ms for sample in samples), samples[0].spans
    added = paired.median_range([sample.added_ms for sample in samples])
    estimate_ms = statistics.median(sample.estimate_ms for sample in samples)
    print(f"A step with the package off: {step_ms:.1f} ms. With it on: {spans} spans, and identical losses")
    print(f"Measured, on less off: {added.show('.2f', ' ms')}, or {added.value / spans * 1e3:.0f} us a span")
    print(f"The recorder's estimate: {estimate_ms:.2f} ms")
    if added.low <= 0:
        print("Estimate over measurement: cannot tell, since the noise is larger than the effect")
        return
    ratio = paired.median_range([sample.estimate_ms / sample.added_ms for sample in samples])
    print(f"Estimate over measurement: {ratio.show('.2f', 'x')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=("stubbed", "cpu"),
        default="stubbed",
        help="the event path over stubs of torch's C calls (the default), or CPU mode's host clock",
    )
    parser.add_argument("--pairs", type=int, default=9, help="pairs of jobs (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="steps in a job (default: %(default)s)")
    options = parser.parse_args()
    stubbed_cuda = options.device == "stubbed"
    load(stubbed_cuda)
    if hasattr(os, "sched_setaffinity"):  # Cores differ in speed, and the jobs never run at once.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(
        "Stubbed CUDA" if stubbed_cuda else "CPU mode", "on this machine's processor, not a GPU", flush=True
    )
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(options.pairs):
            sample = one_pair(Path(folder, str(number)), options.steps, bool(number % 2), stubbed_cuda)
            samples.append(sample)
            print(
                f"pair {number + 1}: step {sample.step_ms:.1f} ms, added {sample.added_ms:.2f} ms, "
                f"estimate {sample.estimate_ms:.2f} ms",
                flush=True,
            )
    show(samples)


if __name__ == "__main__":
    main()
