"""M3's MoE layer against the card's ceilings, and its projections against torch's."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.sizes import sized
from benchmarks.gpu.timing import Ceilings, Result, random, replayed_s
from farspan.kernels.formats.mxfp8 import BLOCK, quantize
from farspan.kernels.interface import Ops
from farspan.kernels.ordered_sum import ordered_sum
from farspan.kernels.specs import Activation, Routing

HIDDEN, WIDTH, EXPERTS, PROJECTED = sized((6144, 3072, 128, 9856), (64, 32, 4, 64))
CHUNK = sized(8192, 80)
ROUTING = Routing(4, "sigmoid", scale=2.0, num_shared=1)
_EXPERT_VALUES = 3 * HIDDEN * WIDTH


class MoeLayer:
    """The router, 128 routed experts and the shared one."""

    def __init__(self, ops: Ops, mxfp8: bool) -> None:
        self.ops = ops
        self.router = ops.pack_linear(random(EXPERTS, HIDDEN, scale=HIDDEN**-0.5), torch.float32)
        self.experts = ops.new_experts(EXPERTS + ROUTING.num_shared, HIDDEN, WIDTH, mxfp8)
        for index in range(self.experts.count):
            gate, up = random(2, WIDTH, HIDDEN, scale=HIDDEN**-0.5)
            weights = (gate, up, random(HIDDEN, WIDTH, scale=WIDTH**-0.5))
            ops.set_expert(self.experts, index, *(quantize(weight) if mxfp8 else weight for weight in weights))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route(x, self.router, None, ROUTING)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.moe(x, self.experts, *self.route(x), Activation(1.702, 7.0, 1.0))


def moe(ops: Ops, ceilings: Ceilings, mxfp8: bool = False) -> Iterator[Result]:
    """The ceiling on arithmetic is BF16's, which block-scaled instructions can pass."""
    layer, name, value_bytes = MoeLayer(ops, mxfp8), "MXFP8 MoE" if mxfp8 else "MoE", 1 + 1 / BLOCK if mxfp8 else 2
    for tokens, target in ((1, None), (16, None if mxfp8 else 75), (sized(256, 32), None)):
        inputs = [random(tokens, HIDDEN) for _ in range(8)]
        seconds = replayed_s([partial(layer, x) for x in inputs])
        experts_read = sum(len(layer.route(x)[0].unique()) for x in inputs) / len(inputs)
        rate = experts_read * _EXPERT_VALUES * value_bytes / seconds
        detail = f"{seconds * 1e6:.0f} us, {experts_read:.0f} experts, {rate / 1e12:.2f} TB/s"
        yield Result(f"{name}, batch {tokens}", detail, 100 * rate / ceilings.bytes_per_s, "%", target)
    seconds = replayed_s([partial(layer, random(CHUNK, HIDDEN)) for _ in range(2)])
    rate = CHUNK * (ROUTING.top_k + ROUTING.num_shared) * _EXPERT_VALUES * 2 / seconds
    detail = f"{seconds * 1e3:.2f} ms, {rate / 1e12:.0f} TFLOP/s"
    yield Result(f"{name}, batch {CHUNK}", detail, 100 * rate / ceilings.flops, "%", None if mxfp8 else 60)


def projections(ops: Ops) -> Iterator[Result]:
    weights = [random(PROJECTED, HIDDEN, scale=HIDDEN**-0.5) for _ in range(4)]
    packed = [ops.pack_linear(weight) for weight in weights]
    quantized = [ops.pack_linear(quantize(weight)) for weight in weights]
    for tokens in (1, 16, 64, 256, CHUNK):
        x = random(tokens, HIDDEN)
        ours_s = replayed_s([partial(ops.linear, x, weight) for weight in packed])
        torch_s = replayed_s([partial(torch.nn.functional.linear, x, weight) for weight in weights])
        detail = f"{ours_s * 1e6:.0f} us, torch {torch_s * 1e6:.0f} us"
        yield Result(f"QKV projection, batch {tokens}", detail, torch_s / ours_s, "x", 0.95)
        mxfp8_s = replayed_s([partial(ops.linear, x, weight) for weight in quantized])
        detail = f"{mxfp8_s * 1e6:.0f} us, our BF16 {ours_s * 1e6:.0f} us"
        yield Result(
            f"MXFP8 QKV projection, batch {tokens}", detail, ours_s / mxfp8_s, "x", 1.0 if tokens <= 64 else None
        )


def mxfp8_experts(ops: Ops) -> Iterator[Result]:
    layers = MoeLayer(ops, mxfp8=False), MoeLayer(ops, mxfp8=True)
    for tokens in (1, 16, 64):
        inputs = [random(tokens, HIDDEN) for _ in range(8)]
        plain_s, mxfp8_s = (replayed_s([partial(layer, x) for x in inputs]) for layer in layers)
        detail = f"{mxfp8_s * 1e6:.0f} us, our BF16 {plain_s * 1e6:.0f} us"
        yield Result(f"MXFP8 MoE against BF16, batch {tokens}", detail, plain_s / mxfp8_s, "x", 1.0)


def sum_and_norm(ops: Ops) -> Iterator[Result]:
    """What follows a decode step's collective on 8 ranks."""
    partials, residual, weight = random(8, 16, HIDDEN), random(16, HIDDEN).float(), random(HIDDEN).float()
    fused_s = replayed_s([lambda: ops.rms_norm(residual, weight, 1e-6, partials)] * 8)
    apart_s = replayed_s([lambda: ops.rms_norm(residual, weight, 1e-6, ordered_sum(partials))] * 8)
    detail = f"{fused_s * 1e6:.1f} us, with the sum in torch {apart_s * 1e6:.1f} us"
    yield Result("Sum of 8 ranks and norm, batch 16", detail, apart_s / fused_s, "x", 1.0)


def measure(ops: Ops, ceilings: Ceilings) -> Iterator[Result]:
    yield from moe(ops, ceilings)
    yield from moe(ops, ceilings, mxfp8=True)
    yield from mxfp8_experts(ops)
    yield from projections(ops)
    yield from sum_and_norm(ops)
