import pytest
import torch


@pytest.fixture
def ops(triton_device):
    from farspan.kernels.triton.backend import TritonOps

    torch.manual_seed(0)
    return TritonOps(triton_device, torch.bfloat16 if triton_device.type == "cuda" else torch.float16)
