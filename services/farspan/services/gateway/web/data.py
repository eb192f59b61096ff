"""The routes that the page polls. They need the API key, and are not public API."""

import time
from importlib.metadata import version

import orjson
from aiohttp import web

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.protos.v1.worker_pb2 import WORKER_ROLE_DECODE, WORKER_ROLE_PREFILL
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.history.misses import Miss
from farspan.services.gateway.history.record import Record

_NUM_SHOWN = 100  # fewer than are remembered, so that the oldest have some to be compared with
_ROLES = {WORKER_ROLE_PREFILL: "prefill", WORKER_ROLE_DECODE: "decode"}


class PageData:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._version = pipeline, version("farspan")

    async def state(self, http: web.BaseRequest) -> web.Response:
        pipeline = self._pipeline
        info = pipeline.fleet.info
        return _response(
            {
                "version": self._version,
                "model": pipeline.model_name,
                "is_ready": pipeline.is_ready,
                "max_model_len": info.max_model_len if info else None,
                "accepts_media": bool(info and info.accepts_media),
                "clock_s": time.monotonic(),
                "totals": pipeline.recent.totals(),
                "workers": [_worker(link) for link in pipeline.fleet.known],
            }
        )

    async def requests(self, http: web.BaseRequest) -> web.Response:
        return _response([_request(*it) for it in self._pipeline.recent.latest(_NUM_SHOWN)])


def _worker(link: WorkerLink) -> dict[str, object]:
    if not link.is_up:
        return {"address": link.address, "health": "down", "running": 0, "waiting": 0, "tiers": []}
    info, stats, lower = link.info, link.stats, link.stats.tiers
    tiers = (
        ("Device", (stats.num_blocks - stats.num_free_blocks) * BLOCK_SIZE, stats.num_blocks * BLOCK_SIZE, "tokens"),
        ("Host", lower.num_used_host_blocks * BLOCK_SIZE, lower.num_host_blocks * BLOCK_SIZE, "tokens"),
        ("Disk", lower.used_disk_bytes, lower.disk_bytes, "bytes"),
    )
    return {
        "address": link.address,
        "health": "draining" if link.is_draining else "serving",
        "traits": [it for it in (_ROLES.get(info.role), info.backend, info.dtype, info.cache_layout) if it],
        "running": stats.num_running,
        "waiting": stats.num_waiting,
        "preemptions": stats.num_preemptions,
        "tiers": [{"name": name, "used": used, "size": size, "unit": unit} for name, used, size, unit in tiers if size],
    }


def _request(record: Record, misses: list[Miss]) -> dict[str, object]:
    return {
        "number": record.number,
        "id": record.request_id,
        "age_s": time.monotonic() - record.arrived_at,
        "status": record.status,
        "worker": record.placement.address,
        "failovers": record.num_failovers,
        "prompt_tokens": record.num_prompt_tokens,
        "cached_tokens": record.num_cached_tokens,
        "output_tokens": record.num_output_tokens,
        "stages": record.stages(),
        "misses": misses,
    }


def _response(body: object) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json", headers={"Cache-Control": "no-store"})
