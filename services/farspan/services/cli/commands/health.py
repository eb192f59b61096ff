"""`farspan health`."""

import sys
from argparse import Namespace

from farspan.common.errors import StartupError
from farspan.rpc.addresses import bracket_ipv6
from farspan.services.cli.commands.common import SERVICE_SSL_FLAGS, SSL, SSL_CA_CERTS, service_tls_of
from farspan.services.cli.flags import Command, Flag, seconds, switch

_FLAGS = (
    Flag("address", "any service's gRPC address, as HOST:PORT or unix:PATH", default="127.0.0.1:50051"),
    Flag("--timeout", "the seconds to wait for an answer", seconds, 5.0),
    SSL,
    SSL_CA_CERTS,
    Flag("--service-ssl", "connect as one service does to another, with the --service-ssl-* settings", switch, False),
    *SERVICE_SSL_FLAGS,
)


def _run(args: Namespace) -> None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from farspan.rpc.channels import CHANNEL_OPTIONS
    from farspan.rpc.tls import blocking_channel

    address = bracket_ipv6(args.address)
    if not args.service_ssl:
        channel = blocking_channel(address, args.ssl, args.ssl_ca_certs)
    elif tls := service_tls_of(args):
        channel = grpc.secure_channel(address, tls.channel, CHANNEL_OPTIONS + tls.channel_options)
    else:
        raise StartupError("--service-ssl needs --service-ssl-certfile and --service-ssl-ca-certs")
    with channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=args.timeout)
        except grpc.RpcError as error:
            sys.exit(f"farspan: no answer from {args.address}: {error.details()}")
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        sys.exit(f"farspan: {args.address} is not serving")
    print("serving")


COMMAND = Command("health", "Exit with status 0 if a service is serving, and otherwise 1.", _FLAGS, _run)
