"""GPTQ: transposed, with consecutive inputs in each int32 word of `qweight`, and outputs in each of `qzeros`."""

from dataclasses import replace

from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.model_worker.loading.quantization.spellings.scales import find_grid, is_zero, unpacked
from farspan.model_worker.loading.quantization.stored import FLOAT_TYPES, Check, Module, Part, Shape, StoredMatrix

_ONES = {4: 0x11111111, 8: 0x01010101}


def recognize(module: Module) -> StoredMatrix | None:
    if module.header("qweight") is None or module.config.method != "gptq" or len(module.shape) != 2:
        return None
    outputs, inputs = module.shape
    widths: dict[Shape, int] = {(cdiv(inputs * bits, 32), outputs): bits for bits in (8, 4)}
    codes = Part(module.expect("qweight", ["I32"], *widths), Tensor.t)
    bits, scheme = widths[module.headers[codes.name].shape], module.config.scheme_of(module.name)
    has_zeros = scheme is None or scheme.format.has_zeros
    grid = find_grid(module, "scales", "int4" if bits == 4 else "int8", has_zeros, transposed=True)
    qzeros = module.expect("qzeros", ["I32"], (grid.shape[1], cdiv(outputs * bits, 32)))

    def zeros(words: Tensor) -> Tensor:
        # GPTQModel subtracts the offset from whole words, so a zero point of 0 has borrowed from its neighbour.
        return unpacked(words + module.config.zero_offset * _ONES[bits], bits).T[:outputs]

    def is_middle(words: Tensor) -> bool:
        # Some files hold the true zero although their config says otherwise.
        stored, middle = unpacked(words, bits)[:, :outputs], 1 << bits - 1
        return bool((stored == middle).all() or (stored == middle - 1).all())

    checks = grid.in_order("g_idx")
    checks += module.optional("bias", FLOAT_TYPES, (outputs,), is_zero, "is not zero, and the model has no such bias")
    if not has_zeros:
        checks += (Check(qzeros, is_middle, "is damaged, or not symmetric as the config's sym says"),)
    matrix = grid.matrix(codes, Part(qzeros, zeros) if has_zeros else None)
    return replace(matrix, checks=checks, word=(1, 32 // bits))
