"""The torchrun command line and environment that start the demo's training script."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path
from typing import Sequence

TRAIN_SCRIPT = Path(__file__).with_name("train.py")
LAYERS = 4
HIDDEN_SIZE = 64
SEQUENCE_LENGTH = 64


def megatron_flags(steps: int, stages: int, text: str | None = None) -> list[str]:
    """Megatron's flags for the demo. Append others to override them: the last one wins."""
    values = {
        "--num-layers": LAYERS,
        "--hidden-size": HIDDEN_SIZE,
        "--num-attention-heads": 4,
        "--seq-length": SEQUENCE_LENGTH,
        "--max-position-embeddings": SEQUENCE_LENGTH,
        "--hidden-dropout": 0,
        "--attention-dropout": 0,
        "--pipeline-model-parallel-size": stages,
        "--micro-batch-size": 8,
        "--global-batch-size": 48,
        "--train-iters": steps,
        # Megatron's default suits wide models; this one would stall at the letter frequencies.
        "--init-method-std": 0.1,
        "--lr": 5e-3,
        "--min-lr": 1e-3,
        "--lr-decay-style": "cosine",
        "--lr-warmup-iters": steps // 10,
        "--log-interval": log_interval(steps),
        "--eval-iters": 2,
        "--eval-interval": steps + 1,  # Only once, at the end.
        "--num-workers": 0,
        "--transformer-impl": "local",
        "--timing-log-level": 2,
    }
    switches = [
        "--no-barrier-with-level-1-timing",
        "--no-one-logger",
        # These three need apex or compiled kernels.
        "--no-masked-softmax-fusion",
        "--no-gradient-accumulation-fusion",
        "--no-persist-layer-norm",
    ]
    source = [] if text is None else ["--text", os.path.abspath(text)]
    return [*(str(word) for pair in values.items() for word in pair), *switches, *source]


def log_interval(steps: int) -> int:
    """About ten reports, and one at least every ten steps."""
    return min(max(steps // 10, 1), 10)


def torchrun(flags: Sequence[str], processes: int, cpu: bool, script: Path = TRAIN_SCRIPT) -> list[str]:
    """The command that runs `script` patched, on this machine alone."""
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", "--monitor-interval=0.1"),
        *("-m", "mindspeed_perf", "run", *(["--cpu"] if cpu else []), str(script), *flags),
    ]


def environment() -> dict[str, str]:
    """This process's environment, over the defaults that the job needs."""
    defaults = {
        "OMP_NUM_THREADS": "1",
        # Compiling would take longer than the whole run.
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return {**defaults, **os.environ, "PYTHONUNBUFFERED": "1"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
