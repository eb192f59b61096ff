"""`farspan chat`."""

from argparse import Namespace

from farspan.rpc.addresses import join_address
from farspan.services.cli.commands.common import API_KEY, GRPC_PORT, HOST, SSL, SSL_CA_CERTS
from farspan.services.cli.flags import Command, Flag, size

_FLAGS = (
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
    run_chat(join_address(args.host, args.grpc_port), access, args.system_prompt, args.quick, args.attach, options)


COMMAND = Command("chat", "Talk to a running server.", _FLAGS, _run)
