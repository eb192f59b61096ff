"""Quantized weights at M3's real sizes, where other tiles are chosen and offsets pass 32 bits."""

import pytest
import torch

from benchmarks.gpu.products import FORMATS
from benchmarks.gpu.sizes import sized
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import Activation
from tests.support.kernels import randn

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)]

ACTIVATION = Activation(1.702, 7.0, 1.0)
TOKENS, HIDDEN, PROJECTED, WIDTH, EXPERTS = sized((8192, 6144, 9856, 3072, 129), (20, 128, 96, 128, 6))
COUNTS = sized((1, 17, 64, 256, 400, 1000, 3000), (1,))
CHECKED = 8  # the tokens that the reference computes


@pytest.fixture
def ops(triton_device):
    from farspan.kernels.triton.backend import TritonOps

    torch.manual_seed(0)
    ops = TritonOps(triton_device, torch.bfloat16)
    yield ops
    ops.platform.release_memory()


def assert_right_under_every_tile(ops, form, product):
    whole, want = product(ops, TOKENS), product(ReferenceOps(ops.device, ops.dtype), CHECKED)
    assert (whole[:CHECKED] - want).norm() < (0.08 if ops.quantizes_activations(form) else 0.01) * want.norm()
    for count in COUNTS:
        assert torch.equal(product(ops, count), whole[:count])


def test_a_projection_gives_the_same_bits_under_every_tile(ops, form):
    x = randn(ops, TOKENS, HIDDEN)
    weight = ops.pack_linear(random_matrix(form, PROJECTED, HIDDEN, torch.Generator(ops.device)))
    assert_right_under_every_tile(ops, form, lambda ops, count: ops.linear(x[:count], weight, torch.float32))


@pytest.mark.whole_gpu
def test_experts_give_the_same_bits_under_every_tile(ops, form):
    experts, generator = ops.new_experts(EXPERTS, HIDDEN, WIDTH, form, form), torch.Generator(ops.device)
    for index in range(EXPERTS):
        shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
        ops.set_expert(experts, index, *(random_matrix(form, *shape, generator) for shape in shapes))
    x, weights = randn(ops, TOKENS, HIDDEN), torch.rand(TOKENS, 5, device=ops.device)
    ids = torch.rand(TOKENS, EXPERTS - 1, device=ops.device).argsort(dim=1)[:, :5].int()
    ids[:, -1] = EXPERTS - 1  # past 2^31 bytes even in 4 bits
    assert_right_under_every_tile(
        ops, form, lambda ops, count: ops.moe(x[:count], experts, ids[:count], weights[:count], ACTIVATION)
    )
