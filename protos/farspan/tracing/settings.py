"""Finds the OTLP endpoint, without importing the SDK, which a process that does not trace never loads."""

import logging
import os
from urllib.parse import urlsplit

from farspan.common.errors import StartupError

logger = logging.getLogger(__name__)

_SCHEMES = {"http": "http", "grpc": "http", "https": "https", "grpcs": "https"}


def find_endpoint(flag: str | None) -> str | None:
    """The collector as `http://HOST:PORT`, or `https://` for TLS. None turns tracing off."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if flag:
        return _as_url(flag, "--otlp-traces-endpoint")
    endpoint = _variable("ENDPOINT")
    if not endpoint or "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"):
        return None
    if (protocol := _variable("PROTOCOL") or "grpc") != "grpc":  # often set for a whole machine, so not an error
        logger.warning("tracing is off: OTEL_EXPORTER_OTLP_PROTOCOL asks for %s, and only grpc is supported", protocol)
        return None
    return _as_url(endpoint, "OTEL_EXPORTER_OTLP_ENDPOINT")


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _as_url(text: str, source: str) -> str:
    default_scheme = "https" if (_variable("INSECURE") or "").lower() == "false" else "http"
    try:
        url = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        if url.scheme in _SCHEMES and url.hostname and url.port != 0 and url.username is None:
            return f"{_SCHEMES[url.scheme]}://{url.netloc}"
    except ValueError:
        pass
    raise StartupError(f"{source} must be an OTLP gRPC endpoint: HOST:PORT, http://HOST:PORT or https://HOST:PORT")
