"""A preprocessed request, with all that any worker or parser needs to start or resume it."""

import time
from array import array
from dataclasses import dataclass, field

from farspan.common.request_context import RequestContext
from farspan.kv_store.block_hash import MediaSpan, hash_blocks, root_hash
from farspan.protos.v1.parser_pb2 import ParseFork, ParseRequest, ParseStream
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PromptTarget
from farspan.protos.v1.worker_pb2 import Fork, KvSource, WorkerInput, WorkerRequest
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

    def hash_blocks_for(self, model_identity: str) -> bytes:
        """`block_hashes`, as a worker of another identity has them."""
        media = [MediaSpan(at, item.run_length, item.digest) for item in self.prompt.media for at in item.run_starts]
        root = root_hash(model_identity, self.target.cache_salt)
        return b"".join(hash_blocks(root, memoryview(self.prompt.token_ids).cast("I"), media))

    def add_prompt(
        self,
        outbox: Outbox[WorkerInput],
        request_id: int,
        block_hashes: bytes,
        kv_source: KvSource | None,
        more_bytes: int = 0,
    ) -> WorkerRequest:
        """Queue a request with what a prefill needs. The caller adds the rest, which takes about `more_bytes`."""
        prompt, now = self.prompt, time.monotonic()
        self.first_sent_at = self.first_sent_at or now
        return outbox.next_message(4 * self.generation.num_prompt_tokens + pixel_bytes(prompt) + more_bytes).add.add(
            id=request_id,
            prompt_token_ids=prompt.token_ids,
            block_hashes=block_hashes,
            cache_salt=self.target.cache_salt,
            media=prompt.media,
            traceparent=self.context.traceparent,
            client_request_id=self.context.request_id,
            group=self.group,
            priority=self.priority,
            age_s=now - self.first_sent_at,
            kv_source=kv_source,
        )

    def send_to_worker(self, outbox: Outbox[WorkerInput], kv_source: KvSource | None = None) -> None:
        """Send the unfinished choices, as one request and its forks."""
        prompt, generation = self.prompt, self.generation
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
        num_generated = sum(len(choice.token_ids) for choice in choices)
        num_bytes = 4 * num_generated + generation.sampling.ByteSize() + prompt.grammar.ByteSize()
        request = self.add_prompt(outbox, first.id, self.block_hashes, kv_source, num_bytes)
        request.generated_token_ids = first.generated_token_ids
        request.sampling.CopyFrom(generation.sampling)
        request.forks.extend(forks)
        if prompt.HasField("grammar"):
            request.grammar.CopyFrom(prompt.grammar)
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
