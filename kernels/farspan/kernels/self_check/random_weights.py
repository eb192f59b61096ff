"""Random matrices in any format."""

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import SCALE_DTYPES, QuantizedMatrix, WeightFormat
from farspan.kernels.specs import FP8

_CODE_DEVIATIONS = {"e4m3": 64.0, "e2m1": 3.0, "int8": 74.0, "int4": 4.6}


def random_matrix(form: WeightFormat, outputs: int, inputs: int, generator: torch.Generator) -> QuantizedMatrix:
    """A matrix that keeps activations near unit size. Neighbouring scales differ, so that a misplaced one shows."""
    matrix, size = QuantizedMatrix.empty(form, (outputs, inputs), generator.device), inputs**-0.5
    size /= _CODE_DEVIATIONS[form.code]

    def around(mean: float, like: Tensor) -> Tensor:
        return mean * torch.empty_like(like, dtype=torch.float32).uniform_(-1.5, 1, generator=generator).exp2_()

    matrix.codes.random_(generator=generator)
    if form.code == "e4m3":
        values = torch.empty_like(matrix.codes, dtype=torch.float32).normal_(0, 64, generator=generator)
        matrix.codes.copy_(values.clamp_(-448, 448).to(FP8).view(torch.uint8))
    if matrix.row_scales is not None:
        matrix.row_scales.copy_(around(size / (32 if form.group else 1), matrix.row_scales))
        size = 32.0
    if matrix.zeros is not None:
        matrix.zeros.random_(1 << form.bits, generator=generator)
    if matrix.scales is not None:
        scales = around(size, matrix.scales)
        if form.is_integer and form.rounds_activations:  # quantizing at load gives scales of both signs
            scales[:, 1::3] *= -1
        if form.scale == "e8m0":
            scales = scales.log2().round() + 127
        stored = scales.to(FP8).view(torch.uint8) if form.scale == "e4m3" else scales.to(SCALE_DTYPES[form.scale])
        matrix.scales.copy_(stored)
    return matrix
