"""A service's side of its bond with the supervisor. Under no supervisor, none of this does anything."""

import os
import shutil
import threading
from pathlib import Path

FOLDER_VARIABLE = "_FARSPAN_SUPERVISOR_FOLDER"


def error_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.error"


def leave_error(name: str, message: str) -> bool:
    """Hand a start-up error to the supervisor, which prints one though several services may meet the same."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        error_file(Path(folder), name).write_text(message, encoding="utf-8", errors="replace")
    return bool(folder)


def exit_with_supervisor() -> None:
    """The supervisor holds the other end of standard input, and the kernel closes it however the supervisor dies."""

    def watch(folder: str) -> None:
        while os.read(0, 1):
            pass
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    if folder := os.environ.get(FOLDER_VARIABLE):
        threading.Thread(target=watch, args=(folder,), name="supervisor-watch", daemon=True).start()
