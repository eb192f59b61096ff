"""E4M3 codes in `weight`, with a scale for the tensor, each row, or each block. MXFP8 is the case of E8M0 scales."""

from dataclasses import replace

from farspan.model_worker.loading.quantization.spellings.scales import find_grid, is_zero
from farspan.model_worker.loading.quantization.stored import Check, Module, Part, StoredMatrix


def recognize(module: Module) -> StoredMatrix | None:
    if module.dtype("weight") != "F8_E4M3":
        return None
    codes = Part(module.expect("weight", ["F8_E4M3"], module.shape))
    # Despite its name, `weight_scale_inv` multiplies the codes as the others do.
    scales = module.first(module.config.scale_name, "weight_scale_inv", "weight_scale", "scale")
    matrix = find_grid(module, scales, "e4m3").matrix(codes)
    if module.header("weight_zero_point"):
        zeros = Check(module.tensor("weight_zero_point"), is_zero, "is not zero, and FP8 codes have no zero point")
        return replace(matrix, checks=(zeros,))
    return matrix
