"""The towers' ops on a GPU. Tiles depend on the layer and not on the input, so one warm-up compiles them all."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats.row_major import matrix_of
from farspan.kernels.interface.vision import Affine, Gelu, LayerNorm
from farspan.kernels.specs import cdiv
from farspan.kernels.triton.gemm.tile import product_tile, tile_coordinates
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.work import padded
from farspan.kernels.triton.vision.attention import attention

_USUAL_ROWS = 4096


@triton.jit(do_not_specialize=["num_rows"])
def _affine_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tile, column_tile = tile_coordinates(tl.program_id(0), tl.cdiv(num_rows, ROWS), tl.cdiv(N, COLUMNS))
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    x_rows = x + tl.minimum(row, num_rows - 1) * K
    total, _ = product_tile(x_rows, weights, column, channels=K, N=N, K=K, DEPTH=DEPTH, GATE=None)
    total += tl.load(bias + column, column < N)[:, None]
    if GELU == "erf":
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    elif GELU == "tanh":  # (1 + tanh u) / 2 is the logistic function of 2u
        total *= tl.sigmoid(1.5957691216057308 * total * (1.0 + 0.044715 * total * total))
    inside = (row < num_rows)[None, :] & (column < N)[:, None]
    tl.store(out + row[None, :] * N + column[:, None], total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _layer_norm_kernel(
    residual: tl.tensor,
    hidden_states: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, inside = row * WIDTH + column, (row < num_rows) & (column < WIDTH)
    x = tl.load(residual + place, inside, 0.0)
    if hidden_states is not None:
        x += tl.load(hidden_states + place, inside, 0.0).to(tl.float32)
        tl.store(residual + place, x, inside)
    centred = tl.where(inside, x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)[:, None]
    normed = normed * tl.load(weight + column, column < WIDTH) + tl.load(bias + column, column < WIDTH)
    tl.store(out + place, normed.to(out.dtype.element_ty), inside)


class TritonVision:
    def __init__(self, chip: Chip, dtype: torch.dtype) -> None:
        self._chip = chip
        self._dtype = dtype

    def affine(
        self, x: Tensor, layer: Affine, gelu: Gelu | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        weight = matrix_of(layer.weight)
        assert isinstance(weight, Tensor)
        columns, depth = weight.shape
        if weight.dtype == x.dtype:
            tile = tiles.narrow_tile(self._chip, x.dtype, _USUAL_ROWS, (1, columns, x.shape[1]), gated=False)
        else:
            tile = tiles.router_tile(self._chip, x.dtype, _USUAL_ROWS)
        out = x.new_empty(len(x), columns, dtype=out_dtype)
        _affine_kernel[(cdiv(len(x), tile.rows) * cdiv(columns, tile.columns),)](
            x, weight, layer.bias, out, len(x), N=columns, K=depth, GELU=gelu.value if gelu else "none",
            ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, **tile.options(self._chip),
        )  # fmt: skip
        return out

    def layer_norm(
        self,
        residual: Tensor,
        norm: LayerNorm,
        hidden_states: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        num_rows, width = residual.shape
        out = torch.empty_like(residual, dtype=out_dtype or self._dtype)
        rows = tiles.rows_per_program(residual, max(1, 1024 // padded(width)))
        _layer_norm_kernel[(cdiv(num_rows, rows),)](
            residual, hidden_states, norm.weight, norm.bias, out, float(norm.eps), num_rows,
            WIDTH=width, ROWS=rows, COLUMNS=padded(width), enable_fp_fusion=False,
        )  # fmt: skip
        return out

    def attention(self, projected: Tensor, num_heads: int, cos_sin: Tensor | None = None) -> Tensor:
        return attention(self._chip, projected, num_heads, cos_sin)
