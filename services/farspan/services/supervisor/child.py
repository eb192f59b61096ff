"""One supervised service, through all its restarts."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from farspan.common import supervised

_FIRST_DELAY_S = 0.25
_MAX_DELAY_S = 30.0
_STABLE_S = 60.0  # a service that was up for this long starts its back-off anew
_MAX_COUNTED_GAP_S = 5.0  # between two looks at a heartbeat; a longer one means that the whole machine was paused


@dataclass(frozen=True, slots=True)
class Service:
    name: str  # "worker-1"
    command: str  # "worker"
    argv: Sequence[str]
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)  # on top of ours; secrets travel here
    cores: Collection[int] = ()  # none means all


def next_delay_s(last_delay_s: float, uptime_s: float) -> float:
    return _FIRST_DELAY_S if uptime_s >= _STABLE_S else min(max(2 * last_delay_s, _FIRST_DELAY_S), _MAX_DELAY_S)


class Child:
    def __init__(self, service: Service, folder: Path) -> None:
        self.service = service
        self.restart_at: float | None = None  # set while it waits to be restarted
        self.num_restarts = 0
        self._status = supervised.StatusFiles(folder / service.name)
        self._process: subprocess.Popen[bytes] | None = None
        self._served_before = self._was_hung = False
        self._flags: list[str] = []  # those that it has asked to be restarted with
        self._delay_s = 0.0
        self._last_beat_ns = 0
        self._looked_at = self._uptime_s = self._silence_s = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def has_served(self) -> bool:
        return self._served_before or self._last_beat_ns > 0 or self._status.heartbeat.exists()

    @property
    def has_startup_error(self) -> bool:
        return self._status.error.exists()

    def start(self) -> None:
        self._served_before, self._was_hung, self._last_beat_ns = self.has_served, False, 0
        self._status.error.unlink(missing_ok=True)
        self._status.heartbeat.unlink(missing_ok=True)
        self._looked_at, self._uptime_s, self._silence_s, self.restart_at = time.monotonic(), 0.0, 0.0, None
        self._read_restart_flags()
        with _running_on(self.service.cores):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "farspan", self.service.command, *self.service.argv, *self._flags],
                stdin=subprocess.PIPE,
                env={**os.environ, **self.service.environ, supervised.VARIABLE: str(self._status.path)},
                start_new_session=True,  # Ctrl-C comes to us alone
            )

    def plan_restart(self) -> float:
        """Schedules a restart with exponential back-off, and returns the delay."""
        self.reap(0)
        self._process = None
        self._delay_s = next_delay_s(self._delay_s, self._uptime_s)
        self.restart_at = time.monotonic() + self._delay_s
        self.num_restarts += 1
        return self._delay_s

    def silence_s(self) -> float:
        """The seconds since the last heartbeat. Time before the first, spent loading, does not count."""
        now = time.monotonic()
        gap_s, self._looked_at = min(now - self._looked_at, _MAX_COUNTED_GAP_S), now
        try:
            beat_ns = self._status.heartbeat.stat().st_mtime_ns
        except OSError:
            beat_ns = self._last_beat_ns  # a healthy service puts a removed file back
        if not beat_ns:
            return 0.0
        self._read_restart_flags()
        if beat_ns == self._last_beat_ns:
            self._silence_s += gap_s
        else:
            self._uptime_s += self._silence_s + gap_s
            self._last_beat_ns, self._silence_s = beat_ns, 0.0
        return self._silence_s

    def _read_restart_flags(self) -> None:
        with suppress(OSError):
            self._flags = self._status.restart_flags.read_text().split() or self._flags

    def cause_of_exit(self) -> str:
        if self.has_startup_error:
            return self._status.error.read_text(encoding="utf-8")
        assert self._process is not None
        name, status = self.service.name, self._process.returncode
        who = f"the {name}" if name == self.service.command else name
        if status == -signal.SIGKILL:
            return f"{who} was killed (SIGKILL)" + ("" if self._was_hung else ", perhaps for lack of memory")
        return f"{who} ended: " + (f"exit status {status}" if status >= 0 else str(signal.strsignal(-status)))

    def send_signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def stop_now(self) -> None:
        """Stop without draining: SIGINT, or SIGTERM for a starting service, where SIGINT would print a traceback."""
        self.send_signal(signal.SIGINT if self._last_beat_ns or self._status.heartbeat.exists() else signal.SIGTERM)

    def disown(self) -> None:
        """Lets go of the process in a fork of ours, whose copy of the pipe would hide our death from it."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._process = None

    def kill_as_hung(self) -> None:
        self._was_hung = True
        self.reap(0)

    def reap(self, timeout_s: float) -> None:
        """Wait for the process to end, then kill its process group."""
        if self._process is None or self._process.stdin is None or self._process.stdin.closed:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()


@contextmanager
def _running_on(cores: Collection[int]) -> Iterator[None]:
    """Sets this process's CPU affinity for the block, so that a child inherits it before it starts a thread."""
    if not cores:
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own.intersection(cores) or own)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
