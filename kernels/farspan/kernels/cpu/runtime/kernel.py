"""The Python side of the thread pool, and the kernels that Python calls on it."""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from llvmlite import ir
from numba import types

from farspan.kernels.cpu.runtime import compiler
from farspan.kernels.cpu.runtime import thread_pool as pool
from farspan.kernels.cpu.runtime.graph import capturing
from farspan.kernels.cpu.runtime.intrinsics import native, record_type
from farspan.kernels.cpu.runtime.memory import allocate, permanent_words
from farspan.kernels.host import usable_cores

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # calls through it release the GIL


class _Context(threading.local):
    """A calling thread's view of a pool, with a workspace that grows to the largest call's need."""

    def __init__(self, state: int, threads: int, wake_fd: int) -> None:
        self.words = (ctypes.c_int64 * pool.CONTEXT_WORDS)()
        self.words[pool.POOL], self.words[pool.THREADS], self.words[pool.WAKE_FD] = state, threads, wake_fd
        self.address = ctypes.addressof(self.words)

    def grow(self) -> None:
        size = 2 * self.words[pool.RESERVED_BYTES]  # the spare half costs nothing until it is used
        self.workspace = allocate((size,), torch.uint8)
        self.words[pool.WORKSPACE], self.words[pool.WORKSPACE_BYTES] = self.workspace.data_ptr(), size


class ThreadPool:
    """`threads - 1` workers that join the calling thread. They never exit, so get one through `shared_pool`."""

    def __init__(self, threads: int) -> None:
        if not 1 <= threads <= pool.MAX_THREADS:
            raise ValueError(f"the thread count must be between 1 and {pool.MAX_THREADS}, got {threads}")
        self.threads = threads
        state = permanent_words([0] * (pool.POOL_BYTES // 8))
        read_fd, write_fd = os.pipe()
        self.context = _Context(state, threads, write_fd)
        for thread in range(1, threads):
            arguments = struct.pack("3q", state, read_fd, thread)
            threading.Thread(target=_serve_entry(), args=(arguments,), name=f"kernels-{thread}", daemon=True).start()


def shared_pool(threads: int | None = None) -> ThreadPool:
    """The process's pool of that size, by default one thread for each usable core."""
    return _pool_of(min(_default_threads(), pool.MAX_THREADS) if threads is None else threads)


_pool_of = functools.cache(ThreadPool)
_default_threads = functools.cache(usable_cores)


class Kernel(Generic[Arguments]):
    """Decorates `function(context: int, arguments: Record) -> int`, where `Record` is a NamedTuple.

    Its fields are ints, floats and NamedTuples of those two. The function is compiled as `native` code at its first
    call, or read from the cache on disk. It passes `context` to `reserve` and `parallel`, and Python gets its result.
    """

    def __init__(self, function: Callable[[int, Arguments], int]) -> None:
        self._function = function

    def __call__(self, threads: ThreadPool, arguments: Arguments) -> int:
        entry, pack = self._loaded
        context = threads.context
        call = entry, pack(context.address, *arguments), context, context.words
        if (graph := capturing.graph) is not None:
            graph.calls.append(functools.partial(_run, *call))
        return _run(*call)

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Callable[..., bytes]]:
        record = list(get_type_hints(self._function).values())[1]
        codes = "q" + _struct_codes(record)
        entry = _load(native(self._function), (types.int64, record_type(record)), codes)
        pack = struct.Struct(codes).pack
        if len(codes) == 1 + len(record._fields):
            return entry, pack
        return entry, lambda *fields: pack(*_flatten(fields))


def _run(entry: Any, packed: bytes, context: _Context, words: Any) -> int:
    while True:
        words[pool.RESERVED_BYTES] = 0
        result: int = entry(packed)
        if words[pool.RESERVED_BYTES] <= words[pool.WORKSPACE_BYTES]:
            return result
        context.grow()


def _struct_codes(kind: Any) -> str:
    if kind in (int, float):
        return "q" if kind is int else "d"
    return "".join(map(_struct_codes, get_type_hints(kind).values()))


def _flatten(fields: tuple[Any, ...]) -> list[Any]:
    flat: list[Any] = []
    for field in fields:
        flat += field if isinstance(field, tuple) else (field,)
    return flat


@functools.cache
def _serve_entry() -> Any:
    return _load(pool.serve, (types.int64,) * 3, "qqq")


def _load(dispatcher: Any, argument_types: tuple[Any, ...], codes: str) -> Any:
    """Wrap a Numba function as a C function of one buffer, which holds its arguments as `struct` packs `codes`."""
    function = dispatcher.py_func
    name = function.__name__.strip("_")
    export = f"farspan_{name}"

    def make_ir() -> list[str]:
        dispatcher.compile(argument_types)
        word, module = ir.IntType(64), ir.Module()
        kinds = [ir.DoubleType() if code == "d" else word for code in codes]
        # Numba passes places for the result and for an exception, then every field of every argument.
        inner_type = ir.FunctionType(ir.IntType(32), [word.as_pointer(), word.as_pointer(), *kinds])
        inner = ir.Function(module, inner_type, dispatcher.overloads[argument_types].fndesc.mangled_name)
        entry = ir.Function(module, ir.FunctionType(word, [ir.LiteralStructType(kinds).as_pointer()]), export)
        builder = ir.IRBuilder(entry.append_basic_block())
        result, exception, fields = builder.alloca(word), builder.alloca(word), builder.load(entry.args[0], align=1)
        builder.call(inner, [result, exception, *(builder.extract_value(fields, i) for i in range(len(kinds)))])
        builder.ret(builder.load(result))
        return [dispatcher.inspect_llvm(argument_types), str(module)]

    return _Entry(compiler.load(function.__module__, function.__qualname__, export, make_ir))
