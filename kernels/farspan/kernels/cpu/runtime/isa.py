"""The instruction sets that vector routines are emitted for."""

import functools
from dataclasses import dataclass
from typing import Literal

import llvmlite.binding as llvm

from farspan.kernels.specs import UnsupportedError


@dataclass(frozen=True, slots=True)
class InstructionSet:
    name: str
    lanes: int  # float32 values in a vector
    registers: int
    features: tuple[str, ...] = ()  # LLVM's names for what the processor must have
    bf16_dot: Literal["native", "emulated"] | None = None  # multiplies pairs of BF16 values, as vdpbf16ps does
    byte_dot: bool = False  # multiplies pairs of bytes, with AVX2's vpmaddubsw
    half_floats: bool = False  # widens float16 values
    fixed_point: bool = False  # multiplies BF16 values as 16-bit integers, with AVX2's vpmaddwd

    @property
    def panel_width(self) -> int:
        """Columns of the widest tile: six rows of them fill three quarters of the registers."""
        return self.lanes * self.registers // 8


# Fastest first. The last two run anywhere, since LLVM cuts vectors to the size that the processor has.
INSTRUCTION_SETS = (
    InstructionSet("avx512-bf16", 16, 32, ("avx512f", "avx512bw", "avx512bf16"), "native", half_floats=True),
    InstructionSet("avx512", 16, 32, ("avx512f",), half_floats=True),
    InstructionSet("avx2-int16", 8, 16, ("avx2", "fma", "f16c"), byte_dot=True, half_floats=True, fixed_point=True),
    InstructionSet("avx2", 8, 16, ("avx2", "fma", "f16c"), byte_dot=True, half_floats=True),
    InstructionSet("neon", 4, 32, ("neon",), half_floats=True),
    InstructionSet("portable", 4, 16),
    InstructionSet("avx512-bf16-emulated", 16, 32, (), "emulated"),
)


@dataclass(frozen=True, slots=True)
class Processor:
    """A compilation target, in LLVM's terms."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    @property
    def has_fast_subnormals(self) -> bool:
        """Whether it is known to multiply them at about full speed. Others may take a hundred cycles over each."""
        return self.name.startswith("znver")


@functools.cache
def host_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        features = ",".join(filter(None, [features, "+neon"]))
    return Processor(triple, llvm.get_host_cpu_name(), features)


def available_instruction_sets() -> tuple[str, ...]:
    """The names of those that this processor can run, fastest first."""
    present = host_processor().features.split(",")
    return tuple(isa.name for isa in INSTRUCTION_SETS if all(f"+{feature}" in present for feature in isa.features))


def choose_instruction_set(name: str | None = None) -> InstructionSet:
    available = available_instruction_sets()
    if name is not None and name not in available:
        raise UnsupportedError(f"instruction set {name!r} does not run on this processor: use {', '.join(available)}")
    return next(isa for isa in INSTRUCTION_SETS if isa.name == (name or available[0]))
