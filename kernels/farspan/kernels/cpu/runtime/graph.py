"""CPU graphs: a run of ops captured as their kernel calls, so that it can be replayed without the Python around them.

That Python only checks shapes and packs addresses, but streaming the weights evicts it from every cache, and it then
takes a tenth of a decode step.
"""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Result = TypeVar("Result")

_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.zeros.default)


class CpuGraph(Generic[Result]):
    """A function whose first call in a thread is captured, and whose later calls repeat its kernels on the same memory.

    The function's inputs must stay where they are. It may allocate tensors and take views. Any other torch op raises,
    since a replay would skip it and silently use its first result.
    """

    def __init__(self, forward: Callable[[], Result]) -> None:
        self.calls: list[Callable[[], int]] = []
        self.tensors: list[Tensor] = []  # every op's result, kept alive for the calls
        self._forward = forward
        self._thread: threading.Thread | None = None  # the captured calls point into its workspace
        self._result: Result

    def __call__(self) -> Result:
        if self._thread is threading.current_thread():
            self.replay()
        else:
            self._capture()
        return self._result

    def replay(self) -> None:
        for call in self.calls:
            if call():
                raise IndexError("a token id, slot, page or expert id is out of range in a replayed CPU graph")

    def _capture(self) -> None:
        self.calls, self.tensors, self._thread, capturing.graph = [], [], None, self
        try:
            with _KernelsOnly():
                self._result = self._forward()
        finally:
            capturing.graph = None
        self._thread = threading.current_thread()


class _KernelsOnly(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first capture spends seconds importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view and op not in _ALLOCATIONS:
            raise RuntimeError(f"a CPU graph cannot replay the torch op {op}: use one of the back end's ops")
        return op(*args, **kwargs or {})


class _Capturing(threading.local):
    graph: CpuGraph[Any] | None = None


capturing = _Capturing()
