"""Runs the services as child processes, and stops them all when one ends or it is told to stop."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from farspan.rpc.startup import StartupError
from farspan.services.cli.supervised import FOLDER_VARIABLE, error_file

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_TIMEOUT_S = 5.0
_MAX_TEMP_PATH_BYTES = 60  # a socket's whole path must fit in about 100


class Supervisor:
    """Use it in a `with`, on the main thread."""

    def __enter__(self) -> Self:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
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
        return self

    def __exit__(self, *exc_info: object) -> None:
        # The gateway goes first, so that it tells its clients that the server is stopping, not that a part is lost.
        self._stop([name for name in self._children if name == "gateway"])
        self._stop(list(self._children))
        shutil.rmtree(self._folder, ignore_errors=True)

    def address_of(self, name: str) -> str:
        return f"unix:{self._folder / name}.sock"

    def start(self, name: str, argv: Sequence[str]) -> None:
        self._children[name] = subprocess.Popen(
            [sys.executable, "-P", "-m", "farspan", name, *argv],
            stdin=subprocess.PIPE,
            env=os.environ | {FOLDER_VARIABLE: str(self._folder)},
            start_new_session=True,  # Ctrl-C comes to us alone
        )

    def wait(self) -> None:
        """Return when told to stop. Raise when a service ends."""
        while self._signals.recv(1)[0] not in _STOP_SIGNALS:
            for name, child in self._children.items():
                if (status := child.poll()) is not None:
                    raise StartupError(self._cause_of_exit(name, status))

    def _cause_of_exit(self, name: str, status: int) -> str:
        if (path := error_file(self._folder, name)).exists():
            return path.read_text(encoding="utf-8")
        if status == -signal.SIGKILL:
            return f"the {name} was killed (SIGKILL), perhaps for lack of memory"
        return f"the {name} ended: " + (f"exit status {status}" if status >= 0 else str(signal.strsignal(-status)))

    def _stop(self, names: list[str]) -> None:
        for name in names:
            self._children[name].terminate()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for name in names:
            try:
                self._children[name].wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                self._children[name].kill()
                self._children[name].wait()
