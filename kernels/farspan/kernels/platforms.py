"""A kind of device: the defaults that suit it, and how its memory is measured and its work is queued."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from farspan.kernels import host


class Platform:
    """The CPU platform, and the base of the others. It uses the host's memory and runs synchronously."""

    max_num_seqs = 64
    max_num_batched_tokens = 2048
    has_own_memory = False
    is_asynchronous = False  # whether it runs one step while the host prepares the next
    compiles_each_size = False  # whether a kernel is compiled separately for each tile size
    collectives = "gloo"
    multiplications_per_read = 5.0  # in the time that it reads one 16-bit weight
    launch_cost = 8e6  # the Python around one layer's ops, in weights read
    spare_bytes = 512 << 20  # for compiled kernels, activations and workspaces

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def device_name(self) -> str:
        return "cpu"

    def activate(self) -> None:
        """Make this the calling thread's device."""

    def release_memory(self) -> None:
        """Give the device back what the allocator keeps of freed tensors."""

    def available_bytes(self, num_sharing: int, utilization: float | None) -> int:
        """The memory left for more weights and cache, for each of `num_sharing` ranks on this machine.

        A device with memory of its own is filled up to the fraction `utilization`, if one is given.
        """
        return host.available_bytes() // num_sharing - self.spare_bytes

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """The most memory that `run` takes beyond what is held already. Only for a device with its own."""
        raise NotImplementedError

    def copy_stream(self) -> AbstractContextManager[object]:
        """A context whose copies overlap with the steps."""
        return nullcontext()

    def staging_buffer(self, shape: Sequence[int]) -> torch.Tensor:
        """An uninitialized host buffer for copies to the device, pinned if that is faster."""
        return torch.empty(tuple(shape), dtype=torch.uint8, pin_memory=self.has_own_memory)


class CudaPlatform(Platform):
    """An NVIDIA GPU, or an AMD one through ROCm."""

    max_num_seqs = 256
    max_num_batched_tokens = 8192
    has_own_memory = is_asynchronous = compiles_each_size = True
    collectives = "nccl"  # which is RCCL in a ROCm build
    multiplications_per_read = 250.0
    launch_cost = 1e9
    spare_bytes = 512 << 20  # for kernels loaded later, graphs, and the allocator's fragments

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def available_bytes(self, num_sharing: int, utilization: float | None) -> int:
        self.release_memory()
        free, total = torch.cuda.mem_get_info(self.device)
        if utilization is None:
            return free
        return min(free, int(total * utilization) - torch.cuda.memory_reserved(self.device))

    def peak_bytes(self, run: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        at_rest = torch.cuda.memory_reserved(self.device)
        run()
        return torch.cuda.max_memory_reserved(self.device) - at_rest

    def copy_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.Stream(self.device))


def platform_of(device: torch.device) -> Platform:
    return CudaPlatform(device) if device.type == "cuda" else Platform(device)
