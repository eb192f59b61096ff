"""The `farspan` command."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from farspan.common import logs, supervised
from farspan.common.errors import StartupError
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import Command, parse_command_line, to_environ, without_secrets


def main(argv: Sequence[str] | None = None) -> None:
    command, args = parse_command_line(COMMANDS, argv, os.environ)
    if argv is None:
        _hide_secrets(command, args)
    supervised.attach()
    _configure_process(command.name, args)
    try:
        command.run(args)
    except StartupError as error:
        if not supervised.leave_error(str(error)):
            print(f"farspan: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _hide_secrets(command: Command, args: Namespace) -> None:
    """Re-executes the command with its secrets in the environment, since any user can read a command line."""
    own = sys.argv[1:]
    public = without_secrets(command.flags, own, command.foreign)
    if public != own and sys.orig_argv[-len(own) :] == own:
        environ = {**os.environ, **to_environ(command.flags, vars(args))}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1 : -len(own)], *public], environ)


def _configure_process(name: str, args: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may have characters that the locale lacks
    logs.configure(supervised.own_name() or name, getattr(args, "log_level", "info"), getattr(args, "log_format", None))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions too
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's, which multiplies nothing here
    if name not in ("serve", "run-batch", "worker"):  # the cores are the model's
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # so that the weights' bar has the terminal
