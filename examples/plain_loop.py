"""Times, cleans and exports in a plain PyTorch loop: python examples/plain_loop.py [OUTPUT_DIR]"""

import os
import sys
import time

import torch

import mindspeed_perf as perf

STEPS, BATCH, CLASSES = 20, 16, 10

perf.setup_logging(model_name="mlp")
info = perf.log_system_info()
device = "cpu" if not info["devices"] else "cuda" if info["cuda"] else "npu"

model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, CLASSES)).to(
    device
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
timers = perf.get_timers()
metrics = perf.MetricsCollector("mlp", os.getpid(), sys.argv[1] if sys.argv[1:] else ".")

started = time.perf_counter()
for step in range(1, STEPS + 1):
    timers.step.start()
    with perf.TimerContext.timer("ms") as read:
        inputs = torch.randn(BATCH, 256)
        labels = torch.cat([perf.get_dummy_label(CLASSES) for _ in range(BATCH)])
    with perf.TimerContext.cuda_timer("ms") as prep:
        inputs, labels = inputs.to(device), labels.to(device)
    with perf.TimerContext.cuda_timer("ms") as execute:
        with timers.forward:  # Waits for nothing; the time is read when someone asks for it.
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    metrics.add_step_record(
        {
            "step": step,
            "read_latency_ms": read.elapsed_time,
            "prep_latency_ms": prep.elapsed_time,
            "exec_latency_ms": execute.elapsed_time,
            "total_step_latency_ms": timers.step.stop(),
            "loss": loss,
        }
    )

perf.print_final_results(started, time.perf_counter(), STEPS * BATCH, 1, "mlp", "train")
print(timers.summary())
print(f"Cleaning freed {perf.clean_memory(device)} bytes")
metrics.export_to_csv()
print(f"Wrote {metrics.output_filename}")
