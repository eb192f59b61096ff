"""The implementations of `Ops`, and the choice between them."""

import torch

from farspan.kernels.interface import Ops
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
        raise UnsupportedError(f"device {name} is absent: torch {torch.__version__} finds {count} GPUs")
    return torch.device("cuda", index)


def load_backend(
    device: torch.device,
    dtype: torch.dtype,
    cache_dtype: torch.dtype | None = None,
    threads: int | None = None,
    isa: str | None = None,
) -> Ops:
    """The tuned kernels for `device`. Each back end's compiler is imported only when it is chosen.

    `cache_dtype` is `dtype`, which is the default, or `FP8`. `threads` and `isa` are for the CPU: by default its
    usable cores and its fastest instruction set.
    """
    if device.type == "cuda":
        if isa is not None:
            raise UnsupportedError(f"instruction set {isa!r} is for the CPU, but the device is {device}")
        from farspan.kernels.backends.triton import TritonOps

        return TritonOps(device, dtype, cache_dtype=cache_dtype)
    from farspan.kernels.backends.cpu import CpuOps

    return CpuOps(dtype, isa, threads, cache_dtype)
