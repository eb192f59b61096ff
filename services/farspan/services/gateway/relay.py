"""Carries every running choice between the worker and the parser, one message each way an engine step."""

from collections.abc import Iterable
from itertools import count

from farspan.protos.v1.parser_pb2 import ParseResponse
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt
from farspan.protos.v1.worker_pb2 import WorkerOutput, WorkerSampling
from farspan.rpc.errors import RequestError
from farspan.services.gateway.generation import Choice, Generation
from farspan.services.gateway.links import LinkListener, ParserLink, WorkerLink
from farspan.services.gateway.sampling import choice_seed


class Relay:
    """A choice has one id at both services, so a step's packed arrays pass to the parser as they are."""

    def __init__(self, worker_address: str, parser_address: str, listener: LinkListener) -> None:
        self.worker = WorkerLink(worker_address, listener, self._on_worker_output)
        self.parser = ParserLink(parser_address, listener, self._on_parse_response)
        self._next_ids = count(1)
        self._choices: dict[int, Choice] = {}
        self._ids: dict[Generation, list[int]] = {}

    def start(
        self, generation: Generation, prompt: PreparedPrompt, sampling: WorkerSampling, stop: Iterable[str], salt: str
    ) -> None:
        token_ids, block_hashes, stops = prompt.token_ids, prompt.block_hashes, list(stop)
        parsing = prompt.parsing if prompt.HasField("parsing") else None
        grammar = prompt.grammar if prompt.HasField("grammar") else None
        parser_bytes = 4 * sum(map(len, stops)) + prompt.parsing.ByteSize()
        worker_bytes = len(token_ids) + sampling.ByteSize() + prompt.grammar.ByteSize()
        self._ids[generation] = []
        for choice in generation.choices:
            choice_id = next(self._next_ids)
            self._choices[choice_id] = choice
            self._ids[generation].append(choice_id)
            sampling.seed = choice_seed(generation.header.seed, choice.index)
            self.parser.outbox.next_message(parser_bytes).open.add(
                id=choice_id,
                stop=stops,
                min_tokens=sampling.min_tokens,
                hidden_token_ids=sampling.stop_token_ids,
                parsing=parsing,
            )
            self.worker.outbox.next_message(worker_bytes).add.add(
                id=choice_id,
                prompt_token_ids=token_ids,
                block_hashes=block_hashes,
                cache_salt=salt,
                sampling=sampling,
                grammar=grammar,
                media=prompt.media,
            )

    def stop(self, generation: Generation) -> None:
        """Cancel whatever is still running."""
        for choice_id in self._ids.pop(generation, ()):
            if self._choices.pop(choice_id, None):
                self.worker.outbox.next_message().cancel.append(choice_id)
                self.parser.outbox.next_message().cancel.append(choice_id)

    def fail_all(self, error: RequestError) -> None:
        for generation in {choice.generation for choice in self._choices.values()}:
            generation.fail(RequestError(error.status, error.message))
            self.stop(generation)

    def _on_worker_output(self, output: WorkerOutput) -> None:
        for start in output.starts:
            if choice := self._choices.get(start.request_id):
                choice.num_cached_tokens = start.num_cached_tokens
        choice_ids, counts, token_ids = output.request_ids[:], output.token_counts[:], output.token_ids[:]
        end = 0
        for choice_id, num_tokens in zip(choice_ids, counts, strict=True):
            end += num_tokens
            if choice := self._choices.get(choice_id):
                choice.token_ids += token_ids[end - num_tokens : end]
        for logprobs in output.logprobs:
            if choice := self._choices.get(logprobs.request_id):
                choice.add_logprobs(logprobs)

        request = self.parser.outbox.next_message(16 * len(token_ids))
        request.stream_ids.extend(choice_ids)
        request.token_counts.extend(counts)
        request.token_ids.extend(token_ids)
        for ending in output.ends:
            if choice := self._choices.get(ending.request_id):
                # Even a failure waits for the parser: it does not count if a stop string came first.
                choice.worker_outcome = ending.finish_reason or RequestError.from_failure(ending.failure)
                request.finish.append(ending.request_id)

    def _on_parse_response(self, response: ParseResponse) -> None:
        for delta in response.deltas:
            if (choice := self._choices.get(delta.stream_id)) is None:
                continue
            choice.generation.accept(choice, delta)
            if delta.finished:
                del self._choices[delta.stream_id]
                if choice.worker_outcome is None:
                    self.worker.outbox.next_message().cancel.append(delta.stream_id)
