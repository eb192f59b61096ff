"""Downloads media from the hosts that the operator has allowed, and from nowhere else."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
from yarl import URL

from farspan import tracing
from farspan.services.preprocessor.media.allowed_hosts import AllowedHosts
from farspan.services.preprocessor.media.limits import MAX_DOWNLOAD_BYTES, BadMedia, MediaTooLarge, check_file_bytes
from farspan.services.preprocessor.media.parts import MediaPart, is_data_url

_TIMEOUT_S = 30.0
_MAX_REDIRECTS = 5
_MAX_CONNECTIONS = 8  # for one request
_MAX_REQUESTS = 8  # that hold downloads: a request of a few bytes can fetch hundreds of megabytes
_REDIRECTS = (301, 302, 303, 307, 308)
# aiohttp's own messages quote the other end's bytes and name the proxy, so a client is given these. The first fit wins.
_FAILURES: dict[type[Exception], str] = {
    aiohttp.ClientProxyConnectionError: "the server's proxy cannot be reached",
    aiohttp.ClientHttpProxyError: "the server's proxy refused to connect to its host",
    aiohttp.ClientConnectorCertificateError: "its host's TLS certificate is not trusted",
    aiohttp.ClientSSLError: "the TLS handshake failed",
    aiohttp.ClientConnectorError: "its host cannot be reached",
    aiohttp.ClientPayloadError: "the reply is cut off or damaged",
    aiohttp.ClientResponseError: "the reply is not valid HTTP",
    ValueError: "its URL is not valid",
    aiohttp.ClientError: "the connection was lost",
}


class MediaFetcher:
    def __init__(self, allowed: AllowedHosts, timeout_s: float = _TIMEOUT_S) -> None:
        """`timeout_s` is for all of a request's downloads together."""
        self._allowed = allowed
        self._timeout_s = timeout_s
        self._download_slots = asyncio.Semaphore(_MAX_REQUESTS)

    @asynccontextmanager
    async def fetched(self, parts: Iterable[MediaPart]) -> AsyncIterator[None]:
        """Replaces each web URL in `parts` with its file. Nothing is requested unless every URL is allowed."""
        wanted = []
        for part in parts:
            if part.source.HasField("url") and not is_data_url(text := part.source.url):
                with part.as_request_error():
                    wanted.append((part, self._checked(text)))
        if not wanted:
            yield
            return
        async with self._download_slots:
            with tracing.span("fetch", {"farspan.media.files": len(wanted)}):
                await self._download_all(wanted)
            yield

    async def _download_all(self, wanted: Sequence[tuple[MediaPart, URL]]) -> None:
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        budget = _Budget(MAX_DOWNLOAD_BYTES)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as session:

            async def fill(part: MediaPart, url: URL) -> None:
                with part.as_request_error():
                    try:
                        async with asyncio.timeout_at(deadline):
                            part.source.data = await self._download(session, part, url, budget)
                    except TimeoutError:
                        raise BadMedia(f"could not be fetched within {self._timeout_s:g} s") from None
                    except (aiohttp.ClientError, ValueError) as error:
                        cause = next(text for kind, text in _FAILURES.items() if isinstance(error, kind))
                        raise BadMedia(f"could not be fetched: {cause}") from None

            try:
                async with asyncio.TaskGroup() as group:
                    for part, url in wanted:
                        group.create_task(fill(part, url))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _download(self, session: aiohttp.ClientSession, part: MediaPart, url: URL, budget: "_Budget") -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False, proxy=_proxy_for(url)) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = self._checked(response.headers["Location"], redirected_from=url)
                    continue
                if response.status != 200:
                    raise BadMedia(f"could not be fetched: {url.host} answered with status {response.status}")
                check_file_bytes(part.kind, response.content_length or 0)
                body = bytearray()
                async for chunk in response.content.iter_any():
                    budget.take(len(chunk))
                    body += chunk
                    check_file_bytes(part.kind, len(body))
                return bytes(body)
        raise BadMedia(f"could not be fetched: it is redirected more than {_MAX_REDIRECTS} times")

    def _checked(self, text: str, redirected_from: URL | None = None) -> URL:
        """Parses a URL and checks its host. The same object is then requested, so it cannot be read two ways."""
        subject = "has a URL" if redirected_from is None else "is redirected to a URL"
        try:
            url = URL(text.strip()) if redirected_from is None else redirected_from.join(URL(text))
            host = url.host
        except ValueError:
            raise BadMedia(f"{subject} that is not valid") from None
        if url.scheme not in ("http", "https") or not host:
            other = ", nor a data URL (data:TYPE;base64,DATA)" if redirected_from is None else ""
            raise BadMedia(f"{subject} that is not http or https{other}")
        if not self._allowed.allows(url):
            place = f"{host[:100]}:{url.port}" if redirected_from is None else "another host"
            raise BadMedia(f"{subject} on {place}, which the server's --allowed-media-domains does not list")
        return url


def _proxy_for(url: URL) -> URL | None:
    """The proxy that the environment names. aiohttp's `trust_env` would also send hosts the passwords in ~/.netrc."""
    proxy = getproxies_environment().get(url.scheme)
    if not proxy or proxy_bypass(f"{url.raw_host}:{url.port}"):
        return None
    with suppress(ValueError):
        if (parsed := URL(proxy if "://" in proxy else f"http://{proxy}")).scheme in ("http", "https") and parsed.host:
            return parsed
    raise BadMedia(f"could not be fetched: the server's {url.scheme.upper()}_PROXY is not an http or https URL")


class _Budget:
    """The bytes that one request may still download."""

    def __init__(self, num_bytes: int) -> None:
        self._limit = self._left = num_bytes

    def take(self, num_bytes: int) -> None:
        self._left -= num_bytes
        if self._left < 0:
            raise MediaTooLarge(f"takes the request's downloads over the limit of {self._limit >> 20} MiB")
