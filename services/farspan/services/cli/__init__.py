"""The `farspan` command."""

import logging
import os
import sys
from collections.abc import Sequence

from farspan.rpc.startup import StartupError
from farspan.services.cli import supervised
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line


def main(argv: Sequence[str] | None = None) -> None:
    command, args = parse_command_line(COMMANDS, argv, os.environ)
    _configure_process(command.name)
    supervised.exit_with_supervisor()
    try:
        command.run(args)
    except StartupError as error:
        if not supervised.leave_error(command.name, str(error)):
            print(f"farspan: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _configure_process(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("farspan").setLevel(logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions too
    if name not in ("serve", "worker"):  # the cores are the model's
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # so that the weights' bar has the terminal
