"""What decides a page's bytes beside the model's identity. It names stored blocks' folder, so it must not drift."""

import platform
import re

import torch

from farspan.kernels.interface import Ops
from farspan.model_worker.config.worker import WorkerConfig

_ARITHMETIC_VERSION = 2  # goes up when a release changes any bit of a result


def describe_backend(ops: Ops) -> list[str]:
    """The kernels, with their instruction set or chip. No version counts: a stored block outlives an upgrade."""
    kernels = re.sub(r", \d+ threads", "", ops.name)  # they never affect a result
    return [kernels, ops.platform.device_name]


def describe_arithmetic(ops: Ops) -> str:
    """All that decides a result's bits beside the model's identity: workers with equal ones are interchangeable."""
    parts = [*describe_backend(ops), f"version {_ARITHMETIC_VERSION}"]
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        parts.append(f"{platform.machine()} without AVX2")  # where torch rounds the rotary frequencies otherwise
    return ", ".join(parts)


def describe_layout(config: WorkerConfig) -> str:
    """How the model and its cache are divided among ranks."""
    size, context = config.tensor_parallel_size, config.decode_context_parallel_size
    return f"tp{size}" + f"-dcp{context}" * (context > 1) + "-ep" * (config.enable_expert_parallel and size > 1)
