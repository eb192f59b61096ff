"""The checks of the ops that treat each row by itself: products, experts, norms and sampling."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.formats.matrix import MXFP8, WeightFormat
from farspan.kernels.formats.quantize import ON_LOAD
from farspan.kernels.interface import ExpertBiases, Ops
from farspan.kernels.interface import sampling_settings as columns
from farspan.kernels.interface.sampling import SamplingKernels
from farspan.kernels.interface.sampling_settings import Settings, settings_row
from farspan.kernels.interface.vision import Affine, LayerNorm
from farspan.kernels.ordered_sum import ordered_sum
from farspan.kernels.self_check.comparison import BATCH_ROWS, EXACT, FLOAT32_SUMS, Bench, Finding, check
from farspan.kernels.shapes import (
    AffineShape,
    AllReduceShape,
    ExpertsShape,
    LayerNormShape,
    LinearShape,
    NormShape,
    RouterShape,
    SamplerShape,
)
from farspan.kernels.specs import NO_EXPERT

_DISTINCT_OUTPUTS = 509  # a wide matrix repeats so many rows, to save reference time; a prime, unlike panel widths
_CPU_SLOTS = 2  # no CPU kernel is compiled for a number of experts
_SAMPLED_ROWS = 4
_SCALE_CHOICE = 1e-3


def check_linear(bench: Bench, shape: LinearShape) -> Iterator[Finding]:
    ops, reference, batches = bench.ops, bench.reference, bench.batches(max(shape.outputs, shape.inputs))
    sizes = f"{shape.outputs} x {shape.inputs}{_named(shape.format)}"
    distinct = bench.matrix(min(shape.outputs, _DISTINCT_OUTPUTS), shape.inputs, shape.format)
    repeats, x = bench.arange(shape.outputs) % _DISTINCT_OUTPUTS, bench.activations(BATCH_ROWS, shape.inputs)
    bias = bench.randn(distinct.shape[0]) if shape.has_bias else None
    dtype = ops.dtype if shape.is_table else None
    packed = ops.pack_linear(distinct[repeats], dtype, None if bias is None else bias[repeats])
    plain = reference.pack_linear(distinct, bias=bias)
    want, tolerance = reference.linear(x, plain)[:, repeats], bench.tolerance(bench.one_product, shape.format)
    yield check("linear", sizes, lambda rows: ops.linear(x[rows], packed), want, tolerance, batches)
    if shape.is_table:
        ids = bench.arange(BATCH_ROWS) * (shape.outputs - 1) // (BATCH_ROWS - 1)
        want = reference.embed(repeats[ids], plain)
        tolerance = EXACT if shape.format in (None, MXFP8) else FLOAT32_SUMS
        yield check("embed", sizes, lambda rows: ops.embed(ids[rows], packed), want, tolerance, batches)
    if shape.format == MXFP8:
        values = bench.randn(BATCH_ROWS, shape.inputs).bfloat16()

        def quantized(backend: Ops, rows: Tensor) -> Tensor:
            matrix = backend.quantize(values[rows], MXFP8)
            assert matrix.scales is not None
            return torch.cat([matrix.codes, matrix.scales], dim=1).int()

        yield check("quantize", sizes, partial(quantized, ops), quantized(reference, batches[0]), EXACT, batches)
    elif (form := shape.format) and form in ON_LOAD.values() and not bench.is_gpu:
        values = bench.randn(BATCH_ROWS, shape.inputs).bfloat16()

        def errors(backend: Ops, rows: Tensor) -> Tensor:
            """Not the codes, since back ends may choose differently between scales that are about as good."""
            lost = backend.quantize(values[rows], form).dequantize(torch.float64) - values[rows]
            return lost.square().sum(dim=1).sqrt().float()

        yield check("quantize", sizes, partial(errors, ops), errors(reference, batches[0]), _SCALE_CHOICE, batches)


def check_experts(bench: Bench, shape: ExpertsShape) -> Iterator[Finding]:
    """Check a few experts. On a GPU they are spread over a stack of the real size, and the rest stay unwritten."""
    ops, reference, hidden, width = bench.ops, bench.reference, shape.hidden_size, shape.width
    slots = shape.slots if bench.is_gpu else min(shape.slots, _CPU_SLOTS)
    formats = shape.gate_up_format, shape.down_format
    count, sizes = min(shape.count, slots + 1), f"{hidden} x {width}{_named(*formats)}"
    stacked = shape.count if bench.is_gpu else count
    places = [index * (stacked - 1) // max(1, count - 1) for index in range(count)]
    our_biases = their_biases = None
    if shape.has_biases:
        vectors = [bench.randn(stacked, size, scale=0.5) for size in (width, width, hidden)]
        our_biases, their_biases = ExpertBiases(*vectors), ExpertBiases(*(it[places] for it in vectors))
    ours = ops.new_experts(stacked, hidden, width, *formats, our_biases)
    theirs = reference.new_experts(count, hidden, width, *formats, their_biases)
    up, down = bench.matrix(width, hidden, formats[0]), bench.matrix(hidden, width, formats[1])
    for index, place in enumerate(places):
        matrices = [it[bench.randn(it.shape[0]).argsort()] for it in (up, up, down)]
        ops.set_expert(ours, place, *matrices)
        reference.set_expert(theirs, index, *matrices)
    x, activation, batches = bench.activations(BATCH_ROWS, hidden), shape.activation, bench.batches(hidden)
    tolerance = bench.tolerance(bench.chained_products, *formats)
    if not slots:
        want = reference.mlp(x, theirs, activation)
        yield check("mlp", sizes, lambda rows: ops.mlp(x[rows], ours, activation), want, tolerance, batches)
        return
    elsewhere = [NO_EXPERT] * (slots if shape.total_experts else 0)
    weights, choices = bench.randn(BATCH_ROWS, count + len(elsewhere)).sigmoid().topk(slots)
    our_ids, their_ids = (
        torch.tensor([*ids, *elsewhere], dtype=torch.int32, device=bench.device)[choices]
        for ids in (places, range(count))
    )

    def moe(rows: Tensor) -> Tensor:
        return ops.moe(x[rows], ours, our_ids[rows], weights[rows], activation, total_experts=shape.total_experts)

    yield check("moe", sizes, moe, reference.moe(x, theirs, their_ids, weights, activation), tolerance, batches)


def _named(*formats: WeightFormat | None) -> str:
    return "".join(f", {form}" for form in dict.fromkeys(formats) if form)


def check_router(bench: Bench, shape: RouterShape) -> Iterator[Finding]:
    """Check routing on logits that are multiples of a small power of two, so both back ends agree on ties."""
    x, batches = bench.activations(BATCH_ROWS, shape.hidden_size).round(), bench.batches(shape.hidden_size)
    weight = bench.randn(shape.num_experts, shape.hidden_size).round() / (1 << shape.hidden_size.bit_length() // 2)
    bias = bench.randn(shape.num_experts, scale=0.1) if shape.has_bias else None
    logit_bias = bench.randn(shape.num_experts, scale=4).round() / 4 if shape.has_logit_bias else None
    scales = bench.randn(shape.num_experts) if shape.has_scales else None

    def route(backend: Ops, rows: Tensor) -> Tensor:
        router = backend.pack_linear(weight, torch.float32, logit_bias)
        ids, weights = backend.route(x[rows], router, bias, shape.routing, scales)
        return weights.new_zeros(len(ids), shape.num_experts + shape.routing.num_shared).scatter(1, ids.long(), weights)

    sizes, want = f"top {shape.routing.top_k} of {shape.num_experts}", route(bench.reference, batches[0])
    yield check("route", sizes, partial(route, bench.ops), want, FLOAT32_SUMS, batches)


def check_norm(bench: Bench, shape: NormShape) -> Iterator[Finding]:
    residual, hidden_states = bench.randn(BATCH_ROWS, shape.width), bench.activations(BATCH_ROWS, shape.width)
    weight, batches = bench.randn(shape.width), bench.batches(shape.width)

    def norm(backend: Ops, rows: Tensor) -> Tensor:
        return backend.rms_norm(residual[rows], weight, 1e-6, hidden_states[rows], 0.5)

    want = norm(bench.reference, batches[0])
    yield check("rms_norm", str(shape.width), partial(norm, bench.ops), want, bench.no_product, batches)

    def normalize(backend: Ops, rows: Tensor) -> Tensor:
        return backend.normalize(hidden_states[rows], weight, 1e-6)

    want = normalize(bench.reference, batches[0])
    yield check("normalize", str(shape.width), partial(normalize, bench.ops), want, bench.no_product, batches)


def check_all_reduce(bench: Bench, shape: AllReduceShape) -> Iterator[Finding]:
    """A step's size decides which of the two ops adds, so both must give the bits of `ordered_sum`."""
    ops, sizes, batches = bench.ops, f"{shape.ranks} ranks of {shape.width}", bench.batches(shape.ranks * shape.width)
    partials = (bench.randn(shape.ranks, BATCH_ROWS, shape.width) / 3).to(ops.activation_dtype)  # so that sums round
    residual, weight, total = bench.randn(BATCH_ROWS, shape.width), bench.randn(shape.width), ordered_sum(partials)

    def norm(hidden_states: Tensor, rows: Tensor) -> Tensor:
        return ops.rms_norm(residual[rows], weight, 1e-6, hidden_states.index_select(-2, rows), 0.5)

    def add(rows: Tensor) -> Tensor:
        return ops.sum_partials(partials.index_select(1, rows))

    yield check("sum_partials", sizes, add, total, EXACT, batches)
    yield check("rms_norm of partials", sizes, partial(norm, partials), norm(total, batches[0]), EXACT, batches)


def check_layer_norm(bench: Bench, shape: LayerNormShape) -> Iterator[Finding]:
    residual, hidden_states = bench.randn(BATCH_ROWS, shape.width), bench.activations(BATCH_ROWS, shape.width)
    layer, batches = LayerNorm(bench.randn(shape.width), bench.randn(shape.width), 1e-6), bench.batches(shape.width)

    def norm(backend: Ops, rows: Tensor) -> Tensor:
        return backend.vision.layer_norm(residual[rows], layer, hidden_states[rows])

    want = norm(bench.reference, batches[0])
    yield check("vision layer_norm", str(shape.width), partial(norm, bench.ops), want, bench.no_product, batches)


def check_affine(bench: Bench, shape: AffineShape) -> Iterator[Finding]:
    x, bias = bench.activations(BATCH_ROWS, shape.inputs), bench.randn(shape.outputs)
    weight, batches = bench.matrix(shape.outputs, shape.inputs), bench.batches(max(shape.outputs, shape.inputs))

    def affine(backend: Ops, rows: Tensor) -> Tensor:
        return backend.vision.affine(x[rows], Affine(packed[backend], bias), shape.gelu)

    packed = {backend: backend.pack_linear(weight, shape.dtype) for backend in (bench.ops, bench.reference)}
    sizes, want = f"{shape.outputs} x {shape.inputs}", affine(bench.reference, batches[0])
    yield check("vision affine", sizes, partial(affine, bench.ops), want, bench.one_product, batches)


def check_sampler(bench: Bench, shape: SamplerShape) -> Iterator[Finding]:
    vocab_size, batches = shape.vocab_size, bench.batches(4 * shape.vocab_size, _SAMPLED_ROWS)
    logits = torch.randn(_SAMPLED_ROWS, vocab_size, generator=bench.generator, device=bench.device) * 4
    counts, token_ids = bench.randn(2, vocab_size).abs().int(), logits.argmin(dim=1)
    table = np.stack(
        [settings_row(0.0), settings_row(top_k=20), settings_row(0.8, top_p=0.9), settings_row(min_p=0.05)]
    )
    table[:, columns.KEY], table[:, columns.NUM_LOGPROBS], table[:, columns.HISTORY_SLOT] = range(_SAMPLED_ROWS), 1, 1
    table[:, columns.REPETITION], table[:, columns.PRESENCE], table[:, columns.FREQUENCY] = 1.25, 0.5, 0.25

    def sample(kernels: SamplingKernels, device: torch.device, op: str, rows: Tensor) -> Tensor:
        own, settings = logits[rows].to(device), Settings.from_host(table[rows.tolist()], vocab_size, device)
        if op == "draw":
            return kernels.draw(own, settings)[0]
        if op == "penalize":
            return kernels.penalize(own, settings, counts.to(device))
        chosen, _, top = kernels.logprobs(own, settings, token_ids[rows].to(device), 1)
        return torch.cat([chosen[:, None], top], dim=1)

    for op, tolerance in (("draw", EXACT), ("penalize", FLOAT32_SUMS), ("logprobs", FLOAT32_SUMS)):
        want = sample(bench.reference.sampling, torch.device("cpu"), op, batches[0]).to(bench.device)
        yield check(
            op, str(vocab_size), partial(sample, bench.ops.sampling, bench.device, op), want, tolerance, batches
        )
