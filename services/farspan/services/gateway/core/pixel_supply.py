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
        self, worker_of: Callable[[Generation], WorkerLink | None], fail: Callable[[Generation, RequestError], None]
    ) -> None:
        self._worker_of, self._fail = worker_of, fail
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

    def request(self, wanted: ItemPixels) -> None:
        if job := self._jobs.get(wanted.request_id):
            tasks = self._tasks[job.generation]
            tasks.add(task := asyncio.create_task(self._send(job, wanted.request_id, wanted.index)))
            task.add_done_callback(tasks.discard)

    async def _send(self, job: Job, request_id: int, index: int) -> None:
        assert job.pixels is not None
        try:
            pixels = await job.pixels.read(index)
        except RequestError as error:
            self._fail(job.generation, error)
            return
        if worker := self._worker_of(job.generation):  # one that has taken over ignores what it did not ask for
            worker.outbox.next_message(len(pixels)).pixels.add(request_id=request_id, index=index, pixels=pixels)
