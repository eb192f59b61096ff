"""What a worker may be asked to do, given its role and what it has in common with another."""

from collections.abc import Sequence

from farspan.protos.v1.worker_pb2 import WORKER_ROLE_BOTH, WORKER_ROLE_DECODE, WORKER_ROLE_PREFILL, WorkerInfo
from farspan.services.gateway.clients.worker import WorkerLink


def stream_workers(workers: Sequence[WorkerLink]) -> list[WorkerLink]:
    """Those that get streams: prefill workers do only if there is no other."""
    return [it for it in workers if it.info.role != WORKER_ROLE_PREFILL] or list(workers)


def prefill_workers(workers: Sequence[WorkerLink], decoder: WorkerInfo) -> list[WorkerLink]:
    """Those that compute prompts for `decoder`. Ones that give its own bits are preferred."""
    if decoder.role == WORKER_ROLE_PREFILL:
        return []
    able = [it for it in workers if can_prefill_for(it.info, decoder)]
    pool = [it for it in able if it.info.role == WORKER_ROLE_PREFILL]
    if not pool and decoder.role == WORKER_ROLE_DECODE:
        pool = [it for it in able if it.info.role == WORKER_ROLE_BOTH]
    return [it for it in pool if _have_same_bits(it.info, decoder)] or pool


def can_prefill_for(source: WorkerInfo, receiver: WorkerInfo) -> bool:
    return _share_transport(source, receiver) and (source.kv_transport != "disk" or _have_same_bits(source, receiver))


def can_share_cache(source: WorkerInfo, receiver: WorkerInfo) -> bool:
    return _share_transport(source, receiver) and _have_same_bits(source, receiver)


def _share_transport(one: WorkerInfo, other: WorkerInfo) -> bool:
    return "" != one.kv_transport == other.kv_transport and one.weights_identity == other.weights_identity


def _have_same_bits(one: WorkerInfo, other: WorkerInfo) -> bool:
    return (one.model_identity, one.arithmetic) == (other.model_identity, other.arithmetic)
