"""Imports and exercises the training side on a Python that has wrapt and nothing else.

torch is an empty shell around the simulated NPU. Megatron's timers and calculator are the real files,
loaded without the `__init__` of their package, which needs a real torch.
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import mindspeed_perf as perf

STEPS, MICROBATCHES = 6, 4
# These need the report's libraries or a real torch, or act on being imported.
LEFT_OUT = {"analysis", "report", "cpu_mode", "demo", "cli", "patch", "__main__"}


def provide(name, **attributes):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(attributes)
    return sys.modules[name]


def import_training_side():
    package = Path(perf.__file__).parent
    for path in sorted(package.rglob("*.py")):
        compile(path.read_bytes(), str(path), "exec")
        parts = path.relative_to(package).with_suffix("").parts
        if parts[0] not in LEFT_OUT or parts == ("cli", "run"):
            importlib.import_module(".".join([package.name, *parts]).replace(".__init__", ""))


def check_calculator():
    args = SimpleNamespace(
        rank=0, rampup_batch_size=[4, 2, 24], global_batch_size=8, micro_batch_size=2, data_parallel_size=1
    )
    calculator = perf.rebuild_num_microbatches_calculator(args)
    assert perf.get_num_microbatches() == 2
    perf.update_num_microbatches(100)
    assert perf.get_num_microbatches() == MICROBATCHES
    return type(calculator).__module__


def train(sim, timers):
    for iteration in range(1, STEPS + 1):
        with perf.record_step(iteration) as step:
            for _ in range(perf.get_num_microbatches()):
                for name, ms in (("forward-compute", 10), ("backward-compute", 20)):
                    timers(name, log_level=2).start()
                    sim.allocate(2**28).free()
                    sim.launch(ms)
                    timers(name).stop()
            sim.wait_until(sim.busy_until_ms)
            step.loss = 1 / iteration


def main():
    torch = provide("torch", __version__="2.1.0", cuda=SimpleNamespace(is_available=bool))
    torch.distributed = provide("torch.distributed", is_available=bool, is_initialized=bool)
    torch.device, torch.Tensor = type("device", (), {}), type("Tensor", (), {})
    from tests.support.simulated_device import SimulatedDevice

    import_training_side()
    core = min(os.sched_getaffinity(0))
    os.environ.update(MINDSPEED_PERF_GC="2", MINDSPEED_PERF_MARKERS="1", MINDSPEED_PERF_CORES=str(core))
    importlib.import_module("mindspeed_perf.patch")
    megatron = importlib.import_module("megatron")
    megatron.core = provide("megatron.core", __path__=[f"{folder}/core" for folder in megatron.__path__])
    importlib.import_module("megatron.core.num_microbatches_calculator")

    with SimulatedDevice("npu", total_gib=8, old=True).installed() as sim:
        sim.use_device()
        calculator = check_calculator()
        timers = importlib.import_module("megatron.core.timers").Timers(2, "minmax")
        train(sim, timers)
        with perf.TimerContext.cuda_timer("ms") as block:
            sim.launch(7)
        facts = {
            "python": sys.version_info[:2],
            "calculator": calculator,
            "forward_s": timers("forward-compute").elapsed(),
            "block_ms": block.elapsed_time,
            "synchronisations": sim.calls["synchronize"],
            "automatic_gc": gc.isenabled(),
            "bound": os.sched_getaffinity(0) == {core},
            "core_list": sorted(perf.parse_core_list("0-2_5")),
            "status": perf.status(),
        }
        perf.undo()
    print("facts", json.dumps(facts))


if __name__ == "__main__":
    main()
