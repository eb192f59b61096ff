"""`farspan gateway`."""

from argparse import Namespace

from farspan.services.cli.commands.common import GRPC_PORT, HOST, INNER_ADDRESSES, values_of
from farspan.services.cli.flags import Command, Flag, port

# `farspan serve` has these too, and passes them on.
FLAGS = (
    HOST,
    Flag("--port", "the HTTP port", port, 8000),
    GRPC_PORT,
    Flag("--served-model-name", "what requests call the model, in place of MODEL"),
)
_ADDRESS_FLAGS = tuple(
    Flag(f"--{name}-address", f"where the {name} listens", default=address) for name, address in INNER_ADDRESSES.items()
)


def _run(args: Namespace) -> None:
    from farspan.services.gateway.config import GatewayConfig
    from farspan.services.gateway.service import run_gateway

    run_gateway(GatewayConfig(**values_of((*FLAGS, *_ADDRESS_FLAGS), args)))


COMMAND = Command("gateway", "Run the gateway alone.", (*FLAGS, *_ADDRESS_FLAGS), _run)
