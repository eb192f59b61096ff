"""Host tensors that behave as a GPU's. A mark on a tensor's storage says which GPU it is on."""

import threading
import weakref
from dataclasses import fields, is_dataclass
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

memory = SimpleNamespace(used=0, peak=0)

_PROPERTIES = {
    Tensor.device.__get__: lambda gpu: torch.device("cuda", gpu),
    Tensor.is_cuda.__get__: lambda gpu: True,
    Tensor.is_cpu.__get__: lambda gpu: False,
}
_WAITS = {"item", "tolist", "equal", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
_MAY_MIX = {"copy_", "__setitem__", "view_as", "to"}


class _State(threading.local):
    current = 0  # a new thread starts on the first GPU
    graph = None  # the calls that are being captured
    forbids_waits = False


state = _State()


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def tensors_in(value):
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def wait_for_device(cause):
    if state.forbids_waits or state.graph is not None:
        raise RuntimeError(f"{cause} waits for the device")


class _Devices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if func in _PROPERTIES and (gpu := gpu_of(args[0])) is not None:
            return _PROPERTIES[func](gpu)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        inputs = tensors_in([*args, *kwargs.values()])
        source = target = next((gpu for gpu in map(gpu_of, inputs) if gpu is not None), None)
        if name in ("cpu", "cuda"):
            func, name, args = Tensor.to, "to", (args[0], name)
        if name == "to":
            source, (args, target) = gpu_of(args[0]), _destination(args, kwargs)
            kwargs["copy"] = kwargs.get("copy") or source != target
        elif kwargs.get("device") is not None and func is not torch.device:
            target, kwargs["device"] = _index(kwargs["device"]), "cpu"
        elif name in ("copy_", "__getitem__", "__setitem__"):
            target = gpu_of(args[0])
        if source is None and target is None:
            return func(*args, **kwargs)
        _check(name, inputs, kwargs, source, target)
        result = func(*args, **kwargs)
        place(result, target)
        if state.graph is not None:
            state.graph.append(lambda: overwrite(result, func(*args, **kwargs)))
        return result


def _index(device):
    device = torch.device(device)
    return None if device.type != "cuda" else state.current if device.index is None else device.index


def _destination(args, kwargs):
    """The arguments of `Tensor.to` for the host, and the GPU that they named."""
    tensor, where = args[0], kwargs.pop("device", None) or (args[1] if len(args) > 1 else None)
    if isinstance(where, Tensor):
        return (tensor, where.dtype), gpu_of(where)
    if isinstance(where, str | torch.device):
        return (tensor, "cpu", *args[2:]), _index(where)
    return args, gpu_of(tensor)


def _check(name, inputs, kwargs, source, target):
    is_mixed = source is not None and any(gpu_of(tensor) != source and tensor.dim() for tensor in inputs)
    may_mix = name in _MAY_MIX or (name == "__getitem__" and target is not None)
    if name in ("numpy", "__array__") or (is_mixed and not may_mix):
        raise RuntimeError(f"{name} was given a tensor on the wrong device")
    is_copy = is_mixed or name in ("tensor", "new_tensor") or (name == "to" and source != target)
    is_masked = name == "__getitem__" and any(tensor.dtype is torch.bool for tensor in inputs[1:])
    if name in _WAITS or is_masked or (is_copy and (state.graph is not None or not kwargs.get("non_blocking"))):
        wait_for_device(name)


def place(result, gpu):
    for storage in map(Tensor.untyped_storage, tensors_in(result) if gpu is not None else ()):
        if not hasattr(storage, "gpu"):
            storage.gpu = gpu
            _count(storage.nbytes())
            weakref.finalize(storage, _count, -storage.nbytes())


def _count(size):
    memory.used += size
    memory.peak = max(memory.peak, memory.used)


def overwrite(captured, replayed):
    for old, new in zip(tensors_in(captured), tensors_in(replayed), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)


def install():
    """torch keeps its modes by thread."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_devices(thread):
        with _Devices():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_with_devices
    _Devices().__enter__()
