"""Stand-ins for `torch.cuda`, kernel launches and collectives."""

import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C import DisableTorchFunction

from tests.support.simulated_gpu.tensors import gpu_of, memory, overwrite, place, state, tensors_in, wait_for_device

TOTAL_BYTES = 4 << 30
_CARD = SimpleNamespace(major=9, minor=0, multi_processor_count=4, shared_memory_per_block_optin=227 * 1024)
_COLLECTIVES = ("all_gather_into_tensor", "all_gather_single", "all_to_all_single", "gather", "broadcast")

_running = threading.RLock()  # the interpreter runs one kernel at a time


class _Event:
    def __init__(self, enable_timing=False):
        self.record()

    def record(self):
        self.at = time.perf_counter()

    def synchronize(self):
        """All work is done when it is queued."""

    def elapsed_time(self, end):
        return 1e3 * (end.at - self.at)


class _Stream:
    def __init__(self, device=None):
        self.record_event, self.synchronize = _Event, partial(wait_for_device, "synchronize")


class _Graph(list):
    def replay(self):
        with DisableTorchFunction(), _running:
            for call in self:
                call()


@contextmanager
def _capturing(graph, pool=None, capture_error_mode="global"):
    state.graph = graph
    try:
        yield
    finally:
        state.graph = None


def on_device(function, takes_host_tensors=False):
    """For a kernel or a collective, whose tensors must be on this thread's GPU. It sees them as the host's."""

    def launch(*args, **kwargs):
        with DisableTorchFunction(), _running:
            tensors = tensors_in([getattr(it, "base", it) for it in (*args, *kwargs.values())])  # of TMA descriptors
            if not takes_host_tensors and any(gpu_of(tensor) != state.current for tensor in tensors):
                raise ValueError(f"{function.__qualname__} was given a tensor that is not on GPU {state.current}")
            result = function(*args, **kwargs)
            place(result, state.current)
            if state.graph is not None:
                state.graph.append(lambda: overwrite(result, function(*args, **kwargs)))
            return result

    return launch


class _Generator(torch.Generator):
    """The host's generator, which says that it is on the device that it was made for."""

    device = None

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.device = torch.device(device)
        return self


def install():
    from triton.runtime.interpreter import InterpretedFunction

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_name": lambda device=None: "Simulated GPU",
        "get_device_properties": lambda device: _CARD,
        "set_device": lambda device: setattr(state, "current", device.index),
        "device_of": lambda tensor: nullcontext(),
        "current_stream": _Stream,
        "synchronize": _Stream().synchronize,
        "Stream": _Stream,
        "stream": nullcontext,
        "Event": _Event,
        "CUDAGraph": _Graph,
        "graph": _capturing,
        "graph_pool_handle": object,
        "set_sync_debug_mode": lambda mode: setattr(state, "forbids_waits", mode == "error"),
        "mem_get_info": lambda device=None: (TOTAL_BYTES - memory.used, TOTAL_BYTES),
        "memory_reserved": lambda device=None: memory.used,
        "max_memory_reserved": lambda device=None: memory.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(memory, "peak", memory.used),
    }
    vars(torch.cuda).update(stand_ins)
    InterpretedFunction.run = on_device(InterpretedFunction.run)
    vars(dist).update({name: on_device(getattr(dist, name)) for name in _COLLECTIVES if hasattr(dist, name)})
    join, profile = dist.init_process_group, torch.profiler.profile
    dist.init_process_group = lambda backend, device_id, **options: join("gloo", **options)
    torch.Generator = _Generator
    torch.profiler.profile = lambda activities: profile()

    from farspan.kernels.self_check import comparison
    from farspan.kernels.triton.runtime import tiles

    tiles.rows_per_program = lambda tensor, on_gpu: 256  # as the interpreter has it without the simulation
    comparison.GPU_BATCHES = (100,)
