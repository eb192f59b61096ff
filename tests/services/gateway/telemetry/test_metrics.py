from types import SimpleNamespace

import aiohttp
import pytest
from prometheus_client import generate_latest

from farspan.common.errors import StartupError
from farspan.protos.v1.worker_pb2 import TierStats, TransferStats, WorkerStats
from farspan.services.client import RequestError
from farspan.services.gateway.service import Gateway
from farspan.services.gateway.telemetry.request_metrics import RequestMetrics
from farspan.services.gateway.telemetry.worker_metrics import WorkerTotals, worker_metrics
from tests.support.byte_tokenizer import END
from tests.support.metrics import Samples
from tests.support.scripted import FAIL, HANG, scripted_stack, until


async def scrape(stack):
    async with stack.http.get("/metrics") as response:
        assert (response.status, response.content_type) == (200, "text/plain")
        return Samples(await response.text())


def rendered(*metrics, prefix="farspan"):
    return Samples(generate_latest(SimpleNamespace(collect=lambda: metrics)).decode(), prefix)


async def test_counts_follow_the_requests(stack):
    assert (await scrape(stack)).total("request_success_total") == 0
    stack.worker.script, stack.worker.num_cached_tokens = [*b"abc", END], 2
    await stack.client.generate("12345")
    await stack.client.generate("123", max_tokens=2, n=2)
    stack.worker.script = [FAIL]
    with pytest.raises(RequestError):
        await stack.client.generate("1")
    stack.worker.script = [HANG]
    stream = stack.client.generate_stream("1")
    await anext(stream)
    await until(lambda: stack.worker.running)
    await stream.aclose()
    await until(lambda: not stack.worker.running)

    samples = await scrape(stack)
    assert samples.by("model_name", "prompt_tokens_total") == {"tiny": 8}
    assert samples.by("finished_reason", "request_success_total") == {"stop": 1, "length": 2, "abort": 1}
    assert samples.by("status", "request_failure_total") == {"INTERNAL": 1}
    totals = {"generation_tokens": 8, "prompt_tokens_cached": 4, "prefix_cache_queries": 8, "prefix_cache_hits": 4}
    assert {name: samples.total(f"{name}_total") for name in totals} == totals
    assert samples.total("inter_token_latency_seconds_count") == 3 + 1 + 1
    parts = ("queue_time", "prefill_time", "decode_time", "time_per_output_token")
    for name in ("time_to_first_token", "e2e_request_latency", *(f"request_{part}" for part in parts)):
        assert samples.total(f"{name}_seconds_count") == 2
    seconds = [samples.total(f"{name}_seconds_sum") for name in ("time_to_first_token", "request_decode_time")]
    assert samples.total("e2e_request_latency_seconds_sum") == pytest.approx(sum(seconds))


async def test_a_prompt_is_counted_at_its_first_token_and_the_reply_at_its_end(stack):
    stack.worker.script, stack.worker.num_cached_tokens = [*b"abc", HANG], 2
    stream = stack.client.generate_stream("123456", n=2)
    while not (await anext(stream)).choices:
        pass
    samples = await scrape(stack)
    assert samples.total("time_to_first_token_seconds_count") == 1
    assert (samples.total("prompt_tokens_total"), samples.total("prefix_cache_hits_total")) == (6, 2)
    buckets = samples.by("le", "request_prompt_tokens_bucket")
    assert (buckets["5.0"], buckets["10.0"], samples.total("request_generation_tokens_count")) == (0, 1, 0)
    await stream.aclose()
    await until(lambda: not stack.worker.running)
    before = await scrape(stack)
    assert (before.total("time_to_first_token_seconds_count"), before.total("prompt_tokens_total")) == (1, 6)

    stack.worker.script = [*b"abc", END]
    await stack.client.generate("1", n=2)
    after = await scrape(stack)
    names = ("generation_tokens_count", "generation_tokens_sum", "max_num_generation_tokens_sum")
    assert [after.total(f"request_{name}") - before.total(f"request_{name}") for name in names] == [2, 8, 4]


async def test_the_metrics_port_has_vllms_names_and_needs_no_key(folder):
    settings = {"api_key": "key", "metrics_port": 0, "metrics_prefix": "vllm"}
    async with scripted_stack(folder, num_workers=2, **settings) as stack, aiohttp.ClientSession() as scraper:
        stack.worker.script = [*b"a", END]
        url = stack.gateway.metrics_url
        async with stack.http.post("/v1/completions", json={"prompt": "12"}, headers={"X-Api-Key": "key"}) as response:
            assert response.status == 200
        async with stack.http.get("/metrics") as keyed, scraper.get(url.replace("metrics", "v1/models")) as other:
            assert (keyed.status, other.status) == (401, 404)
        async with scraper.get(url) as response:
            text = await response.text()
        with pytest.raises(StartupError, match="Address already in use"):
            await Gateway(stack.config(metrics_port=response.url.port)).__aenter__()
    ours, theirs = Samples(text), Samples(text, "vllm")
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "cache_config_info"):
        assert list(theirs.by("engine", name)) == ["all"] and ours.by("engine", name).keys() == {"0", "1"}
    for name in ("prompt_tokens_total", "request_prompt_tokens_sum"):
        assert ours.total(name) == theirs.total(name) == 2


def test_totals_weigh_each_cache_by_its_size_and_counters_never_fall():
    totals = WorkerTotals()

    def seen(**workers):
        return rendered(*totals.collect("m", "vllm", workers), prefix="vllm")

    small = WorkerStats(num_running=2, num_waiting=3, num_blocks=2, num_free_blocks=0, num_preemptions=4)
    large = WorkerStats(num_running=1, num_waiting=1, num_blocks=6, num_free_blocks=6, num_preemptions=1)
    samples = seen(a=small, b=large)
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert [samples.total(name) for name in gauges] == [3, 4, 0.25]
    assert samples.rows("cache_config_info", "block_size", "num_gpu_blocks") == {("128", "8"): 1}
    fleets = [{"b": large}, {}, {"a": WorkerStats()}, {"a": small}, {"restarted": large}]
    assert [seen(**fleet).total("num_preemptions_total") for fleet in fleets] == [5, 5, 5, 5, 6]


async def test_metrics_outlive_the_workers(stack):
    assert (await scrape(stack)).by("engine", "num_requests_running") == {"0": 0}
    await stack.stop("worker")
    await until(lambda: not stack.gateway.pipeline.is_ready)
    samples = await scrape(stack)
    assert samples.by("model_name", "num_workers") == {"tiny": 0} and not samples.by("engine", "num_requests_running")


def test_only_a_worker_that_offloads_has_series_for_its_tiers():
    tiers = TierStats(**{field.name: field.number for field in TierStats.DESCRIPTOR.fields} | {"num_host_blocks": 8})
    workers = [("0", WorkerStats()), ("1", WorkerStats(tiers=tiers))]
    samples = rendered(*worker_metrics("m", workers))
    for metric, value in {
        "offload_host_usage_perc": 0.25,
        "offload_disk_bytes": tiers.used_disk_bytes,
        "offload_disk_limit_bytes": tiers.disk_bytes,
        "offload_host_restored_blocks_total": tiers.num_restored_from_host,
        "offload_disk_restored_blocks_total": tiers.num_restored_from_disk,
        "offload_disk_written_blocks_total": tiers.num_written_to_disk,
        "offload_disk_errors_total": tiers.num_disk_errors,
        "resident_hits_total": tiers.num_resident_hits,
        "resident_misses_total": tiers.num_resident_misses,
    }.items():
        assert samples.by("engine", f"kv_{metric}") == {"1": value}


def test_only_a_worker_with_a_transport_has_series_for_its_transfers():
    moved = TransferStats(**{field.name: field.number for field in TransferStats.DESCRIPTOR.fields})
    samples = rendered(*worker_metrics("m", [("0", WorkerStats()), ("1", WorkerStats(transfers=moved))]))
    for metric, value in {
        "leases": moved.num_leases,
        "pulls_total": moved.num_pulls,
        "failed_pulls_total": moved.num_failed_pulls,
        "pulled_blocks_total": moved.num_pulled_blocks,
        "pulled_bytes_total": moved.pulled_bytes,
        "pull_seconds_total": moved.pull_s,
        "sent_blocks_total": moved.num_sent_blocks,
        "expired_leases_total": moved.num_expired_leases,
    }.items():
        assert samples.by("engine", f"kv_transfer_{metric}") == {"1": value}


def test_each_worker_has_its_series_and_a_bucket_includes_its_bound():
    requests = RequestMetrics()
    requests.record_step(3, [0.001, 0.0011, 99])
    busy = WorkerStats(num_running=2, num_waiting=3, num_blocks=8, num_free_blocks=6, num_preemptions=4)
    busy.MergeFrom(WorkerStats(num_drafts=5, num_draft_tokens=15, num_accepted_tokens=9))
    name = 'odd "name"\n'
    samples = rendered(*requests.collect(name), *worker_metrics(name, [("0", busy), ("1", WorkerStats())]))
    for metric, value in {
        "num_requests_running": 2,
        "num_requests_waiting": 3,
        "kv_cache_usage_perc": 0.25,
        "num_preemptions_total": 4,
        "spec_decode_num_drafts_total": 5,
        "spec_decode_num_draft_tokens_total": 15,
        "spec_decode_num_accepted_tokens_total": 9,
    }.items():
        assert samples.by("engine", metric) == {"0": value, "1": 0}
    assert samples.by("num_gpu_blocks", "cache_config_info") == {"8": 1, "0": 1}
    assert samples.by("model_name", "num_workers") == {name: 2}
    buckets = samples.by("le", "inter_token_latency_seconds_bucket")
    assert [buckets[bound] for bound in ("0.001", "0.0025", "30.0", "+Inf")] == [1, 2, 2, 3]
