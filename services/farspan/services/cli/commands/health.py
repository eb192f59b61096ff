"""`farspan health`."""

import sys
from argparse import Namespace

from farspan.services.cli.commands.common import SSL, SSL_CA_CERTS
from farspan.services.cli.flags import Command, Flag, seconds

_FLAGS = (
    Flag("address", "any service's gRPC address, as HOST:PORT or unix:PATH", default="127.0.0.1:50051"),
    Flag("--timeout", "the seconds to wait for an answer", seconds, 5.0),
    SSL,
    SSL_CA_CERTS,
)


def _run(args: Namespace) -> None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from farspan.rpc.tls import blocking_channel

    with blocking_channel(args.address, args.ssl, args.ssl_ca_certs) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=args.timeout)
        except grpc.RpcError as error:
            sys.exit(f"farspan: no answer from {args.address}: {error.details()}")
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        sys.exit(f"farspan: {args.address} is not serving")
    print("serving")


COMMAND = Command("health", "Exit with status 0 if a service is serving, and otherwise 1.", _FLAGS, _run)
