"""The prompts that each worker has yet to compute for this gateway."""

from collections.abc import Collection
from itertools import islice

from farspan.kv_store.index.memory import Match
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.requests.job import Job
from farspan.services.gateway.routing.policy import Candidate, num_shared_blocks

_MAX_PROMPTS_COMPARED = 32  # on each worker; older ones are soon in the index


class Backlog:
    def __init__(self) -> None:
        # Each prompt's block hashes on that worker, and how many of its tokens are to be computed there.
        self._prompts: dict[WorkerLink, dict[Job, tuple[bytes, int]]] = {}

    def put(self, worker: WorkerLink, job: Job, block_hashes: bytes, num_tokens: int) -> None:
        self._prompts.setdefault(worker, {})[job] = block_hashes, num_tokens

    def remove(self, worker: WorkerLink, job: Job) -> None:
        del self._prompts[worker][job]
        if not self._prompts[worker]:
            del self._prompts[worker]

    def jobs(self, worker: WorkerLink) -> Collection[Job]:
        return self._prompts.get(worker, {}).keys()

    def candidate(self, worker: WorkerLink, match: Match, block_hashes: bytes, is_hinted: bool = False) -> Candidate:
        """The worker as a routing policy sees it. A prefix that it is still computing counts as held."""
        prompts = self._prompts.get(worker, {}).values()
        latest = islice(reversed(prompts), _MAX_PROMPTS_COMPARED)
        num_in_prefill = max((num_shared_blocks(block_hashes, hashes) for hashes, _ in latest), default=0)
        num_held = max(match.num_held, num_in_prefill)
        num_offloaded = min(match.num_offloaded, num_held - num_in_prefill)
        num_queued = sum(num_tokens for _, num_tokens in prompts)
        return Candidate(worker.info.incarnation, num_held, worker.num_requests, num_queued, num_offloaded, is_hinted)
