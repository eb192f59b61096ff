"""NVFP4, under compressed-tensors' names or ModelOpt's. Their scales for the whole tensor are reciprocals."""

from torch import Tensor

from farspan.kernels.formats.matrix import NVFP4
from farspan.kernels.specs import cdiv
from farspan.model_worker.loading.quantization.stored import Module, Part, StoredMatrix

_TENSOR_SCALES = {"weight_packed": "weight_global_scale", "weight": "weight_scale_2"}  # by the name of the codes


def recognize(module: Module) -> StoredMatrix | None:
    codes = module.first(*_TENSOR_SCALES)
    tensor_scale = module.first(_TENSOR_SCALES[codes], *_TENSOR_SCALES.values())
    if module.dtype(codes) != "U8" or not (module.header(tensor_scale) or module.dtype("weight_scale") == "F8_E4M3"):
        return None
    *stack, outputs, inputs = module.shape

    def for_each_row(stored: Tensor) -> Tensor:
        scale = stored.reciprocal() if tensor_scale == "weight_global_scale" else stored
        usable = stored.isfinite() & (stored >= 0)  # the reader refuses a NaN, and infinity's reciprocal would pass
        return scale.where(usable, float("nan")).reshape(*stack, 1, 1).expand(*stack, outputs, 1)

    return StoredMatrix(
        NVFP4,
        Part(module.expect(codes, ["U8"], (*stack, outputs, cdiv(inputs, 2)))),
        Part(module.expect("weight_scale", ["F8_E4M3"], (*stack, outputs, cdiv(inputs, NVFP4.group)))),
        row_scales=Part(module.expect(tensor_scale, ["F32"], (*stack,), (*stack, 1)), for_each_row),
    )
