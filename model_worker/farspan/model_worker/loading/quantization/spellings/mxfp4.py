"""MXFP4, under the names of compressed-tensors, Quark, DeepSeek or gpt-oss."""

from farspan.kernels.formats.matrix import MXFP4
from farspan.kernels.specs import cdiv
from farspan.model_worker.loading.quantization.spellings.scales import E8M0_TYPES
from farspan.model_worker.loading.quantization.stored import Module, Part, StoredMatrix, as_bytes

_BYTES = ("U8", "I8")


def recognize(module: Module) -> StoredMatrix | None:
    suffix = module.first("weight_packed", "weight", "_blocks")
    if module.dtype(suffix) not in _BYTES:
        return None
    *rows, inputs = module.shape
    groups = (*rows, cdiv(inputs, MXFP4.group))
    if suffix == "_blocks":
        codes = Part(module.expect(suffix, _BYTES, (*groups, MXFP4.group // 2)), lambda it: as_bytes(it).flatten(-2))
        scales = "_scales"
    else:
        codes = Part(module.expect(suffix, _BYTES, (*rows, cdiv(inputs, 2))))
        scales = module.first("weight_scale", "scale", "weight_scale_inv")
    return StoredMatrix(MXFP4, codes, Part(module.expect(scales, E8M0_TYPES, groups)))
