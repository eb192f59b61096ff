"""Products in 16-bit block fixed point: their error, their range, and the sums that come nearest to overflowing."""

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.specs import AttentionSpec, IndexerSpec
from tests.support.kernels import PagedSequences, random_projections

ERROR = 4e-4  # rounding one operand to BF16 gives 1.7e-3
SPEC = AttentionSpec(16, 1, 64, 0, 64**-0.5)


@pytest.fixture(params=["avx2-int16", "avx512-int16"])
def ops(request):
    if request.param not in available_instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    torch.manual_seed(0)
    return CpuOps(torch.bfloat16, request.param)


def allowed_error(column_size):
    """Where float32 cannot hold a column's squares, its norm is bounded by its peak, which costs a bit or two."""
    return ERROR if 2.0**-50 < column_size < 2.0**50 else 2 * ERROR


def row_errors(got, want):
    return (got - want).norm(dim=1) / want.norm(dim=1)


def linear_errors(ops, x, weight):
    weight = weight.bfloat16()
    return row_errors(ops.linear(x, ops.pack_linear(weight)), x.double() @ weight.double().T)


def attention_errors(ops, queries, keys, values):
    """Against float64, for queries [tokens, heads, channels]."""
    (tokens, heads, size), keys, values = queries.shape, keys.bfloat16(), values.bfloat16()
    spec = AttentionSpec(heads, 1, size, 0, size**-0.5)
    assert ops.page_format(spec).keys.pack_b
    got = PagedSequences(ops, spec, [torch.cat([queries.flatten(1), keys, values], dim=1)]).attention([(0, 0, tokens)])
    scores = queries.double() @ keys.double().T * spec.scale
    scores.masked_fill_(torch.arange(tokens) > torch.arange(tokens)[:, None, None], -torch.inf)
    return row_errors(got, (scores.softmax(dim=2) @ values.double()).flatten(1))


@pytest.mark.parametrize(
    ("row_size", "weight_size"), [(1, 1), (1e-30, 1), (1e30, 1), (1, 1e-30), (1, 1e30), (1e30, 1e-30), (1e-14, 1e-15)]
)
@pytest.mark.parametrize("outliers", [1, 1000])
def test_linear_keeps_its_precision_at_any_size(ops, row_size, weight_size, outliers):
    x, weight = torch.randn(7, 1283) * row_size, torch.randn(200, 1283) * weight_size
    x[:, 5::300] *= outliers
    assert linear_errors(ops, x, weight).max() < allowed_error(weight_size)


def test_each_block_has_scales_of_its_own(ops):
    sizes = torch.tensor([1e-8, 1e8, 1, 1e-4, 1e4]).repeat_interleave(256)
    assert linear_errors(ops, torch.randn(7, 1280) * sizes, torch.randn(200, 1280) / sizes).max() < ERROR


@pytest.mark.parametrize("size", [1, 2.0**-60, 2.0**60])
@pytest.mark.parametrize("used", [1, 2, 3, 4, 5, 64, 255, 256])
def test_rows_parallel_to_the_weights_do_not_overflow(ops, used, size):
    """Every BF16 mantissa, so that some column's norm is just below its limit."""
    direction = torch.randn(256).sign() * (torch.arange(256) < used)
    weight = torch.arange(128, 256)[:, None] * direction * size
    assert linear_errors(ops, torch.stack([direction, -direction]), weight).max() < ERROR


def test_zero_and_subnormal_blocks_give_zero_or_nearly(ops):
    x, weight = torch.randn(3, 300), torch.randn(20, 300)
    x[0], x[1], weight[0], weight[1] = 0, 1e-42, 0, 1e-39
    got = ops.linear(x, ops.pack_linear(weight))
    assert not got[0].any() and not got[:, 0].any()
    assert got[1].abs().max() < 1e-36 and got[:, 1].abs().max() < 1e-36


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_or_column(ops, bad):
    x, weight = torch.randn(7, 600), torch.randn(40, 600)
    x[2, 599], weight[17, 256], weight[30, 1] = bad, bad, bad
    spoiled = torch.zeros(7, 40, dtype=torch.bool)
    spoiled[2], spoiled[:, [17, 30]] = True, True
    assert torch.equal(~ops.linear(x, ops.pack_linear(weight)).isfinite(), spoiled)


def test_rounded_weights_are_not_taken_for_embeddings(ops):
    with pytest.raises(ValueError, match="explicit dtype"):
        ops.embed(torch.tensor([0]), ops.pack_linear(torch.ones(4, 8)))


@pytest.mark.parametrize(
    ("head_dim", "query_size", "key_size", "value_size"),
    [(16, 1, 1, 1), (272, 1, 1, 1), (64, 0, 1, 1), (64, 3, 1, 1), (64, 1e-25, 1e25, 1e30), (64, 1e25, 1e-25, 1e-25)],
)
def test_attention_keeps_its_precision_at_any_size(ops, head_dim, query_size, key_size, value_size):
    queries, (keys, values) = torch.randn(300, 13, head_dim), torch.randn(2, 300, head_dim)
    values *= torch.randn(300, 1).exp()
    errors = attention_errors(ops, queries * query_size, keys * key_size, values * value_size)
    assert errors.max() < allowed_error(key_size)


def test_equal_weights_on_the_largest_levels_do_not_overflow(ops):
    values = torch.tensor([255.0, -255.0]).repeat(260, 32)
    assert attention_errors(ops, torch.zeros(260, 16, 64), torch.randn(260, 64), values).max() < ERROR


@pytest.mark.parametrize("later", [1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("channel", [-70, -3], ids=["key", "value"])
def test_a_token_changes_no_bit_before_it_and_a_bad_one_spoils_those_after(ops, later, channel):
    [projected] = random_projections(ops, SPEC, [140])
    clean = PagedSequences(ops, SPEC, [projected]).attention([(0, 0, 140)])
    projected[133, channel] = later  # it shares its words in the values with token 132
    got = PagedSequences(ops, SPEC, [projected]).attention([(0, 0, 140)])
    assert torch.equal(got[:133], clean[:133])
    assert (got[133:].isfinite().all(dim=1) == (later == 1e30)).all()


@pytest.mark.slow
def test_float32_and_block_selection_are_not_rounded(ops):
    x, weight, plain = torch.randn(7, 300), torch.randn(20, 300), CpuOps(torch.bfloat16, "avx2")
    want = plain.linear(x, plain.pack_linear(weight, torch.float32))
    for backend, dtype in ((ops, torch.float32), (CpuOps(torch.float32, ops.isa.name), None)):
        assert torch.equal(backend.linear(x, backend.pack_linear(weight, dtype)), want)

    spec = AttentionSpec(16, 1, 16, 0, 0.25, IndexerSpec(32, 3))
    projected = torch.randn(1500, sum(spec.projection_widths))
    projected[:, -32:] = 1  # keys so alike that any rounding would change their order
    projected[:, -1] += torch.randint(2, (1500,)) * (torch.arange(1500) // 128) / 128
    projected[:, -33] *= 1e-3
    got, want = (
        PagedSequences(backend, spec, [projected]).select_blocks([(0, 1200, 1500)]) for backend in (ops, plain)
    )
    assert torch.equal(got, want)
