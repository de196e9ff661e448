"""Our own cost as a share of the demo's step, in CPU mode, as the recorder itself accounts for it."""

from __future__ import annotations

import tempfile
from pathlib import Path

import jobs

from mindspeed_perf.demo import command


def main() -> None:
    flags = [*command.megatron_flags(steps=100, stages=2), "--timing-log-level", "0"]
    with tempfile.TemporaryDirectory() as folder:
        report = jobs.train(Path(folder), flags)
    step_ms = report["step_ms"]["median"]
    print(f"Own cost: {report['overhead_fraction']:.2%} of a {step_ms:.0f} ms step (target: at most 0.5%)")


if __name__ == "__main__":
    main()
