"""`farspan serve`."""

from argparse import Namespace

from farspan.rpc.addresses import join_address, require_free
from farspan.rpc.startup import StartupError
from farspan.services.cli.commands import gateway, parser, preprocessor, worker
from farspan.services.cli.commands.common import INNER_ADDRESSES, MODEL, TOKENIZER
from farspan.services.cli.flags import Command, to_argv


def _run(args: Namespace) -> None:
    from farspan.services.cli.supervisor import Supervisor

    # Refuse what can be refused before anything is downloaded or loaded.
    worker.config_of(args)
    if args.port == args.grpc_port != 0:
        raise StartupError(f"--port and --grpc-port are both {args.port}")
    for number in (args.port, args.grpc_port):
        require_free(join_address(args.host, number))
    with Supervisor() as supervisor:
        addresses = {f"{name}_address": supervisor.address_of(name) for name in INNER_ADDRESSES}
        for service in (worker.COMMAND, preprocessor.COMMAND, parser.COMMAND, gateway.COMMAND):
            values = vars(args) | addresses | {"listen": supervisor.address_of(service.name)}
            supervisor.start(service.name, to_argv(service.flags, values))
        supervisor.wait()


COMMAND = Command(
    "serve", "Serve a model.", (MODEL, *gateway.FLAGS, *worker.FLAGS, TOKENIZER, *preprocessor.FLAGS), _run
)
