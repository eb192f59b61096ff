"""Turns LLVM IR into loaded machine code, and keeps the object files on disk."""

import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock

from farspan.kernels.cpu.runtime.isa import Processor, host_processor
from farspan.kernels.disk_cache import cache_path, read_cached, source_digest, write_cached

_log = logging.getLogger(__name__)


def load(module_name: str, variant: str, export: str, make_ir: Callable[[], Sequence[str]]) -> int:
    """The address of the function `export`, valid for the life of the process.

    `make_ir`, from the module `module_name`, runs only if the cache has no code for `variant`.
    """
    path = cache_path(export, module_name, variant, _module_digest(module_name), build_id())
    with global_compiler_lock:  # LLVM's global context is shared with Numba
        machine = target_machine(host_processor())
        code = read_cached(path)
        if code is None:
            _log.debug("compiling %s of %s", export, module_name)
            code = machine.emit_object(optimize(make_ir(), export, machine))
            write_cached(path, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address: int = engine.get_function_address(export)
        engine.detach()  # never freed: pool threads may be inside this code while the interpreter exits
    return address


def target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    relocation = "static" if processor.triple.startswith("x86") else "default"
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def optimize(sources: Sequence[str], export: str, machine: Any) -> Any:
    """Link the IR modules `sources` into one that exposes only `export`."""
    module, *others = (llvm.parse_assembly(source) for source in sources)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for other in others:
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != export and not value.name.startswith("llvm."):
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done already, or by hand
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def build_id() -> tuple[object, ...]:
    """The processor, the compilers' versions and the kernels' source."""
    return host_processor(), numba.__version__, llvmlite.__version__, source_digest("cpu")


@functools.cache
def _module_digest(module_name: str) -> str:
    return hashlib.sha256(Path(inspect.getfile(sys.modules[module_name])).read_bytes()).hexdigest()
