"""The demo's training script with a fault planted in it. Faults cost real time and change no loss.

It takes the flags of `train.py` and the `--plant` flags below.
"""

from __future__ import annotations

import argparse
import functools
import gc
import random
import sys
import time
from typing import Any, Callable, Iterator

import torch

from mindspeed_perf import get_timers
from mindspeed_perf.demo import train
from mindspeed_perf.demo.faults import FAULTS, LEAK_MIB
from mindspeed_perf.stacks import job_state

_BACKWARD_COST = 2  # In forward passes.
_STEPS_BETWEEN_PAUSES = 4
_LATE_SHARE = 0.2  # Of the forwards.
_HEAP_BLOCK_REFERENCES = 2**22  # 32 MiB.
_MOST_HEAP_BLOCKS = 16


def _is_planted(cause: str, on_one_rank: bool = False) -> bool:
    """Here and now."""
    args = job_state.arguments()
    if args.plant != cause or (job_state.finished_iterations() or 0) + 1 < args.plant_from:
        return False
    return not on_one_rank or torch.distributed.get_rank() == args.plant_rank


def _planted_ms(cause: str, on_one_rank: bool = False) -> float:
    return _size_ms() if _is_planted(cause, on_one_rank) else 0.0


def _size_ms() -> float:
    args = job_state.arguments()
    return float(FAULTS[args.plant].ms if args.plant_ms is None else args.plant_ms)


def _spend(output: Any, forward_ms: float) -> None:
    """Sleep now, and again when the backward pass reaches `output`."""
    if forward_ms > 0:
        time.sleep(forward_ms / 1e3)
        if output.requires_grad:
            output.register_hook(lambda gradient: time.sleep(_BACKWARD_COST * forward_ms / 1e3))


class SlowWindows:
    """A dataset on slow storage."""

    def __init__(self, windows: train.ByteWindows) -> None:
        self._windows = windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if microbatch_ms := _planted_ms("data_wait", on_one_rank=True):
            time.sleep(microbatch_ms / job_state.arguments().micro_batch_size / 1e3)
        return self._windows[index]


class Litter:
    """Leaves reference cycles beside a large live heap. Python's own collector decides when to pause."""

    def __init__(self) -> None:
        self._heap: list[list[Any]] = []
        self._in_use: list[list[Any]] = []
        self._cycles_per_microbatch = 0

    def prepare(self, pause_ms: float) -> None:
        gc.collect()  # The first one also frees what start-up left, and would read too long.
        while _full_collection_ms() < pause_ms and len(self._heap) < _MOST_HEAP_BLOCKS:
            self._heap.append([self] * _HEAP_BLOCK_REFERENCES)
        # CPython collects in full once its old objects have grown by a quarter.
        cycles_per_pause = len(gc.get_objects()) // 4
        args = job_state.arguments()
        microbatches = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
        forwards = microbatches * (args.virtual_pipeline_model_parallel_size or 1)
        self._cycles_per_microbatch = cycles_per_pause // (_STEPS_BETWEEN_PAUSES * forwards)
        # A different head start for each rank, so that they pause at different steps.
        self._make(cycles_per_pause * torch.distributed.get_rank() // torch.distributed.get_world_size())

    @property
    def prepared(self) -> bool:
        return self._cycles_per_microbatch > 0

    def drop(self) -> None:
        self._make(self._cycles_per_microbatch)

    def _make(self, count: int) -> None:
        cycles: list[list[Any]] = [[] for _ in range(count)]
        for cycle in cycles:
            cycle.append(cycle)
        # Kept for two microbatches, so that they die old, where only a full collection finds them.
        self._in_use = [*self._in_use[-1:], cycles]


def _full_collection_ms() -> float:
    began_s = time.perf_counter()
    gc.collect()
    return (time.perf_counter() - began_s) * 1e3


_LITTER = Litter()
_LEAKED: list[bytes] = []


def _draw(batch: dict[str, Any]) -> float:
    """Every stage reads the same tokens, and so has the same draw."""
    return random.Random(int(batch["tokens"].sum())).random()


def _before(owner: Any, name: str, action: Callable[[], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def after_action(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    setattr(owner, name, after_action)


def _wait_for(cause: str) -> None:
    if wait_ms := _planted_ms(cause):
        time.sleep(wait_ms / 1e3)


def _between_steps() -> None:
    if upload_ms := _planted_ms("host_work", on_one_rank=True):
        with get_timers().upload_metrics:
            time.sleep(upload_ms / 1e3)
    if _is_planted("memory_leak", on_one_rank=True):
        _LEAKED.append(b"x" * (LEAK_MIB * 2**20 // job_state.arguments().train_iters))


def forward_step(data_iterator: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Callable[..., Any]]:
    batches = []

    def remembering() -> Iterator[dict[str, Any]]:
        batches.append(next(data_iterator))
        yield batches[0]

    if job_state.arguments().plant == "gc_pause" and not _LITTER.prepared:
        _LITTER.prepare(_size_ms())
    if _planted_ms("gc_pause"):
        _LITTER.drop()
    output, loss_func = train.forward_step(remembering(), model)
    _spend(output, _planted_ms("slow_rank", on_one_rank=True))
    _spend(output, _planted_ms("job_slowdown"))
    if mean_ms := _planted_ms("sequence_imbalance"):
        # One on average, with a long tail as document lengths have.
        _spend(output, mean_ms * 4 * _draw(batches[0]) ** 3)
    if _draw(batches[0]) < _LATE_SHARE:
        _wait_for("jitter")
    return output, loss_func


def model_provider(
    pre_process: bool = True,
    post_process: bool = True,
    vp_stage: int | None = None,
    config: Any = None,
    pg_collection: Any = None,
) -> Any:
    model = train.model_provider(pre_process, post_process, vp_stage, config, pg_collection)
    layer_ms = job_state.arguments().plant_layer_ms
    for layer in model.decoder.layers:
        layer.register_forward_hook(lambda module, inputs, outputs: _spend(outputs[0], layer_ms))
    if post_process:
        model.register_forward_hook(
            lambda module, inputs, losses: _spend(losses, _planted_ms("stage_imbalance"))
        )
    return model


def datasets_provider(sample_counts: list[int], vp_stage: int | None = None) -> tuple[Any, Any, None]:
    training, validation, _ = train.datasets_provider(sample_counts, vp_stage)
    return training and SlowWindows(training), validation, None


vars(datasets_provider).update(vars(train.datasets_provider))


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = train.add_arguments(parser).add_argument
    add("--plant", choices=FAULTS, help="the fault to plant")
    add("--plant-rank", metavar="R", type=int, default=0, help="for a fault of one rank")
    add(
        "--plant-ms",
        metavar="MS",
        type=float,
        help="the delay per microbatch: in forward, and twice that in backward, or in the loader, "
        "or of each upload, save, gradient sync or late forward; "
        "for gc_pause, the least that a full collection takes",
    )
    add("--plant-from", metavar="STEP", type=int, default=1, help="the first step with the fault")
    add(
        "--plant-layer-ms",
        metavar="MS",
        type=float,
        default=0.0,
        help="every layer sleeps this long in forward and twice that in backward",
    )
    return parser


if __name__ == "__main__":
    training = sys.modules["megatron.training.training"]
    _before(training, "training_log", _between_steps)
    _before(training.DDP, "finish_grad_sync", lambda: _wait_for("exposed_communication"))
    _before(torch, "save", lambda: _wait_for("checkpoint"))
    train.main(forward_step, model_provider, datasets_provider, add_arguments)
