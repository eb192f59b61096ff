"""Every URL here names a mock that the test starts on loopback, or a file that it writes."""

import asyncio

import pytest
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


async def test_a_proxy_in_the_environment_is_not_used(mocks, monkeypatch):
    listed, unlisted = mocks
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", unlisted.url(""))
    assert await fetched([listed.place], listed.url("a")) == [b"/a"]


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
    monkeypatch.setattr(fetch, "MAX_MESSAGE_BYTES", 5)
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
