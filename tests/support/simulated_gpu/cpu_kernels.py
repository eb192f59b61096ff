"""The CPU's kernels as a simulated GPU's back end, for tests of the engine that are too long to interpret."""

from collections.abc import Iterator

from torch._C import _EnableTorchFunction

from farspan.kernels import backend
from farspan.kernels.interface import GraphCapture
from farspan.kernels.platforms import CudaPlatform
from farspan.kernels.triton.runtime.graph import CudaGraphPool
from tests.support.simulated_gpu.runtime import on_device

_TAKE_HOST_TENSORS = ("pack_linear", "set_expert", "quantize", "sparse_attention_in_waves")


class _OnDevice:
    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        value = getattr(self._kernels, name)
        if name in ("vision", "sampling"):
            return _OnDevice(value)
        if not callable(value):
            return value
        launch = on_device(value, name in _TAKE_HOST_TENSORS)
        return lambda *args, **kwargs: launch(*map(_with_devices, args), **kwargs)


class _Ops(_OnDevice):
    name, build_id = "triton (simulated)", "simulated"

    def __init__(self, kernels, device):
        super().__init__(kernels)
        self.device, self.platform = device, CudaPlatform(device)

    def graph_capture(self):
        return GraphCapture(CudaGraphPool().capture, replays_torch_ops=True)


def _with_devices(argument):
    """An iterator runs its owner's code, in the middle of the kernel."""

    def items():
        while True:
            with _EnableTorchFunction():
                item = next(argument, None)
            if item is None:
                return
            yield item

    return items() if isinstance(argument, Iterator) else argument


def install():
    load_backend = backend.load_backend

    def load(device, dtype, cache_dtype=None, threads=None, isa=None):
        kernels = load_backend(type(device)("cpu"), dtype, cache_dtype, threads, isa)
        return _Ops(kernels, device) if device.type == "cuda" else kernels

    backend.load_backend = load
