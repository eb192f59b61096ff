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
from farspan.services.gateway.grpc_api import SERVICE_NAME, InferenceServicer, record_error
from farspan.services.gateway.http.listener import Listener
from farspan.services.gateway.http.metrics import metrics_listener
from farspan.services.gateway.http.root_path import under_root_path
from farspan.services.gateway.http.server import HttpApi
from farspan.services.gateway.telemetry.metrics import GatewayMetrics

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
        self._metrics = GatewayMetrics(config)
        requests, on_grpc_error = self._metrics.requests, partial(record_error, self._metrics.errors)
        self.pipeline = Pipeline(config, requests.record_step, requests.record_first_token, requests.record_request)
        servicer = InferenceServicer(self.pipeline, config.keep_alive_s, on_grpc_error)
        register = partial(add_InferenceServicer_to_server, servicer)
        connections = ConnectionLimits.claim()
        access = server.PublicAccess(
            config.api_keys, credentials, connections.grpc, config.client_timeout_s, on_grpc_error
        )
        self._grpc = server.Server(join_address(config.host, config.grpc_port), SERVICE_NAME, register, access)
        server_logger.addFilter(_is_server_error)
        api = HttpApi(self.pipeline, config, self, self._metrics.errors, connections.http_requests)
        handle = under_root_path(config.root_path, api.handle)
        self._http = Listener(handle, connections.http, config.client_timeout_s, self._ssl, api.record_malformed)
        self._metrics_http = metrics_listener(self, config.client_timeout_s)
        self._has_announced = False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def grpc_address(self) -> str:
        return join_address(self._config.host, self._grpc.port)

    @property
    def http_url(self) -> str:
        return ("https://" if self._ssl else "http://") + join_address(self._config.host, self._http.port)

    @property
    def metrics_url(self) -> str | None:
        """Where the metrics are served with no key, if anywhere."""
        port = self._metrics_http.port
        return f"http://{join_address(self._config.host, port)}/metrics" if port else None

    async def __aenter__(self) -> Self:
        await self._grpc.start(serving=False)
        try:
            ports = [f"--port={self._listen(self._http, self._config.port)}", f"--grpc-port={self._grpc.port}"]
            if self._config.metrics_port is not None:
                ports.append(f"--metrics-port={self._listen(self._metrics_http, self._config.metrics_port)}")
        except StartupError:
            await self.__aexit__()
            raise
        supervised.restart_with(ports)
        if not supervised.own_name():  # or it waits until all are up, so that a failure to start is the only line
            self._announce()
        self._tasks = [asyncio.create_task(self.pipeline.run()), asyncio.create_task(self._publish_readiness())]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.pipeline.close()
        await asyncio.gather(*(it.stop(_SHUTDOWN_GRACE_S) for it in (self._grpc, self._http, self._metrics_http)))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._metrics.errors.flush()
        if self._has_announced:
            logger.info("stopped")

    async def drain(self, force_stop: asyncio.Event) -> None:
        """Refuse new requests, and wait until the open ones end, the timeout passes or `force_stop` is set."""
        if self._has_announced and not force_stop.is_set():
            logger.info("stopping: open requests have %g s to end", self._config.shutdown_timeout_s)
        waits = [asyncio.create_task(self.pipeline.drain()), asyncio.create_task(force_stop.wait())]
        await asyncio.wait(waits, timeout=self._config.shutdown_timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    def collect(self) -> list[Metric]:
        return self._metrics.collect(self.pipeline.model_name, self.pipeline.workers)

    def _listen(self, listener: Listener, port: int) -> int:
        address = join_address(self._config.host, port)
        require_free(address)
        try:
            listener.listen(self._config.host, port)
        except OSError as error:
            raise StartupError(f"cannot listen on {address}: {error.strerror}") from None
        return listener.port

    def _announce(self) -> None:
        if not self._has_announced:
            self._has_announced = True
            metrics = f", {self.metrics_url}" if self.metrics_url else ""
            logger.info("listening on %s, grpc://%s%s", self.http_url, self.grpc_address, metrics)

    async def _publish_readiness(self) -> None:
        was_ready = False
        while await self.pipeline.readiness_changed.wait():
            self.pipeline.readiness_changed.clear()
            if self.pipeline.is_ready == was_ready:
                continue
            was_ready = not was_ready
            if was_ready:
                self._announce()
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
