import pytest
import torch

from farspan.kernels.backend import load_backend
from farspan.kernels.reference.backend import ReferenceOps


@pytest.fixture(
    params=[
        "cpu-float32",
        "cpu-bfloat16",
        pytest.param("triton-float32", marks=pytest.mark.gpu),
        pytest.param("triton-bfloat16", marks=pytest.mark.triton),
    ]
)
def ops(request, triton_device):
    """Each tuned back end in each precision. The slow interpreter meets float32 in the whole-model test instead."""
    backend, dtype_name = request.param.split("-")
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)
    if backend == "cpu":
        return load_backend(torch.device("cpu"), dtype)
    from farspan.kernels.triton.backend import TritonOps

    if triton_device.type == "cpu" and dtype == torch.bfloat16:
        dtype = torch.float16  # takes the same path; the interpreter silently gets bfloat16 products wrong
    return TritonOps(triton_device, dtype)


@pytest.fixture
def reference(ops):
    return ReferenceOps(ops.device, ops.dtype)
