"""One module a command: its flags, and what it runs. Commands import late, so each process loads only its own code."""

from farspan.services.cli.commands import (
    bench,
    chat,
    check,
    gateway,
    health,
    parser,
    plan,
    preprocessor,
    run_batch,
    serve,
    train_draft,
    worker,
)
from farspan.services.cli.commands.common import DEFAULT_MODEL

__all__ = ["COMMANDS", "DEFAULT_MODEL"]

COMMANDS = (
    serve.COMMAND,
    chat.COMMAND,
    run_batch.COMMAND,
    bench.COMMAND,
    plan.COMMAND,
    check.COMMAND,
    train_draft.COMMAND,
    health.COMMAND,
    worker.COMMAND,
    preprocessor.COMMAND,
    parser.COMMAND,
    gateway.COMMAND,
)
