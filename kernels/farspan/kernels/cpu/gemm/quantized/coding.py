"""How quantized weights lie in panels, and the vector code that reads them.

A panel is 16 columns wide, and a run of groups along K. A group is each column's scale, each column's zero if the
format has them, and then steps. A step has a 32-bit word of codes for each column, which becomes one or more *operands*
of a multiply instruction. The codes are ordered within the word so that an operand is one shift and one mask away.

Each column also has a float32 scale outside the panel. It holds the format's row scale and `Coding.unit`, and is NaN if
any of the column's codes or scales is not finite, so that nothing here has to look for those.
"""

from dataclasses import dataclass
from typing import Literal

from llvmlite import ir

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.gemm.description import Layout
from farspan.kernels.cpu.runtime.emitter import I8, I16, I32, Emitter, Value
from farspan.kernels.formats.matrix import ALIGNMENT, E2M1_VALUES, SCALE_DTYPES, Code, Scale

WIDTH = 16
STEP_BYTES = 4 * WIDTH
MAX_GROUP = 256

Operand = Literal["float32", "bfloat16", "int16", "int8"]
OPERAND_BYTES: dict[Operand, int] = {"float32": 4, "bfloat16": 2, "int16": 2, "int8": 1}

_DOUBLED_E2M1 = [int(2 * sign * value) for sign in (1, -1) for value in E2M1_VALUES]
_INTEGER_BIAS = 0x4B000000  # the float 2 ** 23, whose low bits count in ones


@dataclass(frozen=True, slots=True)
class Coding:
    """A `WeightFormat` as panels hold it, and the type in which it is multiplied."""

    code: Code
    operand: Operand
    group: int = ALIGNMENT  # it divides `MAX_GROUP`
    scale: Scale | None = None
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.code in ("e2m1", "int4") else 8

    @property
    def scale_bytes(self) -> int:
        return SCALE_DTYPES[self.scale].itemsize if self.scale else 0

    @property
    def header_bytes(self) -> int:
        """Of a panel's group, like `group_bytes`."""
        return WIDTH * (self.scale_bytes + self.has_zeros)

    @property
    def group_bytes(self) -> int:
        return self.header_bytes + WIDTH * self.group * self.bits // 8

    @property
    def layout(self) -> Layout:
        return Layout(0, self.group, self.group, self.group_bytes // WIDTH)

    @property
    def operand_k(self) -> int:
        """The inputs in a lane of an operand. BF16 operands are made from two float32 ones."""
        return 1 if self.operand == "bfloat16" else 4 // OPERAND_BYTES[self.operand]

    @property
    def step_operands(self) -> int:
        return 32 // self.bits // self.operand_k

    @property
    def zero(self) -> int:
        """The unsigned code that stands for 0, unless the format has zeros."""
        return max(_DOUBLED_E2M1) if self.code == "e2m1" else 1 << self.bits - 1

    @property
    def unit(self) -> float:
        """The factor that `read_operand` and `read_scales` leave out between them."""
        shifts = [fp8.WIDENED_SHIFT for kind in (self.code, self.scale) if kind == "e4m3"]
        return 2.0 ** (sum(shifts) - (self.code == "e2m1"))


def write_step(e: Emitter, coding: Coding, step: Value, column: int, words: Value) -> None:
    """Store a vector of columns, whose `words` have their codes in a checkpoint's order."""
    if coding.code == "e4m3":  # as two rows of pairs, which `fp8.widen` reads
        for half in range(2):
            pairs = (words >> 16 * half).converted(ir.VectorType(I16, e.isa.lanes))
            e.store(step + 2 * (half * WIDTH + column), pairs)
        return
    ordered = words.like(0)
    for index in range(32 // coding.bits):
        operand, place = divmod(index, coding.operand_k)
        code = (words >> index * coding.bits) & (1 << coding.bits) - 1
        ordered |= code << place * 32 // coding.operand_k + operand * coding.bits
    e.store(step + 4 * column, ordered)


def read_scales(e: Emitter, coding: Coding, group: Value, column: Value | int) -> Value:
    """The scales of a vector of columns, as floats."""
    if coding.scale is None:
        return e.constant(1.0)
    kind = ir.VectorType(ir.IntType(8 * coding.scale_bytes), e.isa.lanes)
    bits = e.load(group + column * coding.scale_bytes, kind)
    if coding.scale == "e8m0":
        return (bits.widened(e.words) << 23).at_least(1 << 22).bits_as(e.floats)  # 0 stands for a subnormal number
    if coding.scale == "e4m3":
        return _from_float16(e, (bits.widened(ir.VectorType(I16, e.isa.lanes)) << 8).signed_shift(1) & ~0x4000)
    if coding.scale == "float16":
        return _from_float16(e, bits)
    return (bits if coding.scale == "float32" else bits.widened(e.words) << 16).bits_as(e.floats)


def read_zeros(e: Emitter, coding: Coding, group: Value, column: Value | int) -> Value:
    """The zeros of a vector of columns, in the form that `read_operand` subtracts."""
    zeros = e.constant(coding.zero, e.words)
    if coding.has_zeros:
        place = group + WIDTH * coding.scale_bytes + column
        zeros = e.load(place, ir.VectorType(I8, e.isa.lanes)).widened(e.words)
    return zeros | _INTEGER_BIAS if coding.operand_k == 1 else zeros | zeros << 16


def read_operand(e: Emitter, coding: Coding, steps: Value, column: Value | int, index: int, zeros: Value) -> Value:
    """The unscaled operand at `index` from `steps`, for a vector of columns. int8 operands still include the zero."""
    step, part = steps + index // coding.step_operands * STEP_BYTES, index % coding.step_operands
    if coding.code == "e4m3":
        return fp8.widen(e, step + part // 2 * 2 * WIDTH + column * 2, e.isa.lanes, part % 2 == 1, with_nan=False)[0]
    words, shorts = e.load(step + column * 4, e.words), ir.VectorType(I16, 2 * e.isa.lanes)
    if coding.code == "e2m1":
        return _e2m1_operand(e, coding, words, part)
    mask = sum((1 << coding.bits) - 1 << shift for shift in range(0, 32, 32 // coding.operand_k))
    codes = (words >> part * coding.bits) & mask
    if coding.operand_k == 1:
        return (codes | _INTEGER_BIAS).bits_as(e.floats) - zeros.bits_as(e.floats)
    return codes if coding.operand == "int8" else (codes.bits_as(shorts) - zeros.bits_as(shorts)).bits_as(e.words)


def _e2m1_operand(e: Emitter, coding: Coding, words: Value, part: int) -> Value:
    """Twice the codes' values, which are integers."""
    if coding.operand_k == 1 and "avx512f" in e.isa.features:
        table = Value(e.builder, e.floats([float(value) for value in _DOUBLED_E2M1]))
        return e.call("llvm.x86.avx512.permvar.sf.512", e.floats, table, words >> 4 * part)
    codes, byte = (words >> part % 2 * 4) & 0x0F0F0F0F, part // 2
    values = _doubled_e2m1(e, codes, coding.zero if coding.operand == "int8" else 0)
    if coding.operand == "int8":
        return values.bits_as(e.words)
    if coding.operand == "int16":
        return (values.bits_as(ir.VectorType(I16, 2 * e.isa.lanes)) << 8 - 8 * byte).signed_shift(8).bits_as(e.words)
    return (values.bits_as(e.words) << 24 - 8 * byte).signed_shift(24).converted(e.floats)


def _doubled_e2m1(e: Emitter, words: Value, offset: int) -> Value:
    """For each byte's code, twice its value plus `offset`."""
    octets = ir.VectorType(I8, e.vector_bytes)
    codes = words.bits_as(octets)
    lookups = {
        "avx512bw": "llvm.x86.avx512.pshuf.b.512",
        "avx2": "llvm.x86.avx2.pshuf.b",
        "neon": "llvm.aarch64.neon.tbl1.v16i8",
    }
    for feature in lookups.keys() & e.isa.features:
        table = Value(e.builder, octets([value + offset for value in _DOUBLED_E2M1] * (e.vector_bytes // 16)))
        return e.call(lookups[feature], octets, table, codes)
    size = codes & 7
    size += (size - 4).at_least(0) + ((size - 6).at_least(0) << 1)
    return size.masked_fill(codes.compare(">", 7), size.like(0) - size) + offset


def _from_float16(e: Emitter, bits: Value) -> Value:
    """Finite values only."""
    if e.isa.half_floats:
        return bits.bits_as(ir.VectorType(ir.HalfType(), e.isa.lanes)).converted(e.floats)
    return ((bits.widened(ir.VectorType(I32, e.isa.lanes)) << 16).signed_shift(3) & ~0x70000000).bits_as(
        e.floats
    ) * 2.0**112
