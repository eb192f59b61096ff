"""`/metrics`, on the API's port or by itself on `--metrics-port`."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from farspan.services.gateway.http.listener import Listener

_MAX_CONNECTIONS = 32  # they come out of the files that the gateway keeps for itself


def metrics_response(collector: Collector) -> web.Response:
    return web.Response(body=generate_latest(collector), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def metrics_listener(collector: Collector, timeout_s: float) -> Listener:
    """A listener with no key and no TLS, as scrapers and routers expect."""

    async def handle(http: web.BaseRequest) -> web.Response:
        if http.path == "/metrics" and http.method in ("GET", "HEAD"):
            return metrics_response(collector)
        return web.Response(status=404, text="this port has only GET /metrics\n")

    return Listener(handle, _MAX_CONNECTIONS, timeout_s, ssl=None)
