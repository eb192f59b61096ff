"""The token path: from the workers through the parser to each request, in one message per engine step."""

import asyncio
import logging
import time
from collections.abc import Callable

from farspan.common import request_context
from farspan.protos.v1.parser_pb2 import ParseResponse
from farspan.protos.v1.worker_pb2 import WorkerOutput
from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.base import Link, unavailable
from farspan.services.gateway.clients.parser import ParserLink
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.core.pacer import Pacer
from farspan.services.gateway.core.pixel_supply import PixelSupply
from farspan.services.gateway.requests.generation import Choice, Generation
from farspan.services.gateway.requests.job import Job
from farspan.services.gateway.requests.logprobs import unpack
from farspan.services.gateway.routing.dispatcher import Dispatcher
from farspan.services.gateway.routing.workers import Fleet, vocabularies_match

logger = logging.getLogger(__name__)

MAX_RETRIES_WITHOUT_PROGRESS = 5
WRONG_PARSER = "the parser has another tokenizer than the preprocessor; give every service the same model"

OnStep = Callable[[int, list[float]], None]  # takes a worker step's token count and inter-token latencies
OnFirstToken = Callable[[Generation, int], None]  # takes the count of cached prompt tokens too


class Relay:
    """Forwards the workers' tokens to the parser, and the parser's deltas to their requests.

    A choice has one id at every service, so a step's packed arrays pass to the parser as they are. Each choice keeps
    its tokens, so that a restarted parser can be sent them all again.
    """

    def __init__(
        self, config: GatewayConfig, on_change: Callable[[], None], on_step: OnStep, on_first_token: OnFirstToken
    ) -> None:
        self.fleet = Fleet(config, self._on_worker_change, self._on_worker_output)
        self.parser = ParserLink(config, self._on_parser_change, self._on_parse_response)
        self._dispatcher = Dispatcher(config, self.fleet, self._give_up)
        self._pixels = PixelSupply(self._dispatcher.disaggregation.job_of, self._fail)
        self._on_change = on_change
        self._on_step, self._on_first_token = on_step, on_first_token
        self._pacer = Pacer()
        self._failover_timeout_s = config.failover_timeout_s
        self._parser_deadline: asyncio.TimerHandle | None = None
        self._choices: dict[int, Choice] = {}  # those that the parser has not finished
        self._jobs: dict[Generation, Job] = {}

    async def run(self) -> None:
        """Maintain the links to the workers and the parser until cancelled."""
        async with asyncio.TaskGroup() as group:
            for work in (self.parser.maintain, self.fleet.run, self._dispatcher.run):
                group.create_task(work())

    async def start(self, job: Job) -> None:
        """Send a job to a worker and the parser. Whether it returns or raises, `stop` must follow."""
        await self.parser.wait_until_up(self._failover_timeout_s)
        self._pixels.start(job)
        await self._dispatcher.start(job)
        self.parser.raise_if_down_for(self._failover_timeout_s)
        if not self.can_parse(job.target.vocabulary_id):
            raise unavailable(WRONG_PARSER)
        self._jobs[job.generation] = job
        self._choices.update((choice.id, choice) for choice in job.generation.choices)
        if self.parser.is_up:
            job.send_to_parser(self.parser.outbox)

    def can_parse(self, vocabulary_id: str) -> bool:
        return vocabularies_match(self.parser.info.vocabulary_id, vocabulary_id)

    def stop(self, generation: Generation) -> None:
        """Cancel whatever is still running."""
        self._dispatcher.stop(generation)
        self._pixels.stop(generation)
        self._jobs.pop(generation, None)
        for choice in generation.choices:
            if self._choices.pop(choice.id, None) and self.parser.is_up:
                self.parser.outbox.next_message().cancel.append(choice.id)

    def fail_all(self, error: RequestError) -> None:
        for generation in {choice.generation for choice in self._choices.values()}:
            self._fail(generation, error)

    def _on_worker_change(self, worker: WorkerLink) -> None:
        self._dispatcher.worker_changed(worker)
        self._on_change()

    def _on_parser_change(self, parser: Link) -> None:
        if parser.is_up:
            self._replay()
        else:
            error = unavailable("the parser became unavailable during the request, and did not come back in time")
            loop = asyncio.get_running_loop()
            self._parser_deadline = loop.call_later(self._failover_timeout_s, self.fail_all, error)
        self._on_change()

    def _replay(self) -> None:
        if self._parser_deadline:
            self._parser_deadline.cancel()
        for choice in list(self._choices.values()):
            choice.num_retries_without_progress += choice.num_parsed_tokens < len(choice.token_ids)
            if choice.num_retries_without_progress > MAX_RETRIES_WITHOUT_PROGRESS:
                self._fail(choice.generation, unavailable("the parser stopped repeatedly during the request"))
        for job in list(self._jobs.values()):
            if self.can_parse(job.target.vocabulary_id):
                job.send_to_parser(self.parser.outbox)
            elif not all(choice.is_parsed for choice in job.generation.choices):
                self._fail(job.generation, unavailable(WRONG_PARSER))

    def _give_up(self, job: Job, error: RequestError) -> None:
        """End the choices as a worker's failure would, so that the tokens received so far still reach the client."""
        with request_context.bound(job.context):
            logger.warning("%s", error.message)
        for choice in job.unfinished:
            choice.worker_outcome = error
            if self.parser.is_up:
                self.parser.outbox.next_message().finish.append(choice.id)

    def _fail(self, generation: Generation, error: RequestError) -> None:
        generation.fail(error)
        self.stop(generation)

    def _on_worker_output(self, worker: WorkerLink, output: WorkerOutput) -> None:
        now, choices = time.monotonic(), self._choices
        for wanted in output.wanted_pixels:
            self._pixels.request(worker, wanted)
        for scores in output.prompt_logprobs:
            if (choice := choices.get(scores.request_id)) and choice.generation.echo:
                choice.generation.echo.add_scores(scores)
        for start in output.starts:
            if choice := choices.get(start.request_id):
                is_first = choice.generation.first_token_at is None
                choice.generation.record_start(choice, start, now)
                if is_first:
                    self._on_first_token(choice.generation, start.num_cached_tokens)
                self._dispatcher.choice_started(choice, start.num_cached_tokens)
        choice_ids, counts, token_ids = output.request_ids[:], output.token_counts[:], output.token_ids[:]
        end, gaps_s = 0, []
        for choice_id, num_tokens in zip(choice_ids, counts, strict=True):
            end += num_tokens
            if choice := choices.get(choice_id):
                if choice.token_ids:
                    gaps_s.append(now - choice.last_token_at)
                choice.last_token_at = now
                choice.token_ids += token_ids[end - num_tokens : end]
        for logprobs in output.logprobs:
            if choice := choices.get(logprobs.request_id):
                choice.logprobs += unpack(logprobs)
        for drafts in output.drafts:
            if choice := choices.get(drafts.request_id):
                choice.num_draft_tokens += drafts.num_draft_tokens
                choice.num_accepted_tokens += drafts.num_accepted_tokens
        ended = []
        for request_end in output.ends:
            if choice := choices.get(request_end.request_id):
                # Even a failure waits for the parser: it does not count if a stop string came first.
                choice.worker_outcome = request_end.finish_reason or RequestError.from_failure(request_end.failure)
                self._dispatcher.choice_ended(choice)
                ended.append(choice.id)
            else:
                self._dispatcher.disaggregation.request_ended(request_end)

        if self.parser.is_up:
            request = self.parser.outbox.next_message(16 * len(token_ids))
            request.stream_ids.extend(choice_ids)
            request.token_counts.extend(counts)
            request.token_ids.extend(token_ids)
            request.finish.extend(ended)
        if token_ids:
            self._on_step(len(token_ids), gaps_s)

    def _on_parse_response(self, response: ParseResponse) -> None:
        for delta in response.deltas:
            if (choice := self._choices.get(delta.stream_id)) is None:
                continue
            choice.generation.accept(choice, delta)
            if choice.is_parsed:
                del self._choices[choice.id]
                self._dispatcher.choice_ended(choice)
                continue
            self._pacer.add(choice.generation.wake)
            try:
                choice.generation.hold_unread()
            except RequestError as error:
                self._fail(choice.generation, error)
        self._pacer.release()
