"""How a service reports to its supervisor. Without a supervisor, the reports go nowhere."""

import os
import shutil
import stat
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "_FARSPAN_SUPERVISED_AS"
HEARTBEAT_INTERVAL_S = 2.0


@dataclass(frozen=True, slots=True)
class StatusFiles:
    """The files through which one service reports to the supervisor."""

    path: Path  # the supervisor's folder, and the service's name

    @property
    def error(self) -> Path:
        return self.path.with_suffix(".error")

    @property
    def heartbeat(self) -> Path:
        """A file that is created once the service listens, and touched for as long as it is healthy."""
        return self.path.with_suffix(".alive")

    @property
    def restart_flags(self) -> Path:
        return self.path.with_suffix(".flags")

    @property
    def services(self) -> Path:
        """A link to the folder of its own services, if it is a supervisor itself."""
        return self.path.with_suffix(".services")


_status: StatusFiles | None = None
_restart_flags: Sequence[str] = ()


def is_private_folder(path: Path) -> bool:
    """Whether it is a folder that only this user can enter. Once one is removed, anybody may take its name."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def attach() -> None:
    """Exit when the supervisor does."""
    global _status
    if path := os.environ.pop(VARIABLE, None):  # the service's own children are not the supervisor's
        _status = StatusFiles(Path(path))
        exit_with_parent(lambda: shutil.rmtree(Path(path).parent, ignore_errors=True))


def exit_with_parent(clean_up: Callable[[], None] = lambda: None) -> None:
    """Exit when standard input closes. The parent holds its other end, which closes however the parent dies."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def own_name() -> str | None:
    """This service's name under the supervisor, such as `worker-1`."""
    return _status.path.name if _status else None


def has_folder() -> bool:
    """Whether there is a supervisor, and its folder is in place."""
    return _status is not None and is_private_folder(_status.path.parent)


def leave_error(message: str) -> bool:
    """Hand a start-up error to the supervisor, which prints only the first. False if it cannot be handed over."""
    if _status is None or not has_folder():
        return False
    _status.error.write_text(message, encoding="utf-8", errors="replace")
    return True


def link_services(folder: Path) -> None:
    """Report where this process, a supervisor, keeps its services' files."""
    if _status and has_folder():
        _status.services.symlink_to(folder)


def beat() -> None:
    """Report that this service is healthy, and put back its files if they were removed."""
    if _status and has_folder():
        with suppress(OSError):
            if _restart_flags and not _status.restart_flags.exists():
                _status.restart_flags.write_text("\n".join(_restart_flags))
            _status.heartbeat.touch()


def restart_with(flags: Sequence[str]) -> None:
    """Have these flags added if the service is restarted."""
    global _restart_flags
    _restart_flags = flags
    if _status and has_folder():
        _status.restart_flags.write_text("\n".join(flags))
