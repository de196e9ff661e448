"""Tells device tensors from host tensors, though all of them are in host memory.

A storage is on the device if it holds a block of the simulated allocator, which it frees as it dies.
An operator's results are on the device if an input is, unless the caller named a place for them.
"""

from __future__ import annotations

import contextlib
import functools
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
# A real CPU device, so that `device=tensor.device` works everywhere, but not the one that means the host.
_DEVICE = torch.device("cpu", 0)
# The host needs their result, or its size.
_READING = {
    *(_aten._local_scalar_dense.default, _aten.equal.default, _aten.nonzero.default),
    *(_aten.masked_select.default, _aten._unique2.default, _aten.bincount.default),
}
_FROM_HOST_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "block")


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def peek(value):
    """A number or a one-element tensor as a float, at no cost in the simulation."""
    return float(torch._C.TensorBase.tolist(value.reshape(())) if torch.is_tensor(value) else value)


def unobserved():
    """Context manager: operators are not the job's."""
    return torch._C._DisableTorchDispatch()


def _names_the_device(device):
    return isinstance(device, int) or torch.device(str(device).replace("npu", "cuda")) != torch.device("cpu")


def _is_mask(index):
    return index is not None and index.dtype == torch.bool


class DeviceTensors(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device
        self._placing = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # It is off, and skipping it costs more than the rest of an operator.

    def install(self, factories):
        """`factories` are the (owner, name) of the functions that make a tensor on a named device."""
        for owner, name in factories:
            setattr(owner, name, self._placing_result(getattr(owner, name), name in _FROM_HOST_DATA))
        tensor = torch.Tensor
        convert, read = tensor.to, tensor.tolist

        def to(source, *args, **options):
            first = options.pop("device", None) if not args else args[0]
            if first is None or isinstance(first, torch.dtype):
                options.pop("device", None)
                return convert(source, *args, **options)
            if torch.is_tensor(first):
                first, options["dtype"] = first.device, first.dtype
            if str(first) == "meta":
                return convert(source, first, *args[1:], **options)
            options.update(zip(("dtype", "non_blocking", "copy"), args[1:]))
            wanted = _names_the_device(first)
            if wanted == is_on_device(source):
                return convert(source, "cpu", **options)
            with self._choosing_the_place():
                result = convert(source, "cpu", **{**options, "copy": True})
            if wanted:
                self._allocate(result)
            self._copy(result, options.get("non_blocking", False))
            return result

        def tolist(source):
            self._read(source)
            return read(source)

        tensor.to, tensor.tolist = to, tolist
        tensor.cuda = tensor.npu = lambda source, device=None, non_blocking=False: to(
            source, "cuda", non_blocking=non_blocking
        )
        tensor.cpu = lambda source, **options: to(source, "cpu", **options)
        for name, answer in (("device", _DEVICE), ("is_cpu", False), ("is_cuda", True)):
            setattr(tensor, name, _on_device_tensors(getattr(tensor, name), answer))
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if self._placing or operator.is_view:
            return result
        if operator is _aten.copy_.default and is_on_device(args[0]) != is_on_device(args[1]):
            self._copy(args[0], non_blocking=len(args) > 2 and args[2])
        elif any(map(is_on_device, tensors_in(args))) or (kwargs and kwargs.get("device") == _DEVICE):
            self._device.note("operator")
            if operator in _READING or (operator is _aten.index.Tensor and any(map(_is_mask, args[1]))):
                self._device.block_on_stream()
            for output in tensors_in((result,)):
                if not (args and output is args[0]) or is_on_device(output):
                    self._allocate(output)
        elif operator is _aten._local_scalar_dense.default:
            self._read(args[0])
        return result

    def _placing_result(self, factory, from_host_data):
        @functools.wraps(factory)
        def make(*args, **options):
            place = options.get("device")
            if place is None or str(place) == "meta":
                return factory(*args, **options)
            with self._choosing_the_place():
                result = factory(*args, **{**options, "device": "cpu"})
            if _names_the_device(place) and not is_on_device(result):
                if any(result is given for given in args):
                    return result.cuda()
                self._allocate(result)
                if from_host_data:
                    self._copy(result, non_blocking=False)
            return result

        return make

    @contextlib.contextmanager
    def _choosing_the_place(self):
        previous, self._placing = self._placing, True
        try:
            yield
        finally:
            self._placing = previous

    def _allocate(self, tensor):
        storage = tensor.untyped_storage()
        if getattr(storage, "block_bytes", None) != storage.nbytes():
            storage.block, storage.block_bytes = None, storage.nbytes()
            if storage.block_bytes:
                storage.block = self._device.allocate(storage.block_bytes)

    def _copy(self, destination, non_blocking):
        """Between host and device. It takes no time of its own."""
        self._device.note("copy")
        if not non_blocking:
            self._device.block_on_stream()
        elif not is_on_device(destination):
            self._device.launch(0)
            destination.untyped_storage().filled_ms = self._device.resolve_stream(None).busy_until_ms

    def _read(self, tensor):
        if is_on_device(tensor):
            self._device.block_on_stream()
        elif getattr(tensor.untyped_storage(), "filled_ms", 0.0) > self._device.host_ms:
            self._device.note("read_before_copy")  # On hardware this would give stale numbers.


def _on_device_tensors(attribute, answer):
    """torch's own Python must hear the truth, since it chooses kernels by it."""

    def get(tensor):
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        claim = caller.partition(".")[0] != "torch" and is_on_device(tensor)
        return answer if claim else attribute.__get__(tensor)

    return property(get)
