"""A preprocessed request, with all that any worker or parser needs to start or resume it."""

import time
from array import array
from dataclasses import dataclass, field

from farspan.common.request_context import RequestContext
from farspan.protos.v1.parser_pb2 import ParseFork, ParseRequest, ParseStream
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PromptTarget
from farspan.protos.v1.worker_pb2 import Fork, WorkerInput
from farspan.services.gateway.clients.base import Outbox
from farspan.services.gateway.requests.generation import Choice, Generation
from farspan.services.gateway.requests.pixels import PixelSource
from farspan.services.gateway.requests.sampling import choice_seed


@dataclass(eq=False, slots=True)
class Job:
    generation: Generation
    prompt: PreparedPrompt
    stop: list[str]
    target: PromptTarget
    context: RequestContext
    routing_key: int | None = None  # a hash of the routing hint and the salt
    priority: int = 0
    group: int = 0  # as in WorkerRequest
    pixels: PixelSource | None = None  # if it has media
    first_sent_at: float | None = None
    block_hashes: bytes = field(init=False)  # kept here, since each read of the prompt's field copies it

    def __post_init__(self) -> None:
        self.block_hashes = self.prompt.block_hashes

    @property
    def unfinished(self) -> list[Choice]:
        """The choices that still need a worker."""
        return [it for it in self.generation.choices if it.worker_outcome is None and not it.is_parsed]

    def send_to_worker(self, outbox: Outbox[WorkerInput]) -> None:
        """Send the unfinished choices, as one request and its forks."""
        prompt, generation, now = self.prompt, self.generation, time.monotonic()
        self.first_sent_at = self.first_sent_at or now
        if not (choices := self.unfinished):
            return
        first, *forks = (
            Fork(
                id=choice.id,
                seed=choice_seed(generation.header.seed, choice.index),
                generated_token_ids=array("I", choice.token_ids).tobytes(),
            )
            for choice in choices
        )
        num_tokens = generation.num_prompt_tokens + sum(len(choice.token_ids) for choice in choices)
        num_bytes = 4 * num_tokens + generation.sampling.ByteSize() + prompt.grammar.ByteSize() + pixel_bytes(prompt)
        request = outbox.next_message(num_bytes).add.add(
            id=first.id,
            prompt_token_ids=prompt.token_ids,
            generated_token_ids=first.generated_token_ids,
            block_hashes=self.block_hashes,
            cache_salt=self.target.cache_salt,
            sampling=generation.sampling,
            grammar=prompt.grammar if prompt.HasField("grammar") else None,
            media=prompt.media,
            traceparent=self.context.traceparent,
            client_request_id=self.context.request_id,
            forks=forks,
            group=self.group,
            priority=self.priority,
            age_s=now - self.first_sent_at,
        )
        request.sampling.seed = first.seed
        if choices[0].index:
            request.sampling.ClearField("num_prompt_logprobs")
        elif generation.echo:
            request.num_scored_tokens = generation.echo.num_scored

    def send_to_parser(self, outbox: Outbox[ParseRequest]) -> None:
        prompt, sampling = self.prompt, self.generation.sampling
        if not (choices := [choice for choice in self.generation.choices if not choice.is_parsed]):
            return
        stream = ParseStream(
            id=choices[0].id,
            stop=self.stop,
            min_tokens=sampling.min_tokens,
            hidden_token_ids=sampling.stop_token_ids,
            parsing=prompt.parsing if prompt.HasField("parsing") else None,
            checks=prompt.checks,
            num_replayed_tokens=choices[0].num_parsed_tokens,
            traceparent=self.context.traceparent,
            forks=[ParseFork(id=choice.id, num_replayed_tokens=choice.num_parsed_tokens) for choice in choices[1:]],
        )
        outbox.next_message(stream.ByteSize()).open.append(stream)
        for choice in choices:
            message = outbox.next_message(4 * len(choice.token_ids))
            if choice.token_ids:
                message.stream_ids.append(choice.id)
                message.token_counts.append(len(choice.token_ids))
                message.token_ids.extend(choice.token_ids)
            if choice.worker_outcome is not None:
                message.finish.append(choice.id)


def pixel_bytes(prompt: PreparedPrompt) -> int:
    """Of the items that came with their pixels."""
    return sum(len(item.pixels) for item in prompt.media)
