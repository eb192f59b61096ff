"""M3's MoE layer against the card's ceilings, and its projections against torch's."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.sizes import sized
from benchmarks.gpu.timing import Ceilings, Result, random, replayed_s
from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4, Weight, WeightFormat
from farspan.kernels.interface import Ops
from farspan.kernels.ordered_sum import ordered_sum
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import Activation, Routing

HIDDEN, WIDTH, EXPERTS, PROJECTED = sized((6144, 3072, 128, 9856), (128, 128, 4, 64))
CHUNK = sized(8192, 80)
ROUTING = Routing(4, "sigmoid", scale=2.0, num_shared=1)
FORMATS = {
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "FP8 blocks": WeightFormat("e4m3", 128),
    "int4": WeightFormat("int4", 32, "bfloat16"),
    "AWQ": WeightFormat("int4", 128, "float16", has_zeros=True),
    "int8": WeightFormat("int8", 32, "float16"),
}
_EXPERT_VALUES = 3 * HIDDEN * WIDTH


def _matrix(ops: Ops, form: WeightFormat | None, outputs: int, inputs: int) -> Weight:
    if form is None:
        return random(outputs, inputs, scale=inputs**-0.5)
    return random_matrix(form, outputs, inputs, torch.Generator(ops.device))


class MoeLayer:
    """The router, 128 routed experts and the shared one."""

    def __init__(self, ops: Ops, form: WeightFormat | None) -> None:
        self.ops = ops
        self.router = ops.pack_linear(random(EXPERTS, HIDDEN, scale=HIDDEN**-0.5), torch.float32)
        self.experts = ops.new_experts(EXPERTS + ROUTING.num_shared, HIDDEN, WIDTH, form, form)
        up, down = _matrix(ops, form, WIDTH, HIDDEN), _matrix(ops, form, HIDDEN, WIDTH)
        for index in range(self.experts.count):
            ops.set_expert(self.experts, index, up, up, down)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route(x, self.router, None, ROUTING)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.moe(x, self.experts, *self.route(x), Activation(1.702, 7.0, 1.0))


def moe(ops: Ops, ceilings: Ceilings, form: WeightFormat | None = None) -> Iterator[Result]:
    """The ceiling on arithmetic is BF16's, which block-scaled instructions can pass."""
    layer, name = MoeLayer(ops, form), f"{form} MoE" if form else "MoE"
    for tokens, target in ((1, None), (16, None if form else 75), (sized(256, 32), None)):
        inputs = [random(tokens, HIDDEN) for _ in range(8)]
        seconds = replayed_s([partial(layer, x) for x in inputs])
        experts_read = sum(len(layer.route(x)[0].unique()) for x in inputs) / len(inputs)
        rate = experts_read * layer.experts.nbytes / layer.experts.count / seconds
        detail = f"{seconds * 1e6:.0f} us, {experts_read:.0f} experts, {rate / 1e12:.2f} TB/s"
        yield Result(f"{name}, batch {tokens}", detail, 100 * rate / ceilings.bytes_per_s, "%", target)
    seconds = replayed_s([partial(layer, random(CHUNK, HIDDEN)) for _ in range(2)])
    rate = CHUNK * (ROUTING.top_k + ROUTING.num_shared) * _EXPERT_VALUES * 2 / seconds
    detail = f"{seconds * 1e3:.2f} ms, {rate / 1e12:.0f} TFLOP/s"
    yield Result(f"{name}, batch {CHUNK}", detail, 100 * rate / ceilings.flops, "%", None if form else 60)


def projections(ops: Ops) -> Iterator[Result]:
    weights = [random(PROJECTED, HIDDEN, scale=HIDDEN**-0.5) for _ in range(4)]
    packed = [ops.pack_linear(weight) for weight in weights]
    for tokens in (1, 16, 64, 256, CHUNK):
        x = random(tokens, HIDDEN)
        ours_s = replayed_s([partial(ops.linear, x, weight) for weight in packed])
        torch_s = replayed_s([partial(torch.nn.functional.linear, x, weight) for weight in weights])
        detail = f"{ours_s * 1e6:.0f} us, torch {torch_s * 1e6:.0f} us"
        yield Result(f"QKV projection, batch {tokens}", detail, torch_s / ours_s, "x", 0.95)


def quantized_projections(ops: Ops) -> Iterator[Result]:
    def times_s(form: WeightFormat | None) -> dict[int, float]:
        # Enough copies that even 4-bit ones do not stay in the L2 cache.
        packed = [ops.pack_linear(_matrix(ops, form, PROJECTED, HIDDEN)) for _ in range(sized(12, 1))]
        inputs = [random(tokens, HIDDEN) for tokens in (1, 16, 64, 256, CHUNK)]
        return {len(x): replayed_s([partial(ops.linear, x, weight) for weight in packed]) for x in inputs}

    return _against_bf16("QKV projection", times_s)


def quantized_experts(ops: Ops) -> Iterator[Result]:
    def times_s(form: WeightFormat | None) -> dict[int, float]:
        layer = MoeLayer(ops, form)
        return {len(batches[0]): replayed_s([partial(layer, x) for x in batches]) for batches in inputs}

    inputs = [[random(tokens, HIDDEN) for _ in range(sized(8, 1))] for tokens in sized((1, 16, 64, CHUNK), (1,))]
    return _against_bf16("MoE against BF16", times_s)


def _against_bf16(op: str, times_s: Callable[[WeightFormat | None], dict[int, float]]) -> Iterator[Result]:
    plain_s = times_s(None)
    for name, form in FORMATS.items():
        for tokens, seconds in times_s(form).items():
            detail, target = (
                f"{seconds * 1e6:.0f} us, our BF16 {plain_s[tokens] * 1e6:.0f} us",
                1.0 if tokens <= 64 else None,
            )
            yield Result(f"{name} {op}, batch {tokens}", detail, plain_s[tokens] / seconds, "x", target)


def sum_and_norm(ops: Ops) -> Iterator[Result]:
    """What follows a decode step's collective on 8 ranks."""
    partials, residual, weight = random(8, 16, HIDDEN), random(16, HIDDEN).float(), random(HIDDEN).float()
    fused_s = replayed_s([lambda: ops.rms_norm(residual, weight, 1e-6, partials)] * 8)
    apart_s = replayed_s([lambda: ops.rms_norm(residual, weight, 1e-6, ordered_sum(partials))] * 8)
    detail = f"{fused_s * 1e6:.1f} us, with the sum in torch {apart_s * 1e6:.1f} us"
    yield Result("Sum of 8 ranks and norm, batch 16", detail, apart_s / fused_s, "x", 1.0)


def measure(ops: Ops, ceilings: Ceilings) -> Iterator[Result]:
    yield from moe(ops, ceilings)
    yield from moe(ops, ceilings, MXFP8)
    yield from moe(ops, ceilings, NVFP4)
    yield from quantized_experts(ops)
    yield from projections(ops)
    yield from quantized_projections(ops)
    yield from sum_and_norm(ops)
