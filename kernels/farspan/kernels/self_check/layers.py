"""The checks of the ops that treat each row by itself: products, experts, norms and sampling."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.interface import sampling_settings as columns
from farspan.kernels.interface.sampling import SamplingKernels
from farspan.kernels.interface.sampling_settings import Settings, settings_row
from farspan.kernels.interface.vision import Affine, LayerNorm
from farspan.kernels.self_check.comparison import BATCH_ROWS, EXACT, FLOAT32_SUMS, Bench, Finding, check, select_rows
from farspan.kernels.shapes import (
    AffineShape,
    ExpertsShape,
    LayerNormShape,
    LinearShape,
    NormShape,
    RouterShape,
    SamplerShape,
)

_DISTINCT_OUTPUTS = 509  # a wide matrix repeats so many rows, to save reference time; a prime, unlike panel widths
_MAX_EXPERTS = 3
_SAMPLED_ROWS = 4


def check_linear(bench: Bench, shape: LinearShape) -> Iterator[Finding]:
    ops, reference = bench.ops, bench.reference
    sizes = f"{shape.outputs} x {shape.inputs}{', MXFP8' if shape.mxfp8 else ''}"
    distinct = bench.matrix(min(shape.outputs, _DISTINCT_OUTPUTS), shape.inputs, shape.mxfp8)
    repeats, x = torch.arange(shape.outputs) % _DISTINCT_OUTPUTS, bench.randn(BATCH_ROWS, shape.inputs)
    packed = ops.pack_linear(select_rows(distinct, repeats), ops.dtype if shape.is_table else None)
    plain = reference.pack_linear(distinct)
    want = reference.linear(x, plain)[:, repeats]
    yield check("linear", sizes, lambda rows: ops.linear(x[rows], packed), want, bench.one_product)
    if shape.is_table:
        ids = torch.linspace(0, shape.outputs - 1, BATCH_ROWS).long()
        yield check(
            "embed", sizes, lambda rows: ops.embed(ids[rows], packed), reference.embed(repeats[ids], plain), EXACT
        )
    if shape.mxfp8:
        values = bench.randn(BATCH_ROWS, shape.inputs).bfloat16()

        def quantized(backend: Ops, rows: slice) -> Tensor:
            matrix = backend.quantize(values[rows])
            return torch.cat([matrix.codes.view(torch.uint8), matrix.scales], dim=1).int()

        yield check("quantize", sizes, lambda rows: quantized(ops, rows), quantized(reference, slice(None)), EXACT)


def check_experts(bench: Bench, shape: ExpertsShape) -> Iterator[Finding]:
    ops, reference, hidden, width = bench.ops, bench.reference, shape.hidden_size, shape.width
    count, sizes = min(shape.count, _MAX_EXPERTS), f"{hidden} x {width}{', MXFP8' if shape.mxfp8 else ''}"
    ours, theirs = (backend.new_experts(count, hidden, width, shape.mxfp8) for backend in (ops, reference))
    up, down = bench.matrix(width, hidden, shape.mxfp8), bench.matrix(hidden, width, shape.mxfp8)
    for index in range(count):
        matrices = [select_rows(it, torch.randperm(it.shape[0], generator=bench.generator)) for it in (up, up, down)]
        ops.set_expert(ours, index, *matrices)
        reference.set_expert(theirs, index, *matrices)
    x, activation, tolerance = bench.randn(BATCH_ROWS, hidden), shape.activation, bench.chained_products
    if count == 1:
        want = reference.mlp(x, theirs, activation)
        yield check("mlp", sizes, lambda rows: ops.mlp(x[rows], ours, activation), want, tolerance)
        return
    weights, ids = torch.rand(BATCH_ROWS, count, generator=bench.generator).topk(2)
    ids, want = ids.int(), reference.moe(x, theirs, ids.int(), weights, activation)
    yield check(
        "moe", sizes, lambda rows: ops.moe(x[rows], ours, ids[rows], weights[rows], activation), want, tolerance
    )


def check_router(bench: Bench, shape: RouterShape) -> Iterator[Finding]:
    """Check routing on logits that are multiples of a small power of two, so both back ends agree on ties."""
    x, weight = bench.randn(BATCH_ROWS, shape.hidden_size).round(), bench.randn(shape.num_experts, shape.hidden_size)
    weight = weight.round() / (1 << shape.hidden_size.bit_length() // 2)
    bias = bench.randn(shape.num_experts, scale=0.1) if shape.has_bias else None

    def route(backend: Ops, rows: slice) -> Tensor:
        ids, weights = backend.route(x[rows], backend.pack_linear(weight, torch.float32), bias, shape.routing)
        return weights.new_zeros(len(ids), shape.num_experts + shape.routing.num_shared).scatter(1, ids.long(), weights)

    sizes, want = f"top {shape.routing.top_k} of {shape.num_experts}", route(bench.reference, slice(None))
    yield check("route", sizes, lambda rows: route(bench.ops, rows), want, FLOAT32_SUMS)


def check_norm(bench: Bench, shape: NormShape) -> Iterator[Finding]:
    (residual, hidden_states), weight = bench.randn(2, BATCH_ROWS, shape.width), bench.randn(shape.width)

    def norm(backend: Ops, rows: slice) -> Tensor:
        return backend.rms_norm(residual[rows].clone(), weight, 1e-6, hidden_states[rows], 0.5)

    want = norm(bench.reference, slice(None))
    yield check("rms_norm", str(shape.width), lambda rows: norm(bench.ops, rows), want, FLOAT32_SUMS)


def check_layer_norm(bench: Bench, shape: LayerNormShape) -> Iterator[Finding]:
    (residual, hidden_states), (weight, bias) = bench.randn(2, BATCH_ROWS, shape.width), bench.randn(2, shape.width)

    def norm(backend: Ops, rows: slice) -> Tensor:
        return backend.vision.layer_norm(residual[rows].clone(), LayerNorm(weight, bias, 1e-6), hidden_states[rows])

    want = norm(bench.reference, slice(None))
    yield check("vision layer_norm", str(shape.width), lambda rows: norm(bench.ops, rows), want, FLOAT32_SUMS)


def check_affine(bench: Bench, shape: AffineShape) -> Iterator[Finding]:
    x, bias = bench.randn(BATCH_ROWS, shape.inputs), bench.randn(shape.outputs)
    weight, ops = bench.matrix(shape.outputs, shape.inputs), bench.ops.vision
    ours, theirs = (Affine(it.pack_linear(weight, shape.dtype), bias) for it in (bench.ops, bench.reference))
    sizes, want = f"{shape.outputs} x {shape.inputs}", bench.reference.vision.affine(x, theirs, shape.gelu)
    yield check("vision affine", sizes, lambda rows: ops.affine(x[rows], ours, shape.gelu), want, bench.one_product)


def check_sampler(bench: Bench, shape: SamplerShape) -> Iterator[Finding]:
    vocab_size, device, parts = shape.vocab_size, bench.ops.device, [(row, row + 1) for row in range(_SAMPLED_ROWS)]
    logits = torch.randn(_SAMPLED_ROWS, vocab_size, generator=bench.generator) * 4
    counts = torch.randint(4, (2, vocab_size), generator=bench.generator, dtype=torch.int32)
    table = np.stack(
        [settings_row(0.0), settings_row(top_k=20), settings_row(0.8, top_p=0.9), settings_row(min_p=0.05)]
    )
    table[:, columns.KEY], table[:, columns.NUM_LOGPROBS], table[:, columns.HISTORY_SLOT] = range(_SAMPLED_ROWS), 1, 1
    table[:, columns.REPETITION], table[:, columns.PRESENCE], table[:, columns.FREQUENCY] = 1.25, 0.5, 0.25
    settings, token_ids = Settings.from_host(table, vocab_size, device), logits.argmin(dim=1)

    def sample(kernels: SamplingKernels, op: str, rows: slice) -> Tensor:
        own = replace(settings, table=settings.table[rows])
        if op == "draw":
            return kernels.draw(logits[rows], own)[0]
        if op == "penalize":
            return kernels.penalize(logits[rows], own, counts)
        chosen, _, top = kernels.logprobs(logits[rows], own, token_ids[rows], 1)
        return torch.cat([chosen[:, None], top], dim=1)

    for op, tolerance in (("draw", EXACT), ("penalize", FLOAT32_SUMS), ("logprobs", FLOAT32_SUMS)):
        want = sample(bench.reference.sampling, op, slice(None))
        yield check(op, str(vocab_size), partial(sample, bench.ops.sampling, op), want, tolerance, parts)
