"""Turns a forked process into a rank. Only this file of the cluster touches the package in training."""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import os
import runpy
import socket
import sys
import threading
import time

import torch
from torch.distributed import distributed_c10d

import mindspeed_perf.runtime.device
from mindspeed_perf import cpu_mode
from tests.support.warm_python import speed_up_inspect

from . import workload
from .collectives import Collectives
from .rank import Rank
from .tensors import DeviceTensors

_NOT_FACTORIES = ("to", "type", "cuda", "npu", "pin_memory", "record_stream")


def load_megatron():
    """Do what all jobs share. Returns the tensor factories, known by CPU mode having replaced them."""
    importlib.import_module("torch._dynamo")
    before = {owner: dict(vars(owner)) for owner in (torch, torch.Tensor)}
    isend = torch.distributed.isend
    cpu_mode.enable()
    # CPU mode's copy of each message would count as device memory. The cluster makes its own.
    torch.distributed.isend = distributed_c10d.isend = isend
    factories = [
        (owner, name)
        for owner, old in before.items()
        for name, value in vars(owner).items()
        if callable(value) and value is not old.get(name) and name not in _NOT_FACTORIES
    ]
    train = importlib.import_module("mindspeed_perf.demo.train")
    speed_up_inspect()
    train.arguments.add_megatron_arguments(argparse.ArgumentParser())
    # Loading these changes nothing. A patched rank still applies the patch itself.
    for name in ("runtime.session", "runtime.loop.hooks", "runtime.recording.recorder", "microbatches"):
        importlib.import_module(f"mindspeed_perf.{name}")
    gc.freeze()
    return factories


def run_rank(job, number, folder, arrivals, factories):
    """Run the job's script as Python would, and return the exit status."""
    rank = Rank(job, number, folder, arrivals)
    _join_host(job, number)
    # The collector runs when threads happen to allocate, which would make memory differ between runs.
    gc.set_threshold(0)
    # CPU mode tells torch's own code that there is no device. On NPU it also gives Megatron the compute
    # capability, which an NPU lacks.
    kept = ["is_available", "device_count"] + (["get_device_properties"] if job.device == "npu" else [])
    from_cpu_mode = {name: getattr(torch.cuda, name) for name in kept}
    with rank.device.installed(job.start_s):
        vars(torch.cuda).update(from_cpu_mode)
        DeviceTensors(rank.device).install(factories)
        Collectives(rank, arrivals).install()
        workload.install(rank)
        vars(sys.modules["megatron.training.training"]).update(
            _TRAIN_START_TIME=job.start_s, _LEGACY_TRAIN_START_TIME=job.start_s
        )
        mindspeed_perf.runtime.device.forget()
        status = _run_script(rank)
        rank.write_truth()
        _let_sleep_pass_time(rank.device)
        atexit._run_exitfuncs()
        return status


def _join_host(job, number):
    per_host = job.ranks_per_host or job.ranks
    host, local_rank = divmod(number, per_host)
    place = {"RANK": number, "LOCAL_RANK": local_rank, "GROUP_RANK": host, "LOCAL_WORLD_SIZE": per_host}
    os.environ.update({name: str(value) for name, value in place.items()})
    if job.ranks_per_host:
        socket.gethostname = lambda: f"host-{host}"


def _run_script(rank):
    sys.argv = rank.job.arguments()
    try:
        if rank.job.patched:
            importlib.import_module("mindspeed_perf.patch")
        exec(compile(rank.job.hook, "<hook>", "exec"), {"rank": rank, "__name__": "hook"})
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as request:
        if isinstance(request.code, (int, type(None))):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _let_sleep_pass_time(device):
    """Exit handlers poll the device, which gets nowhere unless the host's clock moves."""
    real_sleep = time.sleep

    def sleep(seconds):
        if threading.current_thread() is threading.main_thread():
            device.host_work(seconds * 1e3)
        real_sleep(seconds)

    time.sleep = sleep
