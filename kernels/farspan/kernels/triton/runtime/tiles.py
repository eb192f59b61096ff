"""Tile sizes and pipeline depths, by chip and problem size.

A tile may change with the batch only where that cannot change a bit of the result. A product's sum runs along K
in one order whatever the tile, but a sum along a row follows the tile's layout.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.specs import cdiv
from farspan.kernels.triton.runtime import methods
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.work import padded

_LARGE_TILE_SHARED_BYTES = 200 * 1024


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # tokens in a product; (token, head) pairs in attention
    columns: int  # weight rows in a product; keys in attention
    warps: int
    stages: int
    depth: int = 0  # a product's BLOCK_K, which kernels take as DEPTH
    wide: bool = False  # a product's form: see `gemm/product.py`

    def options(self, chip: Chip) -> dict[str, Any]:
        """Launch options. Automatic FMA fusion is off, so that every kernel rounds alike."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}
        if chip.is_amd:
            options["matrix_instr_nonkdim"] = 16  # one instruction for all tiles, so one order of summing
        return options


def _fits_large_tiles(chip: Chip, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and chip.shared_memory_bytes >= _LARGE_TILE_SHARED_BYTES


def product_tile(
    chip: Chip, dtype: torch.dtype, tokens: int, shape: tuple[int, int, int], gated: bool, form: WeightFormat | None
) -> Tile:
    """The tile for weights of `shape` (experts, out, in), with about `tokens` each. Gated, it reads 2 x `columns`."""
    if form:
        return _quantized_tile(chip, dtype, tokens, shape, gated, form)
    experts, out_features, in_features = shape
    if tokens > 64 and _fits_large_tiles(chip, dtype) and in_features % 8 == 0:  # TMA needs rows aligned to 16 bytes
        for weight_rows in (256, 128):
            columns = weight_rows // 2 if gated else weight_rows
            if 2 * experts * cdiv(tokens, 128) * cdiv(out_features, columns) >= chip.num_sms:
                return Tile(128, columns, warps=8, stages=4, depth=64, wide=True)
    return narrow_tile(chip, dtype, tokens, shape, gated)


def narrow_tile(chip: Chip, dtype: torch.dtype, tokens: int, shape: tuple[int, int, int], gated: bool) -> Tile:
    experts, out_features, _ = shape
    if dtype.itemsize == 4:
        return Tile(16 if tokens <= 16 else 64, 64, warps=4, stages=2, depth=32)
    if not _fits_large_tiles(chip, dtype):
        if tokens <= 64:
            return Tile(16 if tokens <= 16 else 64, 64, warps=4, stages=2, depth=64)
        return Tile(128, 64 if gated else 128, warps=4, stages=2, depth=64)
    if tokens <= 32:
        return Tile(16 if tokens <= 16 else 32, 64, warps=4, stages=4 if gated or experts > 1 else 6, depth=128)
    large = Tile(128, 128 if gated else 256, warps=8, stages=4, depth=64)
    if tokens > 64 and experts * cdiv(tokens, large.rows) * cdiv(out_features, large.columns) >= chip.num_sms:
        return large
    return Tile(64, 64, warps=4, stages=4 if gated else 6, depth=64)


def _quantized_tile(
    chip: Chip, dtype: torch.dtype, tokens: int, shape: tuple[int, int, int], gated: bool, form: WeightFormat
) -> Tile:
    if methods.is_block_scaled(chip, dtype, form):
        return _block_scaled_tile(chip, tokens, gated)
    tile = _expanding_tile(chip, dtype, tokens, shape, gated)
    if form.bits == 4 and tile.rows <= 32 and dtype.itemsize == 2:
        tile = replace(tile, depth=2 * tile.depth)  # decode reads as many bytes of a row at once as with 8 bits
    if span := methods.partial_sum_inputs(dtype, form):
        return _partial_sums_tile(tile, span, gated)
    return tile


def _partial_sums_tile(tile: Tile, span: int, gated: bool) -> Tile:
    """`tile`, made to fit. Every partial sum of a step has its own accumulator, in registers or tensor memory."""
    if span == 16:  # Triton 3.7 compiles products this short to an empty kernel on Blackwell, if given 8 warps
        tile = replace(tile, columns=64, warps=4)
    rows = min(tile.rows, 128 if tile.warps == 8 and not gated else 64)
    sums = 4 if rows <= 32 else 2
    return replace(tile, rows=rows, depth=min(max(tile.depth, span), sums * span, 128))


def _block_scaled_tile(chip: Chip, tokens: int, gated: bool) -> Tile:
    """Blackwell's block-scaled instruction needs 128 weight rows, and MI350's a K of 128."""
    rows = 16 if tokens <= 16 else 64 if tokens <= 64 else 128
    if chip.is_amd:
        return Tile(rows, 64 if gated or rows < 128 else 128, warps=4, stages=2, depth=128)
    return Tile(rows, 128, warps=4, stages=4, depth=128)


def _expanding_tile(chip: Chip, dtype: torch.dtype, tokens: int, shape: tuple[int, int, int], gated: bool) -> Tile:
    """The tile for dequantizing weights. That happens once per tile of tokens, so it is as tall as possible."""
    experts, out_features, _ = shape
    if not _fits_large_tiles(chip, dtype):
        return narrow_tile(chip, dtype, tokens, shape, gated)
    columns = 64 if gated else 128
    if tokens > 128 and 2 * experts * cdiv(tokens, 256) * cdiv(out_features, columns) >= chip.num_sms:
        return Tile(128, 128, warps=8, stages=3, depth=64) if gated else Tile(256, 128, warps=8, stages=3, depth=64)
    if experts * cdiv(out_features, columns) < chip.num_sms:
        columns = 64
    return Tile(min(64, padded(tokens, 16)), columns, warps=4, stages=3, depth=128)


def router_tile(chip: Chip, dtype: torch.dtype, tokens: int) -> Tile:
    if not _fits_large_tiles(chip, dtype):
        return Tile(32, 64, warps=4, stages=2, depth=64 if dtype.itemsize == 2 else 32)
    return Tile(32 if tokens <= 512 else 128, 64, warps=4, stages=3, depth=64)


def attention_tile(chip: Chip, dtype: torch.dtype, group_size: int, decode: bool, head_dim: int = 128) -> Tile:
    """The tile for dense attention. Prefill and decode must agree on `columns`, and on the layout of a row."""
    if head_dim > 128:
        return _wide_head_tile(chip, dtype, group_size, head_dim)
    if not _fits_large_tiles(chip, dtype):
        return _compact_tile(dtype, group_size, columns=32)
    if chip.arch == "sm_90" and not decode:
        return Tile(128, 64, warps=8, stages=5)  # each warp holds 16 whole rows, as in the tile below
    return Tile(64, 64, warps=4, stages=7)


def _wide_head_tile(chip: Chip, dtype: torch.dtype, group_size: int, head_dim: int) -> Tile:
    """The tile for heads of up to 256 or 512, whose queries and keys take most of the shared memory."""
    is_widest = head_dim > 256
    if _fits_large_tiles(chip, dtype):
        return Tile(64, 32, warps=4, stages=5) if is_widest else Tile(64, 64, warps=4, stages=3)
    if dtype.itemsize == 4:
        return _compact_tile(dtype, group_size, columns=16)
    return Tile(padded(group_size, 32) if is_widest else 64, 32, warps=4, stages=1)


def scan_tile(chip: Chip, dtype: torch.dtype, rows: int) -> Tile:
    """The tile for MSA's index scan, where a sequence has up to `rows` (token, head) pairs."""
    if not _fits_large_tiles(chip, dtype):
        return _compact_tile(dtype, 1, columns=128)
    if rows <= 64:
        return Tile(64, 128, warps=4, stages=3)
    return Tile(256, 128, warps=8, stages=5)


def block_tile(chip: Chip, dtype: torch.dtype, group_size: int) -> Tile:
    """The tile for attention to one MSA block, the same in prefill and decode."""
    if not _fits_large_tiles(chip, dtype):
        return replace(_compact_tile(dtype, group_size, columns=128), stages=1)
    return Tile(64, 128, warps=4, stages=2)


def _compact_tile(dtype: torch.dtype, least_rows: int, columns: int) -> Tile:
    if dtype.itemsize == 4:  # float32 products unroll into scalar code, and a tall tile takes a minute to compile
        return Tile(padded(least_rows, 16), columns, warps=8, stages=1)
    return Tile(64, columns, warps=4, stages=2)


def rows_per_program(tensor: Tensor, on_gpu: int) -> int:
    """Rows per program, for independent rows. The interpreter's cost is per program, so it takes many at once."""
    return 256 if tensor.is_cpu else on_gpu
