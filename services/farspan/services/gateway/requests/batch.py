"""A request with several prompts. Each runs as a request of its own, and their replies are read as one."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from farspan.common import limits
from farspan.protos.v1.inference_pb2 import GenerateRequest, Reply, Usage
from farspan.rpc.errors import RequestError, check_limit, invalid
from farspan.services.gateway.requests.generation import Generation


class Batch:
    """Has `Generation`'s interface for front ends."""

    def __init__(self, generations: list[Generation], exits: ExitStack) -> None:
        self.generations, self.header = generations, generations[0].header
        self._exits = exits
        self._reads: dict[asyncio.Task[Reply], int] = {}
        self._unstarted = list(range(len(generations)))

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *exc_info: object) -> None:
        for read in self._reads:
            if not read.cancel():
                read.exception()  # so that asyncio does not log it
        self._exits.close()

    @property
    def is_over(self) -> bool:
        return not (self._reads or self._unstarted)

    async def read(self) -> Reply:
        self._reads |= {asyncio.create_task(self.generations[it].read()): it for it in self._unstarted}
        self._unstarted = []
        done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_COMPLETED)
        first = min(done, key=self._reads.__getitem__)
        reply, number = first.result(), self._reads.pop(first)
        for delta in reply.choices:
            delta.index += number * len(self.generations[number].choices)
        if not reply.HasField("usage"):
            self._unstarted.append(number)
        reply.ClearField("usage")
        if self.is_over:
            reply.usage.CopyFrom(self.usage())
        return reply

    def usage(self) -> Usage:
        parts = [generation.usage() for generation in self.generations]
        return Usage(**{name: sum(getattr(it, name) for it in parts) for name in Usage.DESCRIPTOR.fields_by_name})


async def start_batch(request: GenerateRequest, start: Callable[[GenerateRequest], Awaitable[Generation]]) -> Batch:
    """Accept every prompt, or none."""
    if not request.prompts.prompts:
        raise invalid("prompt", "must not be empty")
    single, generations = GenerateRequest(), list[Generation]()
    single.CopyFrom(request)
    if not request.sampling.HasField("seed"):
        single.sampling.seed = secrets.randbits(53)
    with ExitStack() as exits:
        for number, prompt in enumerate(request.prompts.prompts):
            if prompt.HasField("text"):
                single.text = prompt.text
            else:
                single.token_ids.CopyFrom(prompt.token_ids)
            try:
                generations.append(exits.enter_context(await start(single)))
            except RequestError as error:
                raise error.renamed({"prompt": f"prompt[{number}]"}) from None
            check_limit("prompt", sum(it.num_prompt_logprobs for it in generations), limits.PROMPT_LOGPROBS)
        return Batch(generations, exits.pop_all())
