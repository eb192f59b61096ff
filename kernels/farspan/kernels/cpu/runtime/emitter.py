"""A thin layer over llvmlite's IR builder, in which vector routines read as arithmetic."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from farspan.kernels.cpu.runtime import compiler
from farspan.kernels.cpu.runtime.isa import InstructionSet

I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = I8.as_pointer()

# 2 ** x on [-0.5, 0.5], highest power first: Taylor's series, whose error at this degree is below one rounding.
_EXP2_COEFFICIENTS = [0.6931471805599453**n / factorial for n, factorial in enumerate([1, 1, 2, 6, 24, 120, 720])][::-1]
_COARSE_EXP2_COEFFICIENTS = [0.009582853, 0.055906426, 0.240240986, 0.693124193, 1.0]  # a minimax fit, within 3e-6
EXP2_FLOOR, _EXP2_CEILING = -100.0, 126.0  # below the floor the result is 0, well clear of slow subnormal values
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


@dataclass(frozen=True, slots=True)
class Value:
    """A scalar, vector or byte pointer. Python numbers on the right of an operator take its type."""

    builder: Any
    raw: Any

    def like(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return other
        kind = I64 if self.raw.type == POINTER else self.raw.type
        return Value(self.builder, kind([other] * kind.count if isinstance(kind, ir.VectorType) else other))

    def _binary(self, other: "Value | float", on_integers: str, on_floats: str = "") -> "Value":
        is_float = getattr(self.raw.type, "element", self.raw.type) in (F32, F64)
        operation = getattr(self.builder, on_floats if is_float else on_integers)
        return Value(self.builder, operation(self.raw, self.like(other).raw))

    def __add__(self, other: "Value | float") -> "Value":
        if self.raw.type == POINTER:
            return Value(self.builder, self.builder.gep(self.raw, [self.like(other).raw]))
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary(other, "sub", "fsub")

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary(other, "udiv", "fdiv")

    def __and__(self, other: "Value | int") -> "Value":
        return self._binary(other, "and_")

    def __or__(self, other: "Value | int") -> "Value":
        return self._binary(other, "or_")

    def __lshift__(self, other: int) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: int) -> "Value":
        return self._binary(other, "lshr")

    def signed_shift(self, bits: int) -> "Value":
        """An arithmetic shift to the right."""
        return self._binary(bits, "ashr")

    def compare(self, operator: str, other: "Value | float") -> "Value":
        """A signed or ordered comparison: false if either side is NaN."""
        is_integer = isinstance(getattr(self.raw.type, "element", self.raw.type), ir.IntType)
        comparison = self.builder.icmp_signed if is_integer else self.builder.fcmp_ordered
        return Value(self.builder, comparison(operator, self.raw, self.like(other).raw))

    def masked_fill(self, condition: "Value", other: "Value | float") -> "Value":
        """LLVM's select: `other` where `condition` holds, and `self` elsewhere."""
        return Value(self.builder, self.builder.select(condition.raw, self.like(other).raw, self.raw))

    def at_least(self, other: "Value | float") -> "Value":
        """The larger of the two, or `self` if either is NaN."""
        return self.masked_fill(self.compare("<", other), other)

    def at_most(self, other: "Value | float") -> "Value":
        return self.masked_fill(self.compare(">", other), other)

    def bits_as(self, kind: Any) -> "Value":
        return Value(self.builder, self.builder.bitcast(self.raw, kind))

    def widened(self, kind: Any) -> "Value":
        """Unsigned integers as wider ones."""
        return Value(self.builder, self.builder.zext(self.raw, kind))

    def converted(self, kind: Any) -> "Value":
        """Floats as wider or narrower floats, and signed integers as floats or as narrower integers."""
        source, target = (getattr(it, "element", it) for it in (self.raw.type, kind))
        if isinstance(source, ir.IntType):
            operation = "trunc" if isinstance(target, ir.IntType) else "sitofp"
        else:
            operation = "fptrunc" if source == F64 else "fpext"
        return Value(self.builder, getattr(self.builder, operation)(self.raw, kind))


class Variable:
    """A value that changes in a loop or a branch. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder, self._slot = initial.builder, cgutils.alloca_once_value(initial.builder, initial.raw)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Emitter:
    """The builder of one routine, which returns nothing. Numba code calls routines through `intrinsics.invoke`."""

    def __init__(self, module: Any, name: str, isa: InstructionSet) -> None:
        self.isa, self.vector_bytes = isa, 4 * isa.lanes
        self.floats, self.words = ir.VectorType(F32, isa.lanes), ir.VectorType(I32, isa.lanes)
        self._module, self._name = module, name

    def parameters(self, *kinds: Any) -> list[Value]:
        """Start the routine. Parameters are `POINTER`, `I64`, `F64` or `F32`, which callers pass as a double too."""
        signature = ir.FunctionType(ir.VoidType(), [F64 if kind == F32 else kind for kind in kinds])
        function = ir.Function(self._module, signature, self._name)
        function.attributes.add("nounwind")
        self.builder = b = ir.IRBuilder(function.append_basic_block())
        pairs = zip(kinds, function.args, strict=True)
        return [Value(b, b.fptrunc(arg, F32) if kind == F32 else arg) for kind, arg in pairs]

    def constant(self, number: float, kind: Any = None) -> Value:
        """A float vector unless `kind` says otherwise."""
        return Value(self.builder, ir.Constant(kind or self.floats, ir.Undefined)).like(number)

    def load(self, pointer: Value, kind: Any = None) -> Value:
        return Value(self.builder, self.builder.load(pointer.bits_as((kind or self.floats).as_pointer()).raw, align=2))

    def store(self, pointer: Value, value: Value) -> None:
        self.builder.store(value.raw, pointer.bits_as(value.raw.type.as_pointer()).raw, align=2)

    def stack(self, size: int) -> Value:
        """A pointer to `size` bytes that stay in memory, for values that must not take up registers."""
        slot = cgutils.alloca_once(self.builder, POINTER.pointee, size=size)
        slot.align = self.vector_bytes
        return self.opaque(Value(self.builder, slot))

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        """Prefetch into the cache of that level."""
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, *(self.constant(n, I32) for n in (0, 4 - level, 1)))

    def fence(self) -> None:
        """Stop the compiler from moving or merging memory accesses across this point. It costs no instruction."""
        self.builder.fence("seq_cst", "singlethread")

    def opaque(self, value: Value) -> Value:
        """`value` in a register of its own: the compiler can no longer derive it from others inside a loop."""
        signature = ir.FunctionType(value.raw.type, [value.raw.type])
        return Value(self.builder, self.builder.asm(signature, "", "=r,0", [value.raw], side_effect=False))

    def pinned(self, vector: Value) -> Value:
        """An x86 `vector`, computed by this point: the compiler keeps the order of those that are pinned."""
        signature = ir.FunctionType(vector.raw.type, [vector.raw.type])
        return Value(self.builder, self.builder.asm(signature, "", "=v,0", [vector.raw], side_effect=True))

    def assemble(self, instruction: str, total: Value, a: Value, b: Value) -> Value:
        """Inline assembly for an x86 instruction that accumulates into `total`, which LLVM might split in two."""
        signature = ir.FunctionType(total.raw.type, [total.raw.type, a.raw.type, b.raw.type])
        text, operands = f"{instruction} $3, $2, $0", [total.raw, a.raw, b.raw]
        return Value(self.builder, self.builder.asm(signature, text, "=v,0,v,v", operands, side_effect=True))

    def call(self, name: str, result: Any, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.raw.type for arg in args])
        function = cgutils.get_or_insert_function(self._module, signature, name)
        return Value(self.builder, self.builder.call(function, [arg.raw for arg in args]))

    def loop(self, count: Value) -> Iterator[Value]:
        """`for index in loop(count)` emits its body once, inside a loop that runs `count` times."""
        with cgutils.for_range(self.builder, count.raw) as loop:
            yield Value(self.builder, loop.index)

    def vectors(self, floats: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over `count` floats a vector at a time, with its first index. The last is padded with zeros."""
        lanes = self.isa.lanes
        for vector in self.loop(count / lanes):
            yield vector * lanes, self.load(floats + vector * self.vector_bytes)
        first = count / lanes * lanes
        with self.when(first.compare("<", count)):
            last = Variable(self.constant(0.0))
            for lane in self.loop(count - first):
                value = self.load(floats + (first + lane) * 4, F32)
                last.value = Value(self.builder, self.builder.insert_element(last.value.raw, value.raw, lane.raw))
            yield first, last.value

    def when(self, condition: Value) -> Any:
        """A context whose code runs only if `condition` holds."""
        return self.builder.if_then(condition.raw)

    def shuffle(self, vector: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Select `lanes` of `vector`. The lanes of `second` are numbered after its own."""
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(vector.raw, (second or vector).raw, order))

    def broadcast(self, scalar: Value, lanes: int | None = None) -> Value:
        return self.shuffle(scalar.bits_as(ir.VectorType(scalar.raw.type, 1)), [0] * (lanes or self.isa.lanes))

    def first_lane(self, vector: Value) -> Value:
        return Value(self.builder, self.builder.extract_element(vector.raw, I32(0)))

    def lane(self, vector: Value, index: Value) -> Value:
        return Value(self.builder, self.builder.extract_element(vector.raw, index.raw))

    def across_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """A horizontal reduction, by halves. Every lane gets the result."""
        distance = lanes = vector.raw.type.count
        while distance := distance // 2:
            vector = combine(vector, self.shuffle(vector, [lane ^ distance for lane in range(lanes)]))
        return vector

    def fma(self, a: Value, b: Value, c: Value | float) -> Value:
        """`a * b + c`. Whether it is fused depends on the `InstructionSet`, not on the processor."""
        if not self.isa.fused:
            return a * b + c
        bits = 32 if a.raw.type.element == F32 else 64
        return self.call(f"llvm.fma.v{a.raw.type.count}f{bits}", a.raw.type, a, b, a.like(c))

    def exp2(self, x: Value, may_be_positive: bool = False, coarse: bool = False) -> Value:
        """`2 ** x`: exactly 1 at 0 and exactly 0 at -inf."""
        if may_be_positive:
            x = x.at_most(_EXP2_CEILING)
        rounded = x + ROUNDER
        fraction = x - (rounded - ROUNDER)
        highest, *others = _COARSE_EXP2_COEFFICIENTS if coarse else _EXP2_COEFFICIENTS
        power = x.like(highest)
        for coefficient in others:
            power = self.fma(power, fraction, coefficient)
        scaled = (power.bits_as(self.words) + (rounded.bits_as(self.words) << 23)).bits_as(self.floats)
        return scaled.masked_fill(x.compare("<", EXP2_FLOOR), 0.0)

    def low_halves(self, pairs: Value) -> Value:
        """The first BF16 value of each 32-bit lane, as float32."""
        return (pairs << 16).bits_as(self.floats)

    def high_halves(self, pairs: Value) -> Value:
        return (pairs & -0x10000).bits_as(self.floats)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """Add both products of each lane's BF16 pairs to `total`, the high one first."""
        if not self.isa.emulated:
            halves = ir.VectorType(BFloat(), 2 * self.isa.lanes)
            return self.call(
                "llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, a.bits_as(halves), b.bits_as(halves)
            )
        total = self.fma(self.high_halves(a), self.high_halves(b), total)
        return self.fma(self.low_halves(a), self.low_halves(b), total)

    def store_bfloat16(self, pointer: Value, vector: Value) -> Value:
        """Store the nearest BF16 values, ties to even, and return them as float32."""
        bits = vector.bits_as(self.words)
        rounded = bits + ((bits >> 16) & 1) + 0x7FFF
        self.store(pointer, (rounded >> 16).converted(ir.VectorType(I16, self.isa.lanes)))
        return self.high_halves(rounded)


Routine = Callable[[Emitter], None]
"""A module's function that emits a routine, or a `functools.partial` of one with keywords that have a stable `repr`."""

_addresses: dict[str, int] = {}


def routine_ir(isa: InstructionSet, routine: Routine) -> str:
    """The text of an IR module that defines the routine as the function `routine`."""
    module = ir.Module()
    emitter = Emitter(module, "routine", isa)
    routine(emitter)
    emitter.builder.ret_void()
    return str(module)


def routine_address(isa: InstructionSet, routine: Routine | None) -> int:
    """The address of its machine code, or 0 for None. The first call compiles it, or reads it from the cache."""
    if routine is None:
        return 0
    bound = functools.partial(routine)
    module = bound.func.__module__
    variant = repr((isa, module, bound.func.__qualname__, sorted(bound.keywords.items())))
    if variant not in _addresses:
        _addresses[variant] = compiler.load(module, variant, "routine", lambda: [routine_ir(isa, routine)])
    return _addresses[variant]
