"""The ways in which checkpoints spell a format. Each file's `recognize` returns None for a module that is not its own.

Once it has recognized the codes, it refuses any other tensor of the module that is missing or does not fit them.
"""

from farspan.model_worker.loading.quantization.spellings import awq, fp8, gptq, int8, mxfp4, nvfp4, packed_int
from farspan.model_worker.loading.quantization.stored import Module, StoredMatrix

_SPELLINGS = (fp8, nvfp4, int8, mxfp4, packed_int, awq, gptq)  # MXFP4 takes the 4-bit floats that NVFP4 leaves


def recognize(module: Module) -> StoredMatrix | None:
    return next(filter(None, (spelling.recognize(module) for spelling in _SPELLINGS)), None)
