"""Machine code for processors that need not be present."""

import platform

import pytest

from farspan.kernels.cpu.runtime import compiler
from farspan.kernels.cpu.runtime.emitter import routine_ir
from farspan.kernels.cpu.runtime.isa import Processor, instruction_set


def assembly_of(isa_name, routine, processor_name):
    if isa_name == "avx512-int16" and platform.machine() != "x86_64":
        pytest.skip("LLVM parses inline assembly only for the processor that it runs on")
    architecture = "aarch64" if isa_name == "neon" else "x86_64"
    machine = compiler.target_machine(Processor(f"{architecture}-unknown-linux-gnu", processor_name, ""))
    return machine.emit_assembly(
        compiler.optimize([routine_ir(instruction_set(isa_name), routine)], "routine", machine)
    )
