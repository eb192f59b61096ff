"""`--root-path`: the prefix under which a reverse proxy shows the API, whether or not the proxy strips it."""

from collections.abc import Awaitable, Callable

from aiohttp import web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def under_root_path(root_path: str, handle: Handler) -> Handler:
    """A handler that serves `handle`'s routes both with and without the prefix."""

    async def handle_stripped(http: web.BaseRequest) -> web.StreamResponse:
        url = http.rel_url
        if url.raw_path == root_path:  # a page's relative links need the slash
            return web.Response(status=307, headers={"Location": root_path.rpartition("/")[2] + "/"})
        if url.raw_path.startswith(root_path + "/"):
            path = url.raw_path.removeprefix(root_path)
            http = http.clone(rel_url=url.with_path(path, encoded=True).with_query(url.query))
        return await handle(http)

    return handle_stripped if root_path else handle
