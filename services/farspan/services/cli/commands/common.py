"""The flags that several commands share."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from farspan.common import logs
from farspan.common.errors import StartupError
from farspan.rpc.addresses import bracket_ipv6, is_local
from farspan.services.cli.flags import Automatic, Command, Flag, port, seconds, switch, token

if TYPE_CHECKING:
    from farspan.rpc.service_tls import ServiceTls

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
INNER_ADDRESSES = {"worker": "127.0.0.1:50052", "preprocessor": "127.0.0.1:50053", "parser": "127.0.0.1:50054"}
_JOBS = {
    "worker": "the model, from token ids to token ids",
    "preprocessor": "messages and media to token ids",
    "parser": "token ids to text, reasoning and tool calls",
    "gateway": "the HTTP and gRPC API, in front of the other three",
}

MODEL = Flag("model", "a Hugging Face hub name or a folder", default=DEFAULT_MODEL, aliases=("--model",))
TOKENIZER = Flag("--tokenizer", "a hub name or folder to take the tokenizer and chat template from, in place of MODEL")
REVISION = Flag("--revision", "the branch, tag or commit of MODEL on the hub; unset is main")
DOWNLOAD_DIR = Flag("--download-dir", "the folder for the hub's files, in place of the Hugging Face cache")
TOKENIZER_REVISION = Flag(
    "--tokenizer-revision", "the tokenizer's revision; unset is MODEL's, or main for another --tokenizer"
)
HOST = Flag("--host", "the server's address", default="127.0.0.1")
GRPC_PORT = Flag("--grpc-port", "the gRPC port", port, 50051)
API_KEY = Flag("--api-key", "the key that clients send as a bearer token", token, is_secret=True)
REDIS_URL = Flag("--redis-url", "a Redis for the prefix index, in which gateways also find workers", is_secret=True)
SSL = Flag("--ssl", "connect with TLS, as --ssl-ca-certs implies", switch, False)
SSL_CA_CERTS = Flag("--ssl-ca-certs", "a PEM file of the authorities to trust in place of the system's")
SHUTDOWN_TIMEOUT = Flag("--shutdown-timeout", "the seconds that open requests get to end after SIGTERM", seconds, 30.0)
OTLP_TRACES_ENDPOINT = Flag("--otlp-traces-endpoint", "where to send traces: HOST:PORT for gRPC, or URL/v1/traces")
SERVICE_SECRET = Flag(
    "--service-secret", "the token that services require of each other over TCP", token, is_secret=True
)
SERVICE_SSL_FLAGS = (
    Flag("--service-ssl-certfile", "a PEM certificate chain; it turns on mutual TLS between services, over TCP"),
    Flag("--service-ssl-keyfile", "that certificate's private key, unless it is in the same file"),
    Flag("--service-ssl-ca-certs", "a PEM file of the authorities that sign the services' certificates"),
    Flag("--service-ssl-server-name", "the name that services' certificates must have; unset is each address's host"),
)


def _one_of(choices: tuple[str, ...]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text.lower() not in choices:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return convert


LOG_FLAGS = (
    Flag("--log-level", f"the least severe lines to log: {', '.join(logs.LEVELS)}", _one_of(logs.LEVELS), "info"),
    Flag("--log-format", "text, or json for one object a line", _one_of(logs.FORMATS), "text"),
)


def service_tls_of(args: Namespace) -> "ServiceTls | None":
    if not any(values_of(SERVICE_SSL_FLAGS, args).values()):
        return None
    if not (args.service_ssl_certfile and args.service_ssl_ca_certs):
        raise StartupError("TLS between services needs both --service-ssl-certfile and --service-ssl-ca-certs")
    from farspan.rpc.tls import load_service_tls

    return load_service_tls(*values_of(SERVICE_SSL_FLAGS, args).values())


def service(name: str, flags: Iterable[Flag], run: Callable[[Namespace], None]) -> Command:
    """The command of one of the four services, with tracing, the shared secret and TLS set up around `run`."""

    def run_service(args: Namespace) -> None:
        from farspan import tracing
        from farspan.rpc import auth
        from farspan.rpc.service_tls import set_service_tls

        auth.set_service_secret(args.service_secret)
        set_service_tls(service_tls_of(args))
        with tracing.exporting(name, args.otlp_traces_endpoint):
            run(args)

    text = f"Run one service: {_JOBS[name]}."
    return Command(
        name, text, (*flags, SERVICE_SECRET, *SERVICE_SSL_FLAGS, OTLP_TRACES_ENDPOINT, *LOG_FLAGS), run_service
    )


def inner_service(name: str, flags: Iterable[Flag], run: Callable[[Namespace], None]) -> Command:
    """The command of a service behind the gateway: `flags`, and those that every such service has."""
    listen = Flag("--listen", "HOST:PORT or unix:PATH", bracket_ipv6, default=INNER_ADDRESSES[name])

    def run_guarded(args: Namespace) -> None:
        if not args.service_secret and not is_local(args.listen):
            raise StartupError(
                f"--listen {args.listen} is neither loopback nor unix:PATH, so it needs a secret: "
                f"give every service the same {SERVICE_SECRET.variable}"
            )
        run(args)

    return service(name, (listen, *flags, DOWNLOAD_DIR), run_guarded)


def values_of(flags: Iterable[Flag], args: Namespace) -> dict[str, Any]:
    values = {flag.dest: getattr(args, flag.dest) for flag in flags}
    return {dest: None if value is Automatic.AUTO else value for dest, value in values.items()}
