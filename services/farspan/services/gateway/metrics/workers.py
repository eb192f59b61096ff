"""What the workers' heartbeats say, as one series a worker."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.protos.v1.worker_pb2 import WorkerStats

_Row = tuple[str, str, Callable[[WorkerStats], float]]

_GAUGES: tuple[_Row, ...] = (
    ("num_requests_running", "Requests that hold KV blocks.", lambda stats: stats.num_running),
    ("num_requests_waiting", "Requests queued at the worker.", lambda stats: stats.num_waiting),
    (
        "kv_cache_usage_perc",
        "The share of the KV cache that running requests hold, from 0 to 1.",
        lambda stats: (stats.num_blocks - stats.num_free_blocks) / max(1, stats.num_blocks),
    ),
)
_COUNTERS: tuple[_Row, ...] = (
    ("num_preemptions", "Requests that lost their KV blocks to others.", lambda stats: stats.num_preemptions),
    ("spec_decode_num_drafts", "Drafts verified.", lambda stats: stats.num_drafts),
    ("spec_decode_num_draft_tokens", "Tokens in those drafts.", lambda stats: stats.num_draft_tokens),
    ("spec_decode_num_accepted_tokens", "Draft tokens accepted.", lambda stats: stats.num_accepted_tokens),
)


def worker_metrics(model_name: str, workers: Sequence[tuple[str, WorkerStats]]) -> Iterator[Metric]:
    labels = ["model_name", "engine"]
    for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, meaning, read in rows:
            family = kind(f"farspan:{name}", meaning, labels=labels)
            for engine, stats in workers:
                family.add_metric([model_name, engine], read(stats))
            yield family

    cache_labels = [*labels, "block_size", "num_gpu_blocks"]
    caches = GaugeMetricFamily("farspan:cache_config_info", "The KV cache's size, in labels.", labels=cache_labels)
    for engine, stats in workers:
        caches.add_metric([model_name, engine, str(BLOCK_SIZE), str(stats.num_blocks)], 1)
    yield caches

    count = GaugeMetricFamily("farspan:num_workers", "Workers that this gateway can reach.", labels=["model_name"])
    count.add_metric([model_name], len(workers))
    yield count
