"""An asynchronous CUDA or NPU device in virtual time, behind torch's own API.

    sim = SimulatedDevice("npu")
    with sim.installed():
        event = torch.npu.Event(enable_timing=True)
        sim.launch(5)        # returns at once; the device is busy for 5 ms
        event.record()
        event.synchronize()  # the host clock jumps to 5 ms

The model follows torch's and torch_npu's source, and test_torch_npu.py holds its names and
signatures to the latter. It has not been compared with hardware.
"""

from .allocator import GIB, MIB, Block
from .machine import EventCapReached, SimulatedDevice

__all__ = ["GIB", "MIB", "Block", "EventCapReached", "SimulatedDevice"]
