"""The instruction sets that vector routines are emitted for, and the rule that picks one for a processor."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Literal

import llvmlite.binding as llvm

from farspan.kernels.specs import UnsupportedError


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """A vector width and a way to multiply BF16 weights. Results are bit-identical on all processors that run it."""

    name: str
    lanes: int  # float32 values in a vector
    registers: int
    features: tuple[str, ...] = ()  # LLVM's names for what the processor must have
    bf16_product: Literal["fma", "int16", "bf16-dot", "amx"] = "fma"
    emulated: bool = False  # `bf16_product` is written with FMA, so that tests can run it anywhere
    half_floats: bool = True  # widens float16 values
    fused: bool = True  # a multiply-add rounds once

    @property
    def panel_width(self) -> int:
        """Columns of the widest FMA tile: six rows of them fill three quarters of the registers."""
        return self.lanes * self.registers // 8


_AVX2, _AVX512 = ("avx2", "fma", "f16c"), ("avx512f", "avx512bw")

# Fastest first. The last three run anywhere, since LLVM splits vectors to the size that the processor has.
INSTRUCTION_SETS = (
    InstructionSet("amx-bf16", 16, 32, (*_AVX512, "avx512vnni", "amx-tile", "amx-bf16", "amx-int8"), "amx"),
    InstructionSet("avx512-int16", 16, 32, (*_AVX512, "avx512vnni"), "int16"),
    InstructionSet("avx512-bf16", 16, 32, (*_AVX512, "avx512vnni", "avx512bf16"), "bf16-dot"),
    InstructionSet("avx512", 16, 32, ("avx512f",)),
    InstructionSet("avx2-int16", 8, 16, _AVX2, "int16"),
    InstructionSet("avx2", 8, 16, _AVX2),
    InstructionSet("neon", 4, 32, ("neon",)),
    InstructionSet("portable", 4, 16, half_floats=False, fused=False),
    InstructionSet("avx512-bf16-emulated", 16, 32, (), "bf16-dot", emulated=True, half_floats=False),
    InstructionSet("amx-bf16-emulated", 16, 32, (), "amx", emulated=True, half_floats=False),
)


@dataclass(frozen=True, slots=True)
class Processor:
    """A compilation target, in LLVM's terms."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))

    @property
    def is_amd(self) -> bool:
        """Whether AMD made it. Only AMD has SSE4a, so this also holds for models that LLVM does not know."""
        return self.has("sse4a")

    @property
    def has_fast_subnormals(self) -> bool:
        """Whether it is known to multiply subnormals at about full speed. Others may take a hundred cycles for each."""
        return self.name.startswith("znver")


@functools.cache
def host_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64"):
        features = ",".join(filter(None, [features, "+neon"]))
    if "+amx-tile" in features and not _request_amx():
        features = features.replace("+amx", "-amx")
    return Processor(triple, llvm.get_host_cpu_name(), features)


def _request_amx() -> bool:
    """Ask Linux to let this process use the tile registers. Old kernels and some sandboxes refuse."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def available_instruction_sets(processor: Processor | None = None) -> tuple[str, ...]:
    """The names of the instruction sets that run on `processor`, by default this one, fastest first.

    The order follows a rule and no timing, so a restart never changes it. `vdpbf16ps` has twice the rate of FMA on
    AMD, where it needs no rounding of pages, and half of it on Intel.
    """
    processor = processor or host_processor()
    usable = [isa for isa in INSTRUCTION_SETS if processor.has(*isa.features)]
    if processor.is_amd:
        usable.sort(key=lambda isa: isa.name != "avx512-bf16")
    return tuple(isa.name for isa in usable)


def instruction_set(name: str) -> InstructionSet:
    """The instruction set of that name, whether or not it runs here."""
    known = {isa.name: isa for isa in INSTRUCTION_SETS}
    if name not in known:
        raise UnsupportedError(f"unknown instruction set {name!r}: use {', '.join(known)}")
    return known[name]


def choose_instruction_set(name: str | None = None) -> InstructionSet:
    available = available_instruction_sets()
    if name is not None and name not in available:
        raise UnsupportedError(f"instruction set {name!r} does not run on this processor: use {', '.join(available)}")
    return instruction_set(name or available[0])
