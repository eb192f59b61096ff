"""All of a gateway's Prometheus metrics."""

from collections.abc import Sequence

from prometheus_client.metrics_core import Metric

from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.telemetry.request_errors import RequestErrors
from farspan.services.gateway.telemetry.request_metrics import RequestMetrics
from farspan.services.gateway.telemetry.worker_metrics import WorkerTotals, role_metric, worker_metrics


class GatewayMetrics:
    """The series under `farspan:`, and under `--metrics-prefix` those of the gateway as one vLLM engine."""

    def __init__(self, config: GatewayConfig) -> None:
        self.requests, self.errors = RequestMetrics(), RequestErrors()
        self._static_addresses, self._prefix = config.worker_addresses, config.metrics_prefix
        self._totals = WorkerTotals()

    def collect(self, model_name: str, links: Sequence[WorkerLink]) -> list[Metric]:
        static = self._static_addresses
        workers = [(str(static.index(it.address)) if it.address in static else it.address, it) for it in links]
        metrics = [
            *self.requests.collect(model_name),
            self.errors.collect(model_name),
            *worker_metrics(model_name, [(engine, link.stats) for engine, link in workers]),
            role_metric(model_name, [(engine, link.info) for engine, link in workers]),
        ]
        if self._prefix != "farspan":
            metrics += self.requests.collect(model_name, self._prefix)
            metrics += self._totals.collect(model_name, self._prefix, {it.info.incarnation: it.stats for it in links})
        return metrics
