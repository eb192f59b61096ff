"""Turns LLVM IR into loaded machine code, and keeps the object files on disk."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock

from farspan.kernels.cpu.runtime.isa import Processor, host_processor

_log = logging.getLogger(__name__)
_KERNELS = Path(__file__).parents[2]
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("FARSPAN_CACHE_DIR"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "farspan" / "kernels"


def load(module_name: str, variant: str, export: str, make_ir: Callable[[], Sequence[str]]) -> int:
    """The address of the function `export`, valid for the life of the process.

    `make_ir`, from the module `module_name`, runs only if the cache has no code for `variant`.
    """
    path = cache_path(export, module_name, variant)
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


def cache_path(kind: str, module_name: str, variant: str) -> Path:
    """A cache file's path, keyed by the processor, the compiler versions, and the kernels' and a module's source."""
    versions = numba.__version__, llvmlite.__version__
    key = (module_name, variant, _source_digest(module_name), host_processor(), versions)
    return cache_directory() / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


@functools.cache
def _source_digest(module_name: str) -> str:
    return hashlib.sha256(_kernels_digest() + Path(inspect.getfile(sys.modules[module_name])).read_bytes()).hexdigest()


@functools.cache
def _kernels_digest() -> bytes:
    """The hash of all source that CPU code can import: the whole package except the other back ends."""
    others = (_KERNELS / "triton", _KERNELS / "reference")
    files = [it for it in sorted(_KERNELS.rglob("*.py")) if not any(map(it.is_relative_to, others))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).digest()


def read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def write_cached(path: Path, code: bytes) -> None:
    """Write a cache file atomically. Errors are ignored, since they only make the next start compile again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
