"""Turns LLVM IR into loaded machine code, and keeps the object files on disk."""

import contextlib
import functools
import hashlib
import logging
import os
import re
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
_IMPORT = re.compile(r"^from (farspan\.[\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("FARSPAN_CACHE_DIR"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "farspan" / "kernels"


def load(module_name: str, variant: str, exports: Sequence[str], make_ir: Callable[[], Sequence[str]]) -> list[int]:
    """The addresses of the functions `exports`, which stay valid for good.

    `make_ir` runs only if the cache has no code for this processor, `variant`, and the present source of the Python
    module `module_name` and of all that it imports from this project.
    """
    processor = host_processor()
    key = (module_name, variant, _source_digest(module_name), processor, numba.__version__, llvmlite.__version__)
    path = cache_directory() / f"{exports[0]}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"
    with global_compiler_lock:  # LLVM's global context is shared with Numba
        machine = target_machine(processor)
        code = _read(path)
        if code is None:
            _log.info("compiling CPU kernel %s", exports[0])
            code = machine.emit_object(optimize(make_ir(), exports, machine))
            _write(path, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in exports]
        engine.detach()  # never freed: pool threads may be inside this code while the interpreter exits
    return addresses


def target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    relocation = "static" if processor.triple.startswith("x86") else "default"
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def optimize(sources: Sequence[str], exports: Sequence[str], machine: Any) -> Any:
    """Link the IR modules `sources` into one that exposes only `exports`."""
    module, *others = (llvm.parse_assembly(source) for source in sources)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for other in others:
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports and not value.name.startswith("llvm."):
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done already, or by hand
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _source_digest(module_name: str) -> str:
    sources: dict[str, str] = {}
    pending = [module_name, __name__]
    while pending:
        name = pending.pop()
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is None or name in sources:
            continue
        sources[name] = Path(file).read_text(encoding="utf-8")
        for package, names in _IMPORT.findall(sources[name]):
            pending += [package, *(f"{package}.{member}" for member in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    """A cache that cannot be written only costs the next start its time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
