"""The page's static files. They hold no data, so they need no API key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def _static_files() -> dict[str, tuple[str, bytes]]:
    """Each file's content type and content, by route."""
    return {
        "/" if file.name == "index.html" else f"/web/{file.name}": (content_type, file.read_bytes())
        for file in (files("farspan.services.gateway.web") / "static").iterdir()
        if (content_type := _CONTENT_TYPES.get(PurePath(file.name).suffix))
    }


def static_response(path: str) -> web.Response | None:
    """None if `path` is not one of the files."""
    if (found := _static_files().get(path)) is None:
        return None
    return web.Response(body=found[1], headers=_HEADERS, content_type=found[0], charset="utf-8")
