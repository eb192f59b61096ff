"""What Numba code needs to work on raw memory: typed views of addresses, atomics and calls to machine code.

Addresses are plain integers, and offsets from them are in bytes.
"""

import platform
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_type_hints

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from farspan.kernels import specs

Function = TypeVar("Function", bound=Callable[..., Any])

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


def native(function: Function) -> Function:
    """Compile `function` into the kernels that call it. It can neither allocate nor raise."""
    return cast(Function, njit(**_OPTIONS)(function))


def native_or_python(function: Function) -> Function:
    """Like `native`, for plain arithmetic that Python calls too."""
    return cast(Function, register_jitable(error_model="numpy", _nrt=False)(function))


def record_type(record: Any) -> Any:
    """Numba's type for a NamedTuple of ints, floats and other such records."""
    if record in (int, float):
        return types.int64 if record is int else types.float64
    return types.BaseTuple.from_types([record_type(field) for field in get_type_hints(record).values()], record)


def _view(element: Any) -> Callable[[int], Any]:
    def view(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return cast(Callable[[int], Any], intrinsic(view))


float32s, float64s = _view(types.float32), _view(types.float64)
int32s, int64s = _view(types.int32), _view(types.int64)
uint8s, uint16s = _view(types.uint8), _view(types.uint16)


def _intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(function))


@_intrinsic
def read_record(typing_context: Any, record: Any, address: Any) -> Any:
    """`read_record(Class, address)`: the NamedTuple whose 8-byte fields are at `address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[1], context.get_value_type(signature.return_type).as_pointer()))

    return record_type(record.instance_class)(record, types.int64), emit


@_intrinsic
def write_record(typing_context: Any, address: Any, record: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))

    return types.void(types.int64, record), emit


@_intrinsic
def to_bfloat16(typing_context: Any, value: Any) -> Any:
    """The bits of the nearest BF16 value, ties to even."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], _I32)
        bias = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        rounded = builder.lshr(builder.add(bits, bias), _I32(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), ir.IntType(16))

    return types.uint16(types.float32), emit


@_intrinsic
def from_bfloat16(typing_context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return types.float32(types.uint16), emit


def _widened(args: Any) -> Any:
    return types.Tuple([types.float64 if isinstance(arg, types.Float) else types.int64 for arg in args])


@_intrinsic
def invoke(typing_context: Any, address: Any, args: Any) -> Any:
    """Call the machine code at `address` with the tuple `args`, as 64-bit integers and doubles."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.void(types.int64, _widened(args)), emit


@_intrinsic
def atomic_load(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _I64.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), emit


def _atomic(operation: str) -> Callable[[int, int], int]:
    def update(typing_context: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, builder.inttoptr(args[0], _I64.as_pointer()), args[1], "seq_cst")

        return types.int64(types.int64, types.int64), emit

    return _intrinsic(update)


atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")  # both return the old value


@_intrinsic
def pause(typing_context: Any) -> Any:
    """Tell the core that this thread is spinning."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            function_type = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse2.pause"), [])

    return types.void(), emit


@_intrinsic
def stack_words(typing_context: Any) -> Any:
    """The address of four 64-bit words on the caller's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _I64, size=4), _I64)

    return types.int64(), emit


@_intrinsic
def bind(typing_context: Any, task: Any, args: Any) -> Any:
    """Addresses `(code, data)` such that `invoke(code, (data, i, j))` calls `task(i, j, *args)`.

    `data` is on the caller's stack.
    """
    args = types.BaseTuple.from_types([types.unliteral(arg) for arg in args])
    task_types = (types.int64, types.int64, *args)
    task.dispatcher.compile(task_types)
    compiled = task.dispatcher.overloads[task_types]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([compiled.library])
        data = cgutils.alloca_once_value(builder, values[1])
        function_type = ir.FunctionType(ir.VoidType(), [_I64] * 3)
        code = ir.Function(builder.module, function_type, builder.module.get_unique_name("task"))
        code.linkage = "internal"
        inner = ir.IRBuilder(code.append_basic_block())
        bound = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(code.args[0], data.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [*code.args[1:], *bound])
        inner.ret_void()
        addresses = [builder.ptrtoint(code, _I64), builder.ptrtoint(data, _I64)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(task, args), emit


cdiv = native_or_python(specs.cdiv)
