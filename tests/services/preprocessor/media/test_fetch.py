"""Every URL here names a mock that the test starts on loopback, or a file that it writes."""

import asyncio
import base64
import os
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.media import fetch
from farspan.services.preprocessor.media.allowed_hosts import AllowedHosts
from farspan.services.preprocessor.media.fetch import MediaFetcher
from farspan.services.preprocessor.media.parts import find_media
from tests.support.media_files import request_for, url_part
from tests.support.scripted import until


class Mock:
    def __init__(self):
        self.requests = []
        self.server = RawTestServer(self._answer, host="127.0.0.1", handler_cancellation=True)

    @property
    def place(self):
        return f"127.0.0.1:{self.server.port}"

    def url(self, path):
        return f"http://{self.place}/{path}"

    async def _answer(self, request):
        self.requests.append(request)
        match request.path:
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"], "Set-Cookie": "a=b"})
            case "/loop":
                return web.Response(status=307, headers={"Location": "loop"})
            case "/missing":
                return web.Response(status=404, text="private words")
            case "/endless" | "/stalled" | "/huge" | "/short":
                return await self._stream(request)
        return web.Response(body=request.path.encode())

    async def _stream(self, request):
        response = web.StreamResponse()
        response.content_length = {"/huge": 1 << 40, "/short": 100}.get(request.path)
        await response.prepare(request)
        await response.write(b"x")
        while request.path == "/endless":
            await response.write(bytes(1 << 20))
        if request.path == "/short":
            request.transport.close()
        await asyncio.Event().wait()


@asynccontextmanager
async def raw_server(answer):
    """The HOST:PORT of a server that gives `answer` each request's head and its connection."""

    async def handle(reader, writer):
        try:
            await answer((await reader.readuntil(b"\r\n\r\n")).decode(), reader, writer)
        finally:
            writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def replying(reply):
    async def answer(head, reader, writer):
        writer.write(reply)

    return raw_server(answer)


def proxy_to(origin, heads):
    """A proxy that takes every request to `origin`, and adds its head to `heads`."""

    async def pipe(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def answer(head, reader, writer):
        heads.append(head)
        from_origin, to_origin = await asyncio.open_connection("127.0.0.1", origin.server.port)
        if head.startswith("CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            to_origin.write(head.replace("\r\n", "\r\nConnection: close\r\n", 1).encode())
        await asyncio.gather(pipe(reader, to_origin), pipe(from_origin, writer), return_exceptions=True)

    return raw_server(answer)


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def mocks():
    listed, unlisted = Mock(), Mock()
    async with listed.server, unlisted.server:
        yield listed, unlisted
    assert not unlisted.requests


async def fetched(allowed, *urls, timeout_s=60):
    request = request_for([url_part("image", url) for url in urls])
    async with MediaFetcher(AllowedHosts(allowed), timeout_s).fetched(find_media(request.conversation)):
        return [part.read().data for part in find_media(request.conversation)]


async def test_listed_hosts_are_fetched_through_redirects(mocks):
    listed, _ = mocks
    urls = [listed.url("a"), b"inline", listed.url("redirect?to=/b"), listed.url("c").replace("http", "HTTP")]
    for entry in (listed.place, "127.0.0.1"):
        assert await fetched([entry], *urls) == [b"/a", b"inline", b"/b", b"/c"]
    assert not any("Cookie" in request.headers for request in listed.requests)


async def test_nothing_is_requested_unless_every_url_is_allowed(mocks, tmp_path):
    listed, unlisted = mocks
    (tmp_path / "file.png").write_bytes(b"x")
    for allowed, url, problem in [
        ([], unlisted.url("a"), "--allowed-media-domains does not list"),
        ([listed.place], unlisted.url("a"), "--allowed-media-domains does not list"),
        ([listed.place], f"http://{listed.place}@{unlisted.place}/a", "--allowed-media-domains does not list"),
        ([listed.place], (tmp_path / "file.png").as_uri(), "not http or https"),
        ([listed.place], str(tmp_path / "file.png"), "not http or https"),
        ([listed.place], "http://127.0.0.1:port/", "not valid"),
    ]:
        with pytest.raises(RequestError, match=problem) as caught:
            await fetched(allowed, listed.url("a") if allowed else b"inline", url)
        assert caught.value.param == "messages[0].content[1]"
    assert not listed.requests


async def test_redirects_are_checked_again(mocks, tmp_path):
    listed, unlisted = mocks
    for place in (unlisted.url("a"), f"//{unlisted.place}/a", tmp_path.as_uri()):
        with pytest.raises(RequestError, match="is redirected to a URL"):
            await fetched([listed.place], listed.url(f"redirect?to={place}"))


async def test_http_goes_through_the_proxy_unless_no_proxy_lists_the_host(mocks, monkeypatch, tmp_path):
    (listed, unlisted), heads = mocks, []
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login operator password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with proxy_to(listed, heads) as proxy:
        for value in (f"http://{proxy}", proxy):
            monkeypatch.setenv("HTTP_PROXY", value)
            assert await fetched([listed.place], listed.url("redirect?to=/b")) == [b"/b"]
        assert [head.split()[1] for head in heads] == [listed.url("redirect?to=/b"), listed.url("b")] * 2
        for url in (unlisted.url("a"), f"http://{proxy}/a", listed.url(f"redirect?to={unlisted.url('a')}")):
            with pytest.raises(RequestError, match="does not list"):
                await fetched([listed.place], url)
        for value in ("127.0.0.1", f"other.test, {listed.place}", "*"):
            monkeypatch.setenv("NO_PROXY", value)
            assert await fetched([listed.place], listed.url("a")) == [b"/a"]
    assert len(heads) == 5
    assert not any("Authorization" in request.headers for request in listed.requests)


async def test_https_is_tunnelled_and_its_certificate_checked(monkeypatch):
    origin, heads, authority = Mock(), [], trustme.CA()
    serving, trusting = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    await origin.server.start_server(ssl=serving)
    async with origin.server, proxy_to(origin, heads) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:secret@{proxy}")
        with pytest.raises(RequestError, match=r"certificate is not trusted$"):
            await fetched([origin.place], f"https://{origin.place}/a")
        monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
        assert await fetched([origin.place], f"https://{origin.place}/a") == [b"/a"]
        assert [head.split()[:2] for head in heads] == [["CONNECT", origin.place]] * 2
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'user:secret').decode()}" in heads[1]
    assert not any("Authorization" in name for name in origin.requests[0].headers)


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (b"SSH-2.0-private\r\n\r\n", "is not valid HTTP"),
        (b"HTTP/1.1 403 private\r\nContent-Length: 7\r\n\r\nprivate", "answered with status 403"),
        (b"HTTP/1.1 200 OK\r\nprivate words\r\n\r\n", "is not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\nServer: private\r\n", "connection was lost"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nprivate\r\n", "the reply is"),
        (b"HTTP/1.1 302 Found\r\nLocation: http://127.0.0.1:private/\r\n\r\n", "that is not valid"),
    ],
)
async def test_another_servers_text_is_never_quoted(reply, problem):
    async with replying(reply) as place:
        with pytest.raises(RequestError, match=problem) as caught:
            await fetched([place], f"http://{place}/a")
    assert "private" not in caught.value.message


async def test_an_error_tells_nothing_of_the_proxy_or_of_a_redirects_target(mocks, monkeypatch):
    listed, unlisted = mocks

    async def message_for(url):
        with pytest.raises(RequestError) as caught:
            await fetched([listed.place], url)
        assert not any(text in caught.value.message for text in ("private", "127.0.0.1"))
        return caught.value.message

    assert "another host" in await message_for(listed.url(f"redirect?to={unlisted.url('private')}"))
    async with replying(b"HTTP/1.1 407 private\r\nContent-Length: 0\r\n\r\n") as proxy:
        for scheme, problem in (("http", "proxy refused"), ("socks5", "HTTPS_PROXY is not an http or https URL")):
            monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://user:private@{proxy}")
            assert problem in await message_for(f"https://{listed.place}/a")


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("missing", "answered with status 404$"),
        ("loop", "redirected more than 5 times"),
        ("huge", "limit of 32 MiB"),
        ("endless", "limit of 32 MiB"),
        ("short", "could not be fetched"),
        ("stalled", "within 0.2 s"),
    ],
)
async def test_size_and_time_are_bounded(mocks, path, problem):
    listed, _ = mocks
    with pytest.raises(RequestError, match=problem) as caught:
        await fetched([listed.place], listed.url(path), timeout_s=0.2 if path == "stalled" else 60)
    status = "RESOURCE_EXHAUSTED" if "limit" in problem else "INVALID_ARGUMENT"
    assert (caught.value.status.name, caught.value.param) == (status, "messages[0].content[0]")


async def test_a_requests_downloads_are_bounded_together(mocks, monkeypatch):
    listed, _ = mocks
    monkeypatch.setattr(fetch, "MAX_DOWNLOAD_BYTES", 5)
    with pytest.raises(RequestError, match="downloads over the limit"):
        await fetched([listed.place], *(listed.url(path) for path in "abc"))


async def test_only_a_few_requests_hold_downloads_at_once(mocks):
    listed, _ = mocks
    fetcher, holding, counts = MediaFetcher(AllowedHosts([listed.place])), set(), []

    async def hold(number):
        request = request_for([url_part("image", listed.url("a"))])
        async with fetcher.fetched(find_media(request.conversation)):
            holding.add(number)
            counts.append(len(holding))
            await until(lambda: len(counts) >= 8)
            await asyncio.sleep(0.05)
            holding.remove(number)

    await asyncio.gather(*map(hold, range(12)))
    assert max(counts) == 8


def test_hosts_are_matched_whole():
    allowed = AllowedHosts(["Pictures.test", "other.test:8443"])
    for url, expected in {
        "https://pictures.TEST/a": True,
        "http://pictures.test:81/a": True,
        "https://other.test:8443/a": True,
        "https://other.test/a": False,
        "https://more.pictures.test/a": False,
        "https://pictures.test.other.test/a": False,
    }.items():
        assert allowed.allows(URL(url)) == expected
    for entry in ("", "https://pictures.test", "*.pictures.test", "a.test,b.test", "pictures.test:port"):
        with pytest.raises(ValueError, match="is not HOST or HOST:PORT"):
            AllowedHosts([entry])
