"""Cross-origin requests: which web pages a browser lets call the API."""

from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def cors_headers(headers: Mapping[str, str], allowed_origins: Collection[str]) -> dict[str, str]:
    """A response's headers, given the request's. Pages on this machine are always allowed."""
    if (origin := headers.get("Origin")) is None:
        return {}
    if not (origin in allowed_origins or "*" in allowed_origins or _is_loopback(origin)):
        return {"Vary": "Origin"}
    allowed = {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "X-Request-Id, Retry-After"}
    if "Access-Control-Request-Method" in headers:
        allowed["Access-Control-Allow-Methods"] = "GET, POST"
        allowed["Access-Control-Allow-Headers"] = headers.get("Access-Control-Request-Headers", "")
        allowed["Access-Control-Max-Age"] = "600"
    return allowed | {"Vary": "Origin"}


def _is_loopback(origin: str) -> bool:
    try:
        return urlsplit(origin).hostname in _LOOPBACK_HOSTS
    except ValueError:
        return False
