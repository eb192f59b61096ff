"""`farspan run-batch`."""

import logging
import sys
from argparse import Namespace
from pathlib import Path

from farspan.common.errors import StartupError
from farspan.services.cli.commands import serve
from farspan.services.cli.flags import Command, Flag, size, to_argv, to_environ

logger = logging.getLogger(__name__)

# The settings of `serve` that a private server fixes, or that only outside clients need.
PRIVATE_SETTINGS = frozenset(
    {
        "host",
        "port",
        "grpc_port",
        "api_key",
        "allowed_origins",
        "root_path",
        "ssl_certfile",
        "ssl_keyfile",
        "shutdown_timeout",
    }
)
MAX_CONCURRENCY = Flag("--max-concurrency", "the most requests open at once", size, 256)

_SERVE_FLAGS = tuple(flag for flag in serve.COMMAND.flags if flag.dest not in PRIVATE_SETTINGS)
_FLAGS = (
    Flag("--input-file", "the requests, as JSON Lines in OpenAI's batch format", aliases=("-i",)),
    Flag("--output-file", "where the results go; a run resumes from those that it has", aliases=("-o",)),
    MAX_CONCURRENCY,
    *_SERVE_FLAGS,
)


def _run(args: Namespace) -> None:
    for name, path in (("-i", args.input_file), ("-o", args.output_file)):
        if not path:
            raise StartupError(f"{name} is missing: farspan run-batch -i IN.jsonl -o OUT.jsonl --model MODEL")
        if path.startswith(("http://", "https://")):
            raise StartupError(f"{name} takes a local file, not a URL")
    if args.max_concurrency < 1:
        raise StartupError("--max-concurrency must be at least 1")
    from farspan.services.offline.batch import run_batch
    from farspan.services.offline.server import PrivateServer

    def start_server() -> PrivateServer:
        if args.ignored_flags:
            logger.info("these flags of vLLM's have no effect: %s", " ".join(args.ignored_flags))
        values = vars(args) | {"config": None}  # its settings are among the values already
        return PrivateServer(to_argv(_SERVE_FLAGS, values), to_environ(_SERVE_FLAGS, values))

    input_path, output_path = Path(args.input_file).expanduser(), Path(args.output_file).expanduser()
    if run_batch(input_path, output_path, args.model, start_server, args.max_concurrency):
        sys.exit(1)


COMMAND = Command(
    "run-batch", "Answer a file of requests in OpenAI's batch format.", _FLAGS, _run, serve.COMMAND.foreign
)
