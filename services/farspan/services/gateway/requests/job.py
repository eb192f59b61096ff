"""A preprocessed request, with all that any worker or parser needs to start or resume it."""

from array import array
from dataclasses import dataclass, field

from farspan.common.request_context import RequestContext
from farspan.protos.v1.parser_pb2 import ParseRequest
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt
from farspan.protos.v1.worker_pb2 import WorkerInput
from farspan.services.gateway.clients.base import Outbox
from farspan.services.gateway.requests.generation import Choice, Generation
from farspan.services.gateway.requests.sampling import choice_seed


@dataclass(eq=False, slots=True)
class Job:
    generation: Generation
    prompt: PreparedPrompt
    stop: list[str]
    cache_salt: str
    model_identity: str
    context: RequestContext
    routing_key: int | None = None  # a hash of the routing hint and the salt
    block_hashes: bytes = field(init=False)  # kept here, since each read of the prompt's field copies it

    def __post_init__(self) -> None:
        self.block_hashes = self.prompt.block_hashes

    @property
    def unfinished(self) -> list[Choice]:
        """The choices that still need a worker."""
        return [it for it in self.generation.choices if it.worker_outcome is None and not it.is_parsed]

    def send_to_worker(self, outbox: Outbox[WorkerInput]) -> None:
        prompt, generation = self.prompt, self.generation
        token_ids = prompt.token_ids
        shared_bytes = len(token_ids) + len(self.block_hashes) + generation.sampling.ByteSize()
        shared_bytes += prompt.grammar.ByteSize() + media_bytes(prompt)
        for choice in self.unfinished:
            request = outbox.next_message(shared_bytes + 4 * len(choice.token_ids)).add.add(
                id=choice.id,
                prompt_token_ids=token_ids,
                generated_token_ids=array("I", choice.token_ids).tobytes(),
                block_hashes=self.block_hashes,
                cache_salt=self.cache_salt,
                sampling=generation.sampling,
                grammar=prompt.grammar if prompt.HasField("grammar") else None,
                media=prompt.media,
                traceparent=self.context.traceparent,
                client_request_id=self.context.request_id,
            )
            request.sampling.seed = choice_seed(generation.header.seed, choice.index)
            if choice.index:
                request.sampling.ClearField("num_prompt_logprobs")
            elif generation.echo:
                request.num_scored_tokens = generation.echo.num_scored

    def send_to_parser(self, outbox: Outbox[ParseRequest]) -> None:
        prompt, sampling = self.prompt, self.generation.sampling
        shared_bytes = 4 * sum(map(len, self.stop)) + prompt.parsing.ByteSize()
        shared_bytes += sum(check.ByteSize() for check in prompt.checks)
        for choice in self.generation.choices:
            if choice.is_parsed:
                continue
            message = outbox.next_message(shared_bytes + 4 * len(choice.token_ids))
            message.open.add(
                id=choice.id,
                stop=self.stop,
                min_tokens=sampling.min_tokens,
                hidden_token_ids=sampling.stop_token_ids,
                parsing=prompt.parsing if prompt.HasField("parsing") else None,
                checks=prompt.checks,
                num_replayed_tokens=choice.num_parsed_tokens,
                traceparent=self.context.traceparent,
            )
            if choice.token_ids:
                message.stream_ids.append(choice.id)
                message.token_counts.append(len(choice.token_ids))
                message.token_ids.extend(choice.token_ids)
            if choice.worker_outcome is not None:
                message.finish.append(choice.id)


def media_bytes(prompt: PreparedPrompt) -> int:
    return sum(item.num_frames * item.height * item.width * 3 for item in prompt.media)
