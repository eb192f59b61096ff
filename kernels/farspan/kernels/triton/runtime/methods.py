"""How each format of weights is multiplied. It never depends on the batch, since the methods round differently."""

import math

import torch

from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.triton.runtime.chip import Chip

_LONGEST_PARTIAL_SUM = 128


def is_block_scaled(chip: Chip, dtype: torch.dtype, form: WeightFormat) -> bool:
    """Whether products run on block-scaled instructions, with MXFP8 activations. Float32 ones are never quantized.

    That is MXFP8 and MXFP4. Blackwell's instruction for NVFP4 takes only 4-bit activations.
    """
    is_mx = not form.is_integer and form.group == 32 and form.scale == "e8m0"
    return is_mx and chip.has_scaled_products and dtype.itemsize == 2


def partial_sum_inputs(dtype: torch.dtype, form: WeightFormat) -> int:
    """The inputs in each partial sum that is scaled by itself, or 0 if `dtype` holds a code times its scale."""
    fits = form.scale == "e8m0" or (form.code, form.scale) == ("e2m1", "e4m3") or dtype == torch.float32
    return 0 if fits or not form.group else math.gcd(form.group, _LONGEST_PARTIAL_SUM)


def describe(chip: Chip, dtype: torch.dtype, form: WeightFormat) -> str:
    if is_block_scaled(chip, dtype, form):
        return "block-scaled matrix instructions, with activations quantized to MXFP8"
    expanded = f"weight-only, expanded to {str(dtype).removeprefix('torch.')} inside the products"
    return f"{expanded}, with partial sums scaled in float32" if partial_sum_inputs(dtype, form) else expanded
