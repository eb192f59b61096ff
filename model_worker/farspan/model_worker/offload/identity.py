"""What decides a page's bytes beside the model's identity. It names stored blocks' folder, so it must not drift."""

import re

import torch

from farspan.kernels.interface import Ops


def describe_backend(ops: Ops) -> list[str]:
    """The kernels, with their instruction set or chip. No version counts: a stored block outlives an upgrade."""
    kernels = re.sub(r", \d+ threads", "", ops.name)  # they never affect a result
    return [kernels, torch.cuda.get_device_name(ops.device) if ops.device.type == "cuda" else "cpu"]
