"""A gateway's settings."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    worker_address: str
    preprocessor_address: str
    parser_address: str
    host: str
    port: int  # HTTP; 0 takes a free one
    grpc_port: int
    served_model_name: str | None = None
    sse_keep_alive_s: float = 10.0  # proxies cut a silent stream at 60 s, and a long prefill is silent
