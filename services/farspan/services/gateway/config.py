"""A gateway's settings."""

import re
from dataclasses import dataclass, field

from farspan.common.errors import StartupError
from farspan.common.limits import DEFAULT_QUEUE_LENGTH

ROUTING_POLICIES = ("prefix", "round-robin")

_MIN_WORKER_TIMEOUT_S = 2.0  # several heartbeats


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    preprocessor_address: str = ""
    parser_address: str = ""
    host: str = "127.0.0.1"
    port: int = 0  # HTTP; 0 takes a free one
    grpc_port: int = 0
    metrics_port: int | None = None  # serves /metrics with no key
    metrics_prefix: str = "farspan"  # another one adds the totals under it
    served_model_name: str | None = None
    worker_addresses: tuple[str, ...] = ()  # in addition to those that Redis lists
    redis_url: str | None = field(default=None, repr=False)
    routing_policy: str = "prefix"
    disaggregation_min_tokens: int = 2048  # a prompt with fewer uncached tokens stays on its decode worker
    worker_timeout_s: float = 10.0  # a service that is silent for this long counts as down
    failover_timeout_s: float = 15.0  # how long a request waits for a lost service to come back
    client_timeout_s: float = 60.0  # how long a client may keep the gateway waiting to send or to read
    shutdown_timeout_s: float = 30.0
    max_queued_requests: int = DEFAULT_QUEUE_LENGTH  # waiting or running; each choice counts
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()  # of web pages, beside those on loopback; "*" is any
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # None if the key is in ssl_certfile
    keep_alive_s: float = 10.0  # a stream that is idle for this long gets a keep-alive
    other_api_keys: tuple[str, ...] = field(default=(), repr=False)  # each is as good as api_key
    other_model_names: tuple[str, ...] = ()  # that requests may use; replies and metrics have served_model_name
    root_path: str = ""  # such as "/llm"; the HTTP routes are served under it too

    def __post_init__(self) -> None:
        if self.routing_policy not in ROUTING_POLICIES:
            raise StartupError(f"--routing-policy must be {' or '.join(ROUTING_POLICIES)}, not {self.routing_policy!r}")
        if self.worker_timeout_s < _MIN_WORKER_TIMEOUT_S:
            raise StartupError(f"--worker-timeout must be at least {_MIN_WORKER_TIMEOUT_S:g} seconds")
        if self.client_timeout_s <= 0:
            raise StartupError("--client-timeout must be above 0")
        if self.max_queued_requests < 1:
            raise StartupError("--max-num-queued-reqs must be at least 1")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", self.root_path, re.ASCII):
            raise StartupError(f"--root-path must be a plain path, such as /llm, not {self.root_path!r}")
        if self.root_path in ("/v1", "/health", "/metrics"):
            raise StartupError(f"--root-path cannot be {self.root_path}, which the API itself uses")

    @property
    def api_keys(self) -> tuple[str, ...]:
        return tuple(key for key in (self.api_key, *self.other_api_keys) if key)
