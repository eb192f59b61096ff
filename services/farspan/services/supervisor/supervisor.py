"""Runs the services as child processes, restarts those that die or hang, and stops them all in order."""

import logging
import math
import os
import select
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import Self

from farspan.common import supervised
from farspan.common.errors import StartupError
from farspan.services.supervisor.child import Child, Service

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_TIMEOUT_S = 5.0
# A gateway drops these after 10 s of silence and waits 15 s more, so one that is replaced by then loses no request.
_MAX_SILENCE_S = {"parser": 15.0, "preprocessor": 15.0}
_TICK_S = 1.0
_MAX_TEMP_PATH_BYTES = 60  # a socket's whole path must fit in about 100


class Supervisor:
    """The parent of the services: a context manager for the main thread.

    `drain_s` is how long the gateway may take to finish open requests.
    """

    def __init__(self, drain_s: float, max_silence_s: float = 60.0) -> None:
        self._drain_s = drain_s
        self._max_silence_s = max_silence_s + drain_s  # a service that drains is not healthy either
        self._children: list[Child] = []

    def __enter__(self) -> Self:
        # Each signal arrives as a byte on this socket, so none can interrupt starting or stopping halfway.
        self._signals, self._signal_sink = socket.socketpair()
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno())
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, lambda *_: None)
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= _MAX_TEMP_PATH_BYTES else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="farspan-", dir=parent))  # only its owner can enter
        supervised.link_services(self._folder)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # The gateway goes first, so that it tells its clients that the server is stopping, not that a part is lost.
        for group in (self._gateways(), self._children):
            for child in group:
                child.stop_now()
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            for child in group:
                child.reap(max(0, deadline - time.monotonic()))
        shutil.rmtree(self._folder, ignore_errors=True)

    def address_of(self, name: str) -> str:
        return f"unix:{self._folder / name}.sock"

    def start(self, service: Service) -> None:
        self._children.append(Child(service, self._folder))
        self._children[-1].start()

    def run(self) -> None:
        """Return when told to stop, after draining if that was by SIGTERM. Raise if a service cannot start."""
        while (number := self._next_signal()) not in _STOP_SIGNALS:
            self._check_children(self._children)
        if number == signal.SIGTERM:
            self._drain()

    def _drain(self) -> None:
        """Stop the gateway gracefully, keeping the other services alive for it. Another signal ends the wait."""
        gateways, deadline = self._gateways(), time.monotonic() + self._drain_s + _STOP_TIMEOUT_S
        for gateway in gateways:
            gateway.send_signal(signal.SIGTERM)
        while any(gateway.is_running for gateway in gateways) and time.monotonic() < deadline:
            if self._next_signal() in _STOP_SIGNALS:
                return
            self._check_children([child for child in self._children if child not in gateways and child.has_served])

    def _gateways(self) -> list[Child]:
        return [child for child in self._children if child.service.command == "gateway"]

    def _next_signal(self) -> int | None:
        """Waits for a signal, the next restart or the next tick."""
        waits = [child.restart_at - time.monotonic() for child in self._children if child.restart_at is not None]
        is_readable = select.select([self._signals], [], [], max(0.01, min([_TICK_S, *waits])))[0]
        return self._signals.recv(1)[0] if is_readable else None

    def _restore_folder(self) -> None:
        """Make the folder again if a cleaner of temporary files has removed it. The services put their sockets back."""
        if supervised.is_private_folder(self._folder):
            return
        try:
            self._folder.mkdir(mode=0o700)
        except OSError as error:
            raise StartupError(f"{self._folder} is no longer this server's private folder: {error.strerror}") from None
        logger.warning("%s was removed; making it again", self._folder)

    def _check_children(self, children: list[Child]) -> None:
        self._restore_folder()
        for child in children:
            name = child.service.name
            if child.restart_at is not None:
                if time.monotonic() >= child.restart_at:
                    child.start()
            elif not child.is_running:
                cause = child.cause_of_exit()
                if not self._may_restart(child):
                    raise StartupError(cause)
                logger.warning("%s; restarting %s in %g s", cause, name, child.plan_restart())
            elif child.silence_s() > (limit_s := self._silence_limit_s(child)):
                logger.warning("%s has been unhealthy for %d s; killing it", name, limit_s)
                child.kill_as_hung()

    def _silence_limit_s(self, child: Child) -> float:
        return min(self._max_silence_s, _MAX_SILENCE_S.get(child.service.command, math.inf))

    def _may_restart(self, child: Child) -> bool:
        """Whether a restart can succeed: the service has run before, or a replica has and this one left no error."""
        if child.has_startup_error:
            return child.num_restarts > 0
        return any(other.has_served for other in self._children if other.service.command == child.service.command)
