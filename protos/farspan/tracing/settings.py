"""Finds the OTLP endpoint, without importing the SDK, which a process that does not trace never loads."""

import logging
import os
from urllib.parse import SplitResult, urlsplit

from farspan.common.errors import StartupError

logger = logging.getLogger(__name__)

_SCHEMES = {"http": "http", "grpc": "http", "https": "https", "grpcs": "https"}
_GRPC, _HTTP = "grpc", "http/protobuf"
_TRACES_PATH = "/v1/traces"


def find_endpoint(flag: str | None) -> str | None:
    """The collector's URL, which has a path for OTLP/HTTP and none for gRPC. None turns tracing off."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if flag:
        # OTEL_EXPORTER_OTLP_PROTOCOL is often set for a whole machine, and describes another collector.
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        if protocol and protocol not in (_GRPC, _HTTP):
            raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be {_GRPC} or {_HTTP}, not {protocol!r}")
        url = _parse(flag, "--otlp-traces-endpoint")
        return _join(url, protocol, url.path if url.path.strip("/") else _TRACES_PATH)
    endpoint, protocol = _variable("ENDPOINT"), _variable("PROTOCOL")
    if not endpoint or "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"):
        return None
    if protocol and protocol not in (_GRPC, _HTTP):
        logger.warning("tracing is off: OTEL_EXPORTER_OTLP_PROTOCOL must be %s or %s, not %s", _GRPC, _HTTP, protocol)
        return None
    url = _parse(endpoint, "OTEL_EXPORTER_OTLP_ENDPOINT")
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):  # a whole URL, where the other variable is a base
        return _join(url, protocol, url.path or "/")
    return _join(url, protocol, url.path.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH)


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _parse(text: str, source: str) -> SplitResult:
    default_scheme = "https" if (_variable("INSECURE") or "").lower() == "false" else "http"
    try:
        url = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        if url.scheme in _SCHEMES and url.hostname and url.port != 0 and url.username is None:
            return url
    except ValueError:
        pass
    raise StartupError(f"{source} must be HOST:PORT or a URL for OTLP over gRPC, or a URL that ends in {_TRACES_PATH}")


def _join(url: SplitResult, protocol: str | None, http_path: str) -> str:
    is_http = protocol == _HTTP if protocol else url.path.rstrip("/").endswith(_TRACES_PATH)
    if is_http and not url.scheme.startswith("grpc"):
        return url._replace(path=http_path).geturl()
    return f"{_SCHEMES[url.scheme]}://{url.netloc}"
