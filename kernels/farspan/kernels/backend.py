"""The choice of a back end. Each one's compiler is imported only when it is chosen."""

import torch

from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.kernels.interface import Ops, WeightSizes
from farspan.kernels.specs import UnsupportedError


def resolve_device(name: str) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that exists."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (name == "cuda" or number.isdecimal()):
        raise UnsupportedError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    index, count = int(number or 0), torch.cuda.device_count()
    if index >= count:
        needs_driver = not count and (torch.version.cuda or "").startswith("13.")
        advice = ". It needs NVIDIA's driver 580 or later" if needs_driver else ""
        raise UnsupportedError(f"device {name} is absent: torch {torch.__version__} finds {count} GPUs{advice}")
    return torch.device("cuda", index)


def load_backend(
    device: torch.device,
    dtype: torch.dtype,
    cache_dtype: torch.dtype | None = None,
    threads: int | None = None,
    isa: str | None = None,
) -> Ops:
    """The tuned kernels for `device`.

    `cache_dtype` is `dtype`, which is the default, or `FP8`. `threads` and `isa` are for the CPU: by default its
    usable cores and its fastest instruction set.
    """
    if device.type == "cuda":
        if isa is not None:
            raise UnsupportedError(f"instruction set {isa!r} is for the CPU, but the device is {device}")
        from farspan.kernels.triton.backend import TritonOps

        return TritonOps(device, dtype, cache_dtype=cache_dtype)
    from farspan.kernels.cpu.backend import CpuOps

    return CpuOps(dtype, isa, threads, cache_dtype)


def weight_sizes(device: torch.device, dtype: torch.dtype, isa: str | None = None) -> WeightSizes:
    """The `layouts` that `load_backend` would give. The device, or the instruction set, need not be present."""
    if device.type == "cuda":
        return RowMajorSizes(dtype)
    from farspan.kernels.cpu.gemm.select import WeightLayouts, for_dtype
    from farspan.kernels.cpu.runtime.isa import choose_instruction_set, instruction_set

    return WeightLayouts(for_dtype(instruction_set(isa) if isa else choose_instruction_set(), dtype), dtype)
