"""A cheaper way to launch kernels that are too short to hide Triton's own dispatch and are not in a CUDA graph."""

from typing import Any

from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, int], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, with every argument positional and the first a tensor.

    The compiled kernel is remembered by the value of each scalar, so scalars must take few values.
    """
    described = [(arg.dtype, arg.data_ptr() % 16) if isinstance(arg, Tensor) else arg for arg in args]
    key = (kernel.fn, args[0].device, *described, *options.items())
    compiled = _compiled.get(key)
    if compiled is None:  # always so in the interpreter, whose launches return nothing
        _compiled[key] = kernel[grid](*args, **options)
    else:
        compiled[*grid, 1](*args)
