"""A service's side of its bond with the supervisor. Under no supervisor, none of this does anything."""

import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "_FARSPAN_SUPERVISED_AS"
HEARTBEAT_INTERVAL_S = 2.0


@dataclass(frozen=True, slots=True)
class Mailbox:
    """The files through which one service reports to the supervisor."""

    path: Path  # the supervisor's folder, and the service's name

    @property
    def error(self) -> Path:
        return self.path.with_suffix(".error")

    @property
    def heartbeat(self) -> Path:
        """It exists once the service has listened, and its time moves for as long as the service is well."""
        return self.path.with_suffix(".alive")

    @property
    def restart_flags(self) -> Path:
        return self.path.with_suffix(".flags")


_mailbox: Mailbox | None = None


def attach() -> None:
    """Exit when the supervisor does. It holds the other end of standard input, which closes however it dies."""
    global _mailbox

    def watch(folder: Path) -> None:
        while os.read(0, 1):
            pass
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    if path := os.environ.pop(VARIABLE, None):  # the service's own children are not the supervisor's
        _mailbox = Mailbox(Path(path))
        threading.Thread(target=watch, args=(_mailbox.path.parent,), name="supervisor-watch", daemon=True).start()


def own_name() -> str | None:
    """Such as `worker-1`."""
    return _mailbox.path.name if _mailbox else None


def leave_error(message: str) -> bool:
    """Hand a start-up error to the supervisor, which prints one though several services may meet the same."""
    if _mailbox:
        _mailbox.error.write_text(message, encoding="utf-8", errors="replace")
    return _mailbox is not None


def beat() -> None:
    if _mailbox:
        with suppress(OSError):
            _mailbox.heartbeat.touch()


def restart_with(flags: Sequence[str]) -> None:
    """Have these flags added if the service is restarted."""
    if _mailbox:
        _mailbox.restart_flags.write_text("\n".join(flags))
