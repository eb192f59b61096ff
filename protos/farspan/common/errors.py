"""Start-up failures. This module imports nothing, so that any layer can raise one."""


class StartupError(ValueError):
    """A service cannot start. The message is one line that names the cause, and the CLI prints only that."""


def one_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
