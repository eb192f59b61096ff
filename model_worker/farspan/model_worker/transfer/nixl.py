"""A NIXL agent, through which a rank reads other ranks' host memory, and lets them read a buffer of its own.

It uses NIXL's bindings and not its Python wrapper, whose progress thread polls without a pause and so takes a core.
"""

import importlib
import importlib.util
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from farspan.common.errors import one_line
from farspan.model_worker.scheduling.peers import TransferError

_PACKAGES = ("nixl_cu12", "nixl_cu13")
_PROGRESS_PAUSE_US = 100_000  # the longest; any event on a connection ends it
_POLL_S = 0.001
_ADDRESS_BYTES = 8


def installed_package() -> str | None:
    return next((name for name in _PACKAGES if importlib.util.find_spec(name)), None)


@contextmanager
def _errors(what: str) -> Iterator[None]:
    try:
        yield
    except TransferError:
        raise
    except Exception as error:  # NIXL's have no other common base
        raise TransferError(f"NIXL cannot {what}: {one_line(error)}") from None


class Agent:
    """Any thread may call its methods, which raise `TransferError`. With `is_local` it listens only on loopback."""

    def __init__(self, is_local: bool, new_buffer: Callable[[int], Tensor]) -> None:
        if is_local:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        with _errors("start"):
            self._nixl: Any = importlib.import_module(f"{installed_package()}._bindings")
            config = self._nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay, config.useListenThread = True, _PROGRESS_PAUSE_US, False
            config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = self._nixl.nixlAgent(secrets.token_hex(16), config)
            self._agent.createBackend("UCX", {})
        self._new_buffer = new_buffer
        self._lock = threading.Lock()
        self._shared: list[Tensor] = []  # a peer may be reading one at any time
        self._spare: dict[int, list[Tensor]] = {}  # by size
        self._abandoned: dict[int, Tensor] = {}  # by handle: a read that cannot be stopped may still fill its buffer
        self._names: dict[bytes, bytes] = {}

    def share(self, buffer: Tensor) -> bytes:
        """What a peer needs in order to read `buffer`."""
        with _errors("share a buffer"):
            self._shared.append(buffer)
            metadata: bytes = self._agent.getLocalPartialMD(self._register(buffer), True, [])
        return buffer.data_ptr().to_bytes(_ADDRESS_BYTES, "little") + metadata

    @contextmanager
    def read(
        self, remote: bytes, offset: int, size: int, capacity: int, is_overdue: Callable[[], bool]
    ) -> Iterator[Tensor]:
        """A copy of some bytes of what a peer has shared, in a buffer of `capacity`. It lasts for the context."""
        nixl, start = self._nixl, int.from_bytes(remote[:_ADDRESS_BYTES], "little") + offset
        buffer, handle = self._take_buffer(capacity), None
        try:
            with _errors("read from it"):
                ours, theirs = (nixl.nixlXferDList(nixl.DRAM_SEG, [(it, size, 0)]) for it in (buffer.data_ptr(), start))
                handle = self._agent.createXferReq(nixl.NIXL_READ, ours, theirs, self._name_of(remote), b"", [])
                status = self._agent.postXferReq(handle, b"")
                while status == nixl.NIXL_IN_PROG and not is_overdue():
                    time.sleep(_POLL_S)
                    status = self._agent.getXferStatus(handle)
        except TransferError:
            self._recycle(buffer, handle)
            self.forget(remote)
            raise
        if status != nixl.NIXL_SUCCESS:
            with self._lock:
                self._abandoned[handle] = buffer
            raise TransferError("it has stopped sending")
        try:
            yield buffer[:size]
        finally:
            self._recycle(buffer, handle)

    def forget(self, remote: bytes) -> None:
        """Disconnect. A later read connects again."""
        with self._lock, suppress(Exception):  # NIXL forgets a peer by itself once it finds it dead
            if (name := self._names.pop(remote, None)) is not None:
                self._agent.invalidateRemoteMD(name)

    def _name_of(self, remote: bytes) -> bytes:
        with self._lock:
            if remote not in self._names:
                self._names[remote] = self._agent.loadRemoteMD(remote[_ADDRESS_BYTES:])
            return self._names[remote]

    def _take_buffer(self, size: int) -> Tensor:
        with self._lock:
            ended = [(self._abandoned.pop(it), it) for it in list(self._abandoned) if self._has_ended(it)]
        for buffer, handle in ended:
            self._recycle(buffer, handle)
        with self._lock:
            if spare := self._spare.get(size):
                return spare.pop()
        with _errors("register a buffer"):
            self._register(buffer := self._new_buffer(size))
        return buffer

    def _has_ended(self, handle: int) -> bool:
        with suppress(Exception):
            return bool(self._agent.getXferStatus(handle) != self._nixl.NIXL_IN_PROG)
        return True

    def _recycle(self, buffer: Tensor, handle: int | None) -> None:
        with self._lock:
            if handle is not None:
                with suppress(Exception):
                    self._agent.releaseXferReq(handle)
            self._spare.setdefault(len(buffer), []).append(buffer)

    def _register(self, buffer: Tensor) -> Any:
        region = self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(buffer.data_ptr(), buffer.nbytes, 0, "")])
        self._agent.registerMem(region, [])
        return region
