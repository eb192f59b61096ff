"""`farspan chat`."""

from argparse import ArgumentTypeError, Namespace
from contextlib import suppress
from urllib.parse import urlsplit

from farspan.common.errors import StartupError
from farspan.rpc.addresses import join_address
from farspan.services.cli.commands.common import API_KEY, GRPC_PORT, HOST, SSL, SSL_CA_CERTS
from farspan.services.cli.flags import Command, Flag, size


def _url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.username is not None:
            raise ArgumentTypeError("it may not hold a user or a password; use --api-key")
        if (
            url.scheme in ("http", "https", "grpc", "grpcs")
            and url.hostname
            and url.port != 0
            and " " not in text.strip()
        ):
            return url.geturl()
    raise ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000/v1 or grpc://127.0.0.1:50051")


_FLAGS = (
    Flag("--url", "the server's http(s):// or grpc(s):// URL, in place of --host and --grpc-port", _url),
    HOST,
    GRPC_PORT,
    API_KEY,
    SSL,
    SSL_CA_CERTS,
    Flag("--quick", "send this one message, print the reply and exit"),
    Flag("--attach", "images or videos to send with the first message", default=(), is_list=True),
    Flag("--system-prompt", "a system message to begin with"),
    Flag("--temperature", "0 is greedy; unset takes the model's default", float),
    Flag("--max-tokens", "the most tokens in a reply", size),
    Flag("--thinking-mode", "enabled, disabled or adaptive; unset takes the model's default"),
    Flag("--seed", "makes the replies repeatable", int),
)


def _run(args: Namespace) -> None:
    from farspan.services.cli.chat_session import run_chat

    options = {name: getattr(args, name) for name in ("temperature", "max_tokens", "seed", "thinking_mode")}
    access = {"api_key": args.api_key, "tls": args.ssl, "ca_certs": args.ssl_ca_certs}
    address = args.url or join_address(args.host, args.grpc_port)
    if address.startswith("http://") and (args.ssl or args.ssl_ca_certs):
        raise StartupError("--ssl and --ssl-ca-certs need a --url that begins with https://")
    run_chat(address, access, args.system_prompt, args.quick, args.attach, options)


COMMAND = Command("chat", "Talk to a running server.", _FLAGS, _run)
