"""The gateway process: its two listeners and its links to the other services."""

import asyncio
import logging
import sys
from functools import partial
from ssl import SSLContext
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from prometheus_client.metrics_core import Metric

from farspan.common import supervised
from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from farspan.rpc import server
from farspan.rpc.addresses import is_local, join_address, require_free
from farspan.rpc.signals import stop_on_signals
from farspan.rpc.tls import server_tls
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.connections import ConnectionLimits
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.grpc_api import SERVICE_NAME, InferenceServicer
from farspan.services.gateway.http.listener import Listener
from farspan.services.gateway.http.root_path import under_root_path
from farspan.services.gateway.http.server import HttpApi
from farspan.services.gateway.telemetry.request_metrics import RequestMetrics
from farspan.services.gateway.telemetry.worker_metrics import role_metric, worker_metrics

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 1.0  # for open streams to deliver their error
_SWITCH_INTERVAL_S = 0.0005  # beside a busy thread, the event loop waits this long for the GIL after each system call


class Gateway:
    """The gateway's servers, as an async context manager. It listens at once, and is healthy while its links are up."""

    def __init__(self, config: GatewayConfig) -> None:
        self._config = config
        self._ssl: SSLContext | None = None
        credentials = None
        if config.ssl_certfile is not None:
            self._ssl, credentials = server_tls(config.ssl_certfile, config.ssl_keyfile)
        self._request_metrics = RequestMetrics()
        self.pipeline = Pipeline(config, self._request_metrics.record_step, self._request_metrics.record_request)
        register = partial(add_InferenceServicer_to_server, InferenceServicer(self.pipeline, config.keep_alive_s))
        connections = ConnectionLimits.claim()
        access = server.PublicAccess(config.api_keys, credentials, connections.grpc, config.client_timeout_s)
        self._grpc = server.Server(join_address(config.host, config.grpc_port), SERVICE_NAME, register, access)
        server_logger.addFilter(_is_server_error)
        api = HttpApi(self.pipeline, config, self, connections.http_requests)
        handle = under_root_path(config.root_path, api.handle)
        self._http = Listener(handle, connections.http, config.client_timeout_s, self._ssl)
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def grpc_address(self) -> str:
        return join_address(self._config.host, self._grpc.port)

    @property
    def http_url(self) -> str:
        return ("https://" if self._ssl else "http://") + join_address(self._config.host, self._http.port)

    async def __aenter__(self) -> Self:
        host, port = self._config.host, self._config.port
        await self._grpc.start(serving=False)
        try:
            require_free(join_address(host, port))
            self._http.listen(host, port)
        except (OSError, StartupError) as error:
            await self.__aexit__()
            if isinstance(error, OSError):
                raise StartupError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None
            raise
        supervised.restart_with([f"--port={self._http.port}", f"--grpc-port={self._grpc.port}"])
        self._tasks = [asyncio.create_task(self.pipeline.run()), asyncio.create_task(self._publish_readiness())]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.pipeline.close()
        await asyncio.gather(self._grpc.stop(_SHUTDOWN_GRACE_S), self._http.stop(_SHUTDOWN_GRACE_S))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def drain(self, force_stop: asyncio.Event) -> None:
        """Refuse new requests, and wait until the open ones end, the timeout passes or `force_stop` is set."""
        waits = [asyncio.create_task(self.pipeline.drain()), asyncio.create_task(force_stop.wait())]
        await asyncio.wait(waits, timeout=self._config.shutdown_timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    def collect(self) -> list[Metric]:
        """The Prometheus metrics, with vLLM's names under the prefix `farspan:`."""
        static, model_name = self._config.worker_addresses, self.pipeline.model_name
        workers = [
            (str(static.index(link.address)) if link.address in static else link.address, link)
            for link in self.pipeline.workers
        ]
        return [
            *self._request_metrics.collect(model_name),
            *worker_metrics(model_name, [(engine, link.stats) for engine, link in workers]),
            role_metric(model_name, [(engine, link.info) for engine, link in workers]),
        ]

    async def _publish_readiness(self) -> None:
        was_ready = False
        while await self.pipeline.readiness_changed.wait():
            self.pipeline.readiness_changed.clear()
            if self.pipeline.is_ready == was_ready:
                continue
            was_ready = not was_ready
            if was_ready:
                name = self.pipeline.model_info().name
                logger.info("ready: %s at %s/v1 and gRPC %s", name, self.http_url, self.grpc_address)
            await self._grpc.set_serving(was_ready)


def _is_server_error(record: logging.LogRecord) -> bool:
    """A log filter that drops aiohttp's reports of malformed requests, which may quote the API key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def run_gateway(config: GatewayConfig) -> None:
    """Serve until the process is told to stop."""
    if not config.api_keys and not is_local(join_address(config.host, config.port)):
        logger.warning("there is no --api-key, so anyone who can reach %s can use the model", config.host)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)

    async def serve() -> None:
        stop = asyncio.Event()
        force_stop = stop_on_signals(stop, config.shutdown_timeout_s)
        async with Gateway(config) as gateway:
            await stop.wait()
            await gateway.drain(force_stop)

    server.run(serve())
