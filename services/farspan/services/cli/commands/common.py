"""The flags that several commands share."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from farspan.services.cli.flags import Command, Flag, port

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
INNER_ADDRESSES = {"worker": "127.0.0.1:50052", "preprocessor": "127.0.0.1:50053", "parser": "127.0.0.1:50054"}

MODEL = Flag("model", "a Hugging Face hub name or a folder", default=DEFAULT_MODEL)
TOKENIZER = Flag("--tokenizer", "a hub name or folder to take the tokenizer and chat template from, in place of MODEL")
HOST = Flag("--host", "the server's address", default="127.0.0.1")
GRPC_PORT = Flag("--grpc-port", "the gRPC port", port, 50051)


def inner_service(name: str, flags: Iterable[Flag], run: Callable[[Namespace], None]) -> Command:
    """The command of a service behind the gateway: `flags`, and those that every such service has."""
    listen = Flag("--listen", "HOST:PORT or unix:PATH", default=INNER_ADDRESSES[name])
    return Command(name, f"Run the {name} alone.", (listen, *flags), run)


def values_of(flags: Iterable[Flag], args: Namespace) -> dict[str, Any]:
    return {flag.dest: getattr(args, flag.dest) for flag in flags}
