"""Inputs and comparisons for testing any back end through `Ops`."""

import itertools

import torch

from farspan.kernels.formats.matrix import MXFP8, QuantizedMatrix
from farspan.kernels.formats.quantize import quantize
from farspan.kernels.interface import ExpertBiases
from farspan.kernels.specs import NO_PAGE, PAGE_SIZE, AttentionBatch, TokenPlacement

# Root-mean-square error relative to the expected values. The worst element may be ten times as far off.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def randn(ops, *shape, scale=1.0):
    """Activations that `ops.dtype` holds exactly, so that every back end sees the same numbers."""
    return (torch.randn(shape, device=ops.device) * scale).to(ops.dtype).to(ops.activation_dtype)


def assert_close(ops, got, want):
    assert got.shape == want.shape
    if want.numel():
        error, size = got.double() - want.double(), want.double().square().mean().sqrt()
        assert error.square().mean().sqrt() <= TOLERANCE[ops.dtype] * size
        assert (error.abs() <= 10 * TOLERANCE[ops.dtype] * (size + want.abs())).all()


def random_biases(ops, count, hidden_size, width):
    return ExpertBiases(*(torch.randn(count, size, device=ops.device) for size in (width, width, hidden_size)))


def random_experts(backends, count, hidden_size, width, biases=None):
    """The same weights, packed for each of `backends`."""
    stacks = [ops.new_experts(count, hidden_size, width, biases=biases) for ops in backends]
    for index in range(count):
        gate, up = randn(backends[0], 2, width, hidden_size, scale=2 * hidden_size**-0.5)
        down = randn(backends[0], hidden_size, width, scale=width**-0.5)
        for ops, stack in zip(backends, stacks, strict=True):
            ops.set_expert(stack, index, gate, up, down)
    return stacks


def random_mxfp8(rows, inputs, scale=1.0):
    """Neighbouring blocks have different scales, and one code in 16 is subnormal or nearly so."""
    values = torch.randn(rows, inputs) * scale
    matrix = quantize(values.where(torch.rand(rows, inputs) > 1 / 16, values * 2**-13), MXFP8)
    matrix.scales.sub_(torch.randint_like(matrix.scales, 3))
    return matrix


def random_mxfp8_experts(backends, count, hidden_size, width):
    stacks = [ops.new_experts(count, hidden_size, width, MXFP8, MXFP8) for ops in backends]
    for index in range(count):
        gate, up = (random_mxfp8(width, hidden_size, 3 * hidden_size**-0.5) for _ in range(2))
        down = random_mxfp8(hidden_size, width, 2 * width**-0.5)
        for ops, stack in zip(backends, stacks, strict=True):
            ops.set_expert(stack, index, gate, up, down)
    return stacks


def every_code(scales):
    """A row for each scale and code, holding that code in an otherwise zero block."""
    codes = torch.zeros(256, MXFP8.group, dtype=torch.uint8)
    codes[torch.arange(256), torch.arange(256) % MXFP8.group] = torch.arange(256, dtype=torch.uint8)
    scales = torch.tensor(scales, dtype=torch.uint8)
    return QuantizedMatrix(MXFP8, codes.repeat(len(scales), 1), scales.repeat_interleave(256)[:, None])


def assert_same(got, want):
    """Equal, with NaN in the same places."""
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False)


class PagedSequences:
    """Sequences written, unrotated, to shuffled pages of a cache that is otherwise full of NaN."""

    def __init__(self, ops, spec, projections, norms=None, sinks=None):
        self.ops, self.spec, self.norms, self.sinks = ops, spec, norms, sinks
        counts = [-(-len(rows) // PAGE_SIZE) for rows in projections]
        self.cache = ops.new_cache(spec, sum(counts) + 1)
        for pages in (self.cache.keys, self.cache.values, self.cache.index_keys):
            if pages is not None:
                pages.fill_(torch.nan) if pages.is_floating_point() else pages.fill_(-1)
        page_ids = (torch.randperm(sum(counts)) + 1).int().split(counts)
        wide = torch.nn.utils.rnn.pad_sequence([*page_ids, torch.zeros(max(counts) + 3).int()], batch_first=True)
        self.tables = wide[:-1].to(ops.device)
        self.queries, self.index_queries = zip(*map(self._write, projections, self.tables), strict=True)

    def _write(self, projected, table):
        position = torch.arange(len(projected), device=self.ops.device)
        slots = table[position // PAGE_SIZE].long() * PAGE_SIZE + position % PAGE_SIZE
        cos_sin = torch.zeros(len(projected), self.spec.rotary_dim, device=self.ops.device)
        cos_sin[:, : self.spec.rotary_dim // 2] = 1
        projected = projected.to(self.ops.activation_dtype)
        return self.ops.rope_and_cache(projected, self.spec, self.norms, TokenPlacement(slots, cos_sin), self.cache)

    def batch(self, runs, slack=0, stride=1, offset=0):
        """`runs` lists (sequence, first query, end). `slack` loosens the bound on lengths."""

        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.ops.device)

        lengths = [end - first for _, first, end in runs]
        ends = [end for _, _, end in runs]
        tables = self.tables[[sequence for sequence, _, _ in runs]][:, :-1]  # rows are not contiguous
        for table, (_, first, end) in zip(tables, runs, strict=True):
            table[: max(0, first + 1 - (self.spec.window or end)) // PAGE_SIZE] = NO_PAGE
        starts = ints([0, *itertools.accumulate(lengths)])
        tables = tables[:, offset::stride].contiguous() if stride > 1 else tables
        return AttentionBatch(starts, ints(ends), tables, max(lengths), max(ends) + slack, stride, offset)

    def attention(self, runs, slack=0):
        return self.ops.attention(_rows(self.queries, runs), self.spec, self.batch(runs, slack), self.cache, self.sinks)

    def select_blocks(self, runs, slack=0):
        return self.ops.select_blocks(_rows(self.index_queries, runs), self.spec, self.batch(runs, slack), self.cache)

    def sparse_attention(self, runs, blocks=None, slack=0):
        blocks = self.select_blocks(runs, slack) if blocks is None else blocks
        queries = _rows(self.queries, runs)
        return self.ops.sparse_attention(queries, blocks, self.spec, self.batch(runs, slack), self.cache)

    def partial_attention(self, runs, stride, blocks=None, slack=0):
        """The results of every offset, stacked."""
        queries, batches = _rows(self.queries, runs), (self.batch(runs, slack, stride, it) for it in range(stride))
        return torch.stack([self.ops.partial_attention(queries, self.spec, it, self.cache, blocks) for it in batches])

    def block_candidates(self, runs, stride, slack=0):
        """Likewise."""
        queries, batches = (
            _rows(self.index_queries, runs),
            (self.batch(runs, slack, stride, it) for it in range(stride)),
        )
        return torch.stack([self.ops.block_candidates(queries, self.spec, it, self.cache) for it in batches])


def _rows(per_sequence, runs):
    return torch.cat([per_sequence[sequence][first:end] for sequence, first, end in runs])


def random_projections(ops, spec, lengths):
    """Fused projections. Index channels are small integers, so block scores are exact and often tied."""
    projections = [randn(ops, length, sum(spec.projection_widths)) for length in lengths]
    for rows in projections:
        rows[:, sum(spec.projection_widths[:3]) :].round_()
    return projections
