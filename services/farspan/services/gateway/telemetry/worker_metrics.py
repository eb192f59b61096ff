"""Prometheus metrics from the workers' heartbeats, with one series for each worker or one for all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.protos.v1.worker_pb2 import WORKER_ROLE_DECODE, WORKER_ROLE_PREFILL, WorkerInfo, WorkerStats

_Row = tuple[str, str, Callable[[WorkerStats], float]]

_MAX_REMEMBERED_WORKERS = 4096
_ROLES = {WORKER_ROLE_PREFILL: "prefill", WORKER_ROLE_DECODE: "decode"}

_GAUGES: tuple[_Row, ...] = (
    ("num_requests_running", "Requests that hold KV blocks.", lambda stats: stats.num_running),
    ("num_requests_waiting", "Requests queued at the worker.", lambda stats: stats.num_waiting),
    (
        "kv_cache_usage_perc",
        "The fraction of the KV cache that running requests hold, from 0 to 1.",
        lambda stats: (stats.num_blocks - stats.num_free_blocks) / max(1, stats.num_blocks),
    ),
)
_COUNTERS: tuple[_Row, ...] = (
    ("num_preemptions", "Requests that lost their KV blocks to others.", lambda stats: stats.num_preemptions),
    ("spec_decode_num_drafts", "Drafts verified.", lambda stats: stats.num_drafts),
    ("spec_decode_num_draft_tokens", "Tokens in those drafts.", lambda stats: stats.num_draft_tokens),
    ("spec_decode_num_accepted_tokens", "Draft tokens accepted.", lambda stats: stats.num_accepted_tokens),
)
# Only for workers that offload.
_TIER_GAUGES: tuple[_Row, ...] = (
    (
        "kv_offload_host_usage_perc",
        "The fraction of the host tier that is filled, from 0 to 1.",
        lambda stats: stats.tiers.num_used_host_blocks / max(1, stats.tiers.num_host_blocks),
    ),
    ("kv_offload_disk_bytes", "What the disk tier's folder holds.", lambda stats: stats.tiers.used_disk_bytes),
    ("kv_offload_disk_limit_bytes", "The cap on that folder.", lambda stats: stats.tiers.disk_bytes),
)
_TIER_COUNTERS: tuple[_Row, ...] = (
    ("kv_offload_host_restored_blocks", "Blocks read from the host.", lambda stats: stats.tiers.num_restored_from_host),
    ("kv_offload_disk_restored_blocks", "Blocks read from disk.", lambda stats: stats.tiers.num_restored_from_disk),
    ("kv_offload_disk_written_blocks", "Blocks written to disk.", lambda stats: stats.tiers.num_written_to_disk),
    ("kv_offload_disk_errors", "Failed writes, and unusable files.", lambda stats: stats.tiers.num_disk_errors),
    ("kv_resident_hits", "Selected blocks that were on the device.", lambda stats: stats.tiers.num_resident_hits),
    ("kv_resident_misses", "Selected blocks that had to be fetched.", lambda stats: stats.tiers.num_resident_misses),
)
# Only for workers that have a KV transport.
_TRANSFER_GAUGES: tuple[_Row, ...] = (
    ("kv_transfer_leases", "Leases that hold blocks for a peer.", lambda stats: stats.transfers.num_leases),
)
_TRANSFER_COUNTERS: tuple[_Row, ...] = (
    ("kv_transfer_pulls", "Requests that had a peer to pull from.", lambda stats: stats.transfers.num_pulls),
    ("kv_transfer_failed_pulls", "Pulls that were given up.", lambda stats: stats.transfers.num_failed_pulls),
    ("kv_transfer_pulled_blocks", "Blocks received from peers.", lambda stats: stats.transfers.num_pulled_blocks),
    ("kv_transfer_pulled_bytes", "Their size, over all ranks.", lambda stats: stats.transfers.pulled_bytes),
    ("kv_transfer_pull_seconds", "The time spent moving them.", lambda stats: stats.transfers.pull_s),
    ("kv_transfer_sent_blocks", "Blocks handed to peers.", lambda stats: stats.transfers.num_sent_blocks),
    ("kv_transfer_expired_leases", "Leases whose peer was silent.", lambda stats: stats.transfers.num_expired_leases),
)


def worker_metrics(model_name: str, workers: Sequence[tuple[str, WorkerStats]]) -> Iterator[Metric]:
    labels = ["model_name", "engine"]
    offloading = [(engine, stats) for engine, stats in workers if stats.HasField("tiers")]
    transferring = [(engine, stats) for engine, stats in workers if stats.HasField("transfers")]
    for kind, rows, members in (
        (GaugeMetricFamily, _GAUGES, workers),
        (CounterMetricFamily, _COUNTERS, workers),
        (GaugeMetricFamily, _TIER_GAUGES, offloading),
        (CounterMetricFamily, _TIER_COUNTERS, offloading),
        (GaugeMetricFamily, _TRANSFER_GAUGES, transferring),
        (CounterMetricFamily, _TRANSFER_COUNTERS, transferring),
    ):
        for name, help_text, read in rows:
            family = kind(f"farspan:{name}", help_text, labels=labels)
            for engine, stats in members:
                family.add_metric([model_name, engine], read(stats))
            yield family

    yield _cache_metric(model_name, "farspan", workers)

    count = GaugeMetricFamily("farspan:num_workers", "Workers that this gateway can reach.", labels=["model_name"])
    count.add_metric([model_name], len(workers))
    yield count


def role_metric(model_name: str, workers: Sequence[tuple[str, WorkerInfo]]) -> Metric:
    labels = ["model_name", "engine", "role", "cache_layout", "kv_transport"]
    family = GaugeMetricFamily("farspan:worker_info", "A worker's pool, in labels.", labels=labels)
    for engine, info in workers:
        family.add_metric([model_name, engine, _ROLES.get(info.role, "both"), info.cache_layout, info.kv_transport], 1)
    return family


def _cache_metric(model_name: str, prefix: str, workers: Sequence[tuple[str, WorkerStats]]) -> Metric:
    labels = ["model_name", "engine", "block_size", "num_gpu_blocks"]
    family = GaugeMetricFamily(f"{prefix}:cache_config_info", "The KV cache's size, in labels.", labels=labels)
    for engine, stats in workers:
        family.add_metric([model_name, engine, str(BLOCK_SIZE), str(stats.num_blocks)], 1)
    return family


class WorkerTotals:
    """The series that vLLM has too, each as one total. A router reads a name's first series, and a dashboard their sum.

    A counter keeps what a lost worker had added, since Prometheus would take a fall for a restart from zero.
    """

    def __init__(self) -> None:
        self._counts = [0.0] * len(_COUNTERS)
        self._last_seen: dict[object, list[float]] = {}  # longest ago first

    def collect(self, model_name: str, prefix: str, by_incarnation: Mapping[Any, WorkerStats]) -> Iterator[Metric]:
        for incarnation, stats in by_incarnation.items():
            self._add(incarnation, [read(stats) for _, _, read in _COUNTERS])
        fields = ("num_running", "num_waiting", "num_blocks", "num_free_blocks")
        total = WorkerStats()
        for name in fields:
            setattr(total, name, sum(getattr(stats, name) for stats in by_incarnation.values()))
        for kind, rows, values in (
            (GaugeMetricFamily, _GAUGES, [read(total) for _, _, read in _GAUGES]),
            (CounterMetricFamily, _COUNTERS, self._counts),
        ):
            for (name, help_text, _), value in zip(rows, values, strict=True):
                family = kind(f"{prefix}:{name}", help_text, labels=["model_name", "engine"])
                family.add_metric([model_name, "all"], value)
                yield family
        yield _cache_metric(model_name, prefix, [("all", total)])

    def _add(self, incarnation: object, counts: list[float]) -> None:
        before = self._last_seen.pop(incarnation, [0.0] * len(counts))
        self._last_seen[incarnation] = latest = list(map(max, before, counts))
        self._counts = [total + new - old for total, new, old in zip(self._counts, latest, before, strict=True)]
        if len(self._last_seen) > _MAX_REMEMBERED_WORKERS:
            del self._last_seen[next(iter(self._last_seen))]
