"""Answers the workers' requests for pixels."""

import asyncio
from collections.abc import Callable

from farspan.protos.v1.worker_pb2 import ItemPixels
from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.requests.generation import Generation
from farspan.services.gateway.requests.job import Job


class PixelSupply:
    def __init__(
        self, job_of_prefill: Callable[[int], Job | None], fail: Callable[[Generation, RequestError], None]
    ) -> None:
        self._job_of_prefill, self._fail = job_of_prefill, fail
        self._jobs: dict[int, Job] = {}  # by each choice's id
        self._tasks: dict[Generation, set[asyncio.Task[None]]] = {}

    def start(self, job: Job) -> None:
        if job.pixels:
            self._jobs |= {choice.id: job for choice in job.generation.choices}
            self._tasks[job.generation] = set()

    def stop(self, generation: Generation) -> None:
        for task in self._tasks.pop(generation, ()):
            task.cancel()
        for choice in generation.choices:
            self._jobs.pop(choice.id, None)

    def request(self, worker: WorkerLink, wanted: ItemPixels) -> None:
        if job := self._jobs.get(wanted.request_id) or self._job_of_prefill(wanted.request_id):
            tasks = self._tasks[job.generation]
            tasks.add(task := asyncio.create_task(self._send(worker, job, wanted.request_id, wanted.index)))
            task.add_done_callback(tasks.discard)

    async def _send(self, worker: WorkerLink, job: Job, request_id: int, index: int) -> None:
        assert job.pixels is not None
        try:
            pixels = await job.pixels.read(index)
        except RequestError as error:
            self._fail(job.generation, error)
            return
        if worker.is_up:  # one that has restarted ignores what it did not ask for
            worker.outbox.next_message(len(pixels)).pixels.add(request_id=request_id, index=index, pixels=pixels)
