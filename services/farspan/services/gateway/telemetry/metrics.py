"""Prometheus metrics, with vLLM's names under the prefix `farspan:`."""

from collections.abc import Iterable, Sequence

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from farspan.protos.v1.worker_pb2 import WorkerStats
from farspan.services.gateway.telemetry.request_metrics import RequestMetrics
from farspan.services.gateway.telemetry.worker_metrics import worker_metrics

__all__ = ["CONTENT_TYPE", "RequestMetrics", "render"]

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4


def render(model_name: str, requests: RequestMetrics, workers: Sequence[tuple[str, WorkerStats]]) -> bytes:
    """The text of /metrics. `workers` has each live worker's label and load."""

    class Snapshot(Collector):
        def collect(self) -> Iterable[Metric]:
            return [*requests.collect(model_name), *worker_metrics(model_name, workers)]

    return generate_latest(Snapshot())
