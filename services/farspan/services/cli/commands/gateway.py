"""`farspan gateway`."""

import re
from argparse import ArgumentTypeError, Namespace
from dataclasses import fields, replace
from typing import Any

from farspan.rpc.addresses import bracket_ipv6
from farspan.services.cli.commands.common import (
    API_KEY,
    GRPC_PORT,
    HOST,
    INNER_ADDRESSES,
    REDIS_URL,
    SHUTDOWN_TIMEOUT,
    service,
)
from farspan.services.cli.flags import Flag, port, seconds, size
from farspan.services.gateway.config import GatewayConfig

_DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(GatewayConfig)}


def _origin(text: str) -> str:
    origin = text.rstrip("/").lower()
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/]+", origin):
        raise ValueError("must be * or an origin, such as https://example.com:8443")
    return origin


def _metrics_prefix(text: str) -> str:
    if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*:?", text):
        raise ArgumentTypeError(f"{text!r} is not a name of letters, digits and underscores, such as vllm")
    return text.removesuffix(":")


# `farspan serve` has these too, and passes them on.
FLAGS = (
    HOST,
    Flag("--port", "the HTTP port", port, 8000),
    GRPC_PORT,
    Flag(
        "--served-model-name", "what requests call the model, in place of MODEL; replies have the first", is_lines=True
    ),
    replace(API_KEY, help="the keys, any of which a client sends as a bearer token", is_lines=True),
    Flag("--root-path", "a reverse proxy's prefix, such as /llm, under which the HTTP routes are served too"),
    Flag("--allowed-origins", "web pages that may call the API, beside loopback's; * is any", _origin, is_list=True),
    Flag("--ssl-certfile", "a PEM certificate chain; it turns TLS on for both ports"),
    Flag("--ssl-keyfile", "the certificate's private key, unless it is in the same file"),
    REDIS_URL,
    Flag("--routing-policy", "prefix or round-robin", default=_DEFAULTS["routing_policy"]),
    Flag(
        "--disaggregation-min-tokens",
        "the fewest uncached prompt tokens for which a prefill worker is used",
        size,
        _DEFAULTS["disaggregation_min_tokens"],
    ),
    Flag(
        "--worker-timeout",
        "treat a worker, parser or preprocessor as lost after this many seconds of silence",
        seconds,
        _DEFAULTS["worker_timeout_s"],
    ),
    Flag(
        "--failover-timeout",
        "the seconds that a request waits for a lost service",
        seconds,
        _DEFAULTS["failover_timeout_s"],
    ),
    Flag(
        "--client-timeout",
        "drop a client that neither sends nor reads for this many seconds",
        seconds,
        _DEFAULTS["client_timeout_s"],
    ),
    Flag(
        "--max-num-queued-reqs",
        "refuse a request when this many are waiting or running; each of n choices counts",
        size,
        _DEFAULTS["max_queued_requests"],
    ),
    SHUTDOWN_TIMEOUT,
    Flag("--metrics-port", "a further port that serves only /metrics, with no key and no TLS", port),
    Flag("--metrics-prefix", "vllm adds the totals under vLLM's names", _metrics_prefix, _DEFAULTS["metrics_prefix"]),
)
_ADDRESS_FLAGS = (
    Flag(
        "--worker-address",
        f"where workers listen; unset finds them in Redis, or with no Redis is {INNER_ADDRESSES['worker']}",
        bracket_ipv6,
        is_list=True,
    ),
    Flag("--preprocessor-address", "where the preprocessor listens", bracket_ipv6, INNER_ADDRESSES["preprocessor"]),
    Flag("--parser-address", "where the parser listens", bracket_ipv6, INNER_ADDRESSES["parser"]),
)


def _run(args: Namespace) -> None:
    workers = args.worker_address or (() if args.redis_url else (INNER_ADDRESSES["worker"],))
    name, *other_names = (args.served_model_name or "").split("\n")
    key, *other_keys = (args.api_key or "").split("\n")
    root_path = (args.root_path or "").strip("/")
    config = GatewayConfig(
        worker_addresses=tuple(dict.fromkeys(workers)),
        preprocessor_address=args.preprocessor_address,
        parser_address=args.parser_address,
        host=args.host,
        port=args.port,
        grpc_port=args.grpc_port,
        metrics_port=args.metrics_port,
        metrics_prefix=args.metrics_prefix,
        served_model_name=name or None,
        other_model_names=tuple(other_names),
        root_path=root_path and f"/{root_path}",
        redis_url=args.redis_url,
        routing_policy=args.routing_policy,
        disaggregation_min_tokens=args.disaggregation_min_tokens,
        worker_timeout_s=args.worker_timeout,
        failover_timeout_s=args.failover_timeout,
        client_timeout_s=args.client_timeout,
        shutdown_timeout_s=args.shutdown_timeout,
        max_queued_requests=args.max_num_queued_reqs,
        api_key=key or None,
        other_api_keys=tuple(other_keys),
        allowed_origins=args.allowed_origins or (),
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
    )
    from farspan.services.gateway.service import run_gateway

    run_gateway(config)


COMMAND = service("gateway", (*FLAGS, *_ADDRESS_FLAGS), _run)
