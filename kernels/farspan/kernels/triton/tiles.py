"""Tile sizes and pipeline depths, by chip and problem size.

A tile may change with the batch only where that cannot change a bit of the result. A product's sum runs along the
matrix instruction's depth in one order whatever the tile, but a sum along a row follows the tile's layout.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.triton.chip import Chip

_ROOMY_SHARED_MEMORY = 200 * 1024


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # tokens in a product; (token, head) pairs in attention
    columns: int  # weight rows in a product; keys in attention
    warps: int
    stages: int
    depth: int = 0  # input channels that a product reads at a time

    def options(self, chip: Chip) -> dict[str, Any]:
        """Launch options. Fusing a multiply with an add is left to the source, so it is the same in every kernel."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}
        if chip.is_amd:
            options["matrix_instr_nonkdim"] = 16  # one instruction for all tiles, so one order of summing
        return options


def _is_roomy(chip: Chip, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and chip.shared_memory_bytes >= _ROOMY_SHARED_MEMORY


def product_tile(chip: Chip, dtype: torch.dtype, tokens: int, out_features: int, gated: bool, stack: int = 1) -> Tile:
    """For `stack` matrices that each meet about `tokens` tokens. A gated tile reads `columns` rows twice."""
    if dtype.itemsize == 4:
        return Tile(16 if tokens <= 16 else 64, 64, warps=4, stages=2, depth=32)
    if not _is_roomy(chip, dtype):
        if tokens <= 64:
            return Tile(16 if tokens <= 16 else 64, 64, warps=4, stages=2, depth=64)
        return Tile(128, 64 if gated else 128, warps=4, stages=2, depth=64)
    if tokens <= 32:
        return Tile(16 if tokens <= 16 else 32, 64, warps=4, stages=4 if gated or stack > 1 else 6, depth=128)
    large = Tile(128, 128 if gated else 256, warps=8, stages=4, depth=64)
    if tokens > 64 and stack * -(-tokens // large.rows) * -(-out_features // large.columns) >= chip.num_sms:
        return large
    return Tile(64, 64, warps=4, stages=4, depth=64 if gated else 128)


def multiplies_codes(chip: Chip, dtype: torch.dtype) -> bool:
    """Whether MXFP8 products run on block-scaled instructions. Float32 activations are never quantized."""
    return chip.has_scaled_products and dtype.itemsize == 2


def mxfp8_tile(chip: Chip, dtype: torch.dtype, tokens: int, out_features: int, gated: bool, stack: int = 1) -> Tile:
    """As `product_tile`. Blackwell's block-scaled instruction needs 128 weight rows, and MI350's a depth of 128."""
    if not multiplies_codes(chip, dtype):
        return product_tile(chip, dtype, tokens, out_features, gated, stack)
    rows = 16 if tokens <= 16 else 64 if tokens <= 64 else 128
    if chip.is_amd:
        return Tile(rows, 64 if gated or rows < 128 else 128, warps=4, stages=2, depth=128)
    return Tile(rows, 128, warps=4, stages=4, depth=128)


def router_tile(chip: Chip, dtype: torch.dtype) -> Tile:
    return Tile(32, 64, warps=4, stages=3 if _is_roomy(chip, dtype) else 2, depth=64 if dtype.itemsize == 2 else 32)


def attention_tile(chip: Chip, dtype: torch.dtype, decode: bool) -> Tile:
    """Prefill and decode must agree on `columns`, and on the layout of a row."""
    if not _is_roomy(chip, dtype):
        return Tile(64, 32, warps=4, stages=2 if dtype.itemsize == 2 else 1)
    if chip.arch == "sm_90" and not decode:
        return Tile(128, 64, warps=8, stages=5)  # each warp holds 16 whole rows, as in the tile below
    return Tile(64, 64, warps=4, stages=5)


def scan_tile(chip: Chip, dtype: torch.dtype, rows: int) -> Tile:
    """For MSA's index scan, where a sequence has up to `rows` (token, head) pairs."""
    if not _is_roomy(chip, dtype):
        return Tile(64, 128, warps=4, stages=2 if dtype.itemsize == 2 else 1)
    if rows <= 64:
        return Tile(64, 128, warps=4, stages=5)
    return Tile(256, 128, warps=8, stages=5)


def block_tile(chip: Chip, dtype: torch.dtype) -> Tile:
    """For attention to one MSA block, the same in prefill and decode."""
    return Tile(64, 128, warps=4, stages=3 if _is_roomy(chip, dtype) else 1)


def rows_per_program(tensor: Tensor, on_gpu: int) -> int:
    """For kernels whose rows are independent. The interpreter pays by the program, so it takes many rows at once."""
    return 256 if tensor.is_cpu else on_gpu
