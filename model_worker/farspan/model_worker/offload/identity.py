"""What decides a page's bytes beside the model's identity: the code that computes them, and what it runs on."""

import re
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import torch

import farspan.kernels
import farspan.model_worker
from farspan.kernels.interface import Ops


def describe_backend(ops: Ops) -> list[str]:
    on_gpu = ops.device.type == "cuda"
    compilers = ("triton", "triton-rocm", "pytorch-triton-rocm") if on_gpu else ("numba", "llvmlite")
    return [
        re.sub(r", \d+ threads", "", ops.name),  # they never affect a result
        ops.mxfp8_method,
        torch.cuda.get_device_name(ops.device) if on_gpu else "cpu",
        torch.backends.cpu.get_cpu_capability(),  # torch computes the rotary frequencies
        str(torch.__version__),
        *map(_version, compilers),
        _source_digest(),
    ]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


@cache
def _source_digest() -> str:
    """A version number would miss an edited checkout."""
    digest = sha256()
    for package in (farspan.kernels, farspan.model_worker):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(sha256(path.read_bytes()).digest())
    return digest.hexdigest()
