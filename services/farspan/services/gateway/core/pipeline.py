"""The one path that a request takes, whichever API it came through: check, preprocess, admit, route, generate."""

import asyncio
import logging
import secrets
import time
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import count, islice

import grpc

from farspan.common import limits, request_context
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PrepareRequest, PreprocessorInfo, PromptTarget
from farspan.protos.v1.worker_pb2 import WorkerInfo
from farspan.rpc.errors import RequestError, check_limit, invalid
from farspan.services.gateway.clients.base import Link, unavailable
from farspan.services.gateway.clients.preprocessor import PreprocessorLink
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.core.admission import Quota
from farspan.services.gateway.core.calls import Calls
from farspan.services.gateway.core.relay import WRONG_PARSER, OnFirstToken, OnStep, Relay
from farspan.services.gateway.history.recent import RecentRequests
from farspan.services.gateway.requests.batch import Batch, start_batch
from farspan.services.gateway.requests.generation import Generation
from farspan.services.gateway.requests.job import Job, pixel_bytes
from farspan.services.gateway.requests.pixels import PixelSource
from farspan.services.gateway.requests.prompt_echo import PromptEcho
from farspan.services.gateway.requests.sampling import check_can_stop, check_sampling, is_prompt_only, resolve_sampling
from farspan.services.gateway.routing.dispatcher import NO_WORKER

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "the server is shutting down"
_WRONG_WORKERS = "the workers have another tokenizer than the preprocessor; give every service the same model"


class Pipeline:
    def __init__(
        self,
        config: GatewayConfig,
        on_step: OnStep,
        on_first_token: OnFirstToken,
        on_finish: Callable[[Generation], None],
    ) -> None:
        self._config = config
        self._on_finish = on_finish
        self.readiness_changed = asyncio.Event()
        self._preprocessor = PreprocessorLink(config, self._on_change)
        self._relay = Relay(config, self._on_change, on_step, on_first_token)
        self.fleet, self.recent = self._relay.fleet, RecentRequests()
        self._text_services = (self._preprocessor, self._relay.parser)
        self._is_draining = self._is_closed = self._was_mismatched = False
        self._choice_ids = count(1)
        self.calls = calls = Calls(config.client_timeout_s)
        queue_length = limits.Limit(config.max_queued_requests, "queued requests (--max-num-queued-reqs)")
        self._open_choices = Quota(queue_length, calls)
        self._open_bytes = Quota(limits.QUEUED_BYTES, calls)
        self._open_tokens = Quota(limits.QUEUED_TOKENS, calls)
        self._open_media = Quota(limits.QUEUED_PIXELS, calls)

    async def run(self) -> None:
        """Maintain the links to the other services until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._preprocessor.maintain())
            group.create_task(self._relay.run())
            group.create_task(self.calls.enforce_deadlines())

    @property
    def model_name(self) -> str:
        """The served model's name, or "" until it is known."""
        return self._config.served_model_name or self._preprocessor.info.model

    @property
    def checkpoint(self) -> PreprocessorInfo:
        return self._preprocessor.info

    @property
    def workers(self) -> list[WorkerLink]:
        """The workers that are up."""
        return self._relay.fleet.up

    @property
    def is_ready(self) -> bool:
        try:
            self.require_ready()
        except RequestError:
            return False
        return True

    def require_ready(self) -> None:
        self._worker_info(grace_s=0)

    def require_queue_slot(self) -> None:
        self._open_choices.require(1)

    def hold_bytes(self, num_bytes: int = 0, param: str = "request") -> AbstractContextManager[Callable[[int], None]]:
        """Count a request or a whole reply against the queue's limit. Yields a function that adds more bytes."""
        return self._open_bytes.hold(num_bytes, param)

    async def drain(self) -> None:
        """Refuse new requests, and wait until the open ones have been read."""
        self._is_draining = True
        self.readiness_changed.set()
        await self.calls.are_over.wait()

    def close(self) -> None:
        self._is_draining = self._is_closed = True
        self._relay.fail_all(unavailable(_SHUTTING_DOWN))

    def model_info(self, name: str = "") -> pb.ModelInfo:
        """Describe the served model. Raises unless `name` is one of its names, or empty."""
        worker, checkpoint = self._worker_info(self._config.failover_timeout_s), self._preprocessor.info
        self._check_name(name)
        return pb.ModelInfo(
            name=name or self.model_name,
            architecture=worker.architecture,
            vocab_size=worker.vocab_size,
            max_model_len=worker.max_model_len,
            dtype=worker.dtype,
            backend=worker.backend,
            eos_token_ids=[index for index in checkpoint.eos_token_ids if index < worker.vocab_size],
            dialect=checkpoint.dialect,
        )

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        self.model_info(request.model)
        with self._open_choices.hold(1), ExitStack() as holds:
            prepared = await self._preprocess(request, None, holds)
        return pb.TokenizeResponse(token_ids=array("I", prepared.token_ids))

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        self.model_info(request.model)
        with self._open_choices.hold(1), self.hold_bytes(request.ByteSize()):
            return await self._preprocessor.detokenize(request)

    async def start(self, request: pb.ChatRequest | pb.GenerateRequest) -> Generation | Batch:
        """Accept `request` or raise. Use the result in a `with`: leaving that cancels whatever is unfinished."""
        if isinstance(request, pb.ChatRequest) or not request.HasField("prompts"):
            return await self._start(request)
        check_limit("prompt", len(request.prompts.prompts), limits.PROMPTS)
        self._open_choices.require(len(request.prompts.prompts) * min(request.sampling.n or 1, limits.CHOICES.maximum))
        return await start_batch(request, partial(self._start, group=secrets.randbits(64) or 1))

    async def _start(self, request: pb.ChatRequest | pb.GenerateRequest, group: int = 0) -> Generation:
        worker = self._worker_info(self._config.failover_timeout_s)
        self._check_name(request.model)
        check_sampling(request.sampling, worker.vocab_size, self._preprocessor.info)
        check_limit("cache_salt", len(request.cache_salt), limits.CACHE_SALT)
        holds = ExitStack()
        try:
            holds.enter_context(self._open_choices.hold(request.sampling.n or 1))
            job = await self._prepare(request, worker, holds, group)
            holds.callback(job.generation.choices.clear)  # breaks a reference cycle, to free them at once
            holds.callback(self._relay.stop, job.generation)
            prepared_at = time.monotonic()
            await self._relay.start(job)
            conversation = request.conversation if isinstance(request, pb.ChatRequest) else None
            holds.callback(self.recent.add(job, conversation, prepared_at))
            if self._is_closed:
                raise unavailable(_SHUTTING_DOWN)
        except BaseException:
            holds.close()
            raise
        holds.callback(self._on_finish, job.generation)
        return job.generation

    async def _prepare(
        self, request: pb.ChatRequest | pb.GenerateRequest, worker: WorkerInfo, holds: ExitStack, group: int
    ) -> Job:
        arrived_at, context = time.monotonic(), request_context.current()
        checkpoint, params = self._preprocessor.info, request.sampling
        target = PromptTarget(
            model_identity=worker.model_identity,
            vocab_size=worker.vocab_size,
            max_model_len=worker.max_model_len,
            cache_salt=request.cache_salt,
            accepts_media=worker.accepts_media,
            vocabulary_id=checkpoint.vocabulary_id,
        )
        prompt = await self._preprocess(request, target, holds)
        if prompt.grammar.lark or prompt.grammar.format_json:
            check_can_stop(params, checkpoint)
        token_ids, num_choices = prompt.token_ids, params.n or 1
        num_tokens = len(token_ids) // 4
        holds.enter_context(self._open_tokens.hold(num_tokens, "prompt"))
        holds.enter_context(self._open_media.hold(pixel_bytes(prompt), "messages"))
        header = pb.Reply(
            id=context.request_id,
            model=self.model_name,
            seed=params.seed if params.HasField("seed") else secrets.randbits(53),  # exact as a JSON double
            prompt_token_ids=array("I", token_ids) if request.return_token_ids and not group else (),
        )
        generation = Generation(
            header,
            num_tokens,
            worker.max_model_len,
            resolve_sampling(params, worker.vocab_size, checkpoint, worker.max_model_len - num_tokens),
            islice(self._choice_ids, num_choices),
            arrived_at,
            request.return_token_ids,
            token_bytes=await self._preprocessor.token_bytes() if params.HasField("logprobs") else None,
            on_close=holds.close,
            forces_tool=isinstance(request, pb.ChatRequest) and request.conversation.tool_choice.HasField("name"),
            is_prompt_only=is_prompt_only(params),
            echo=await self._echo(request, token_ids, request.return_token_ids and bool(group)),
            hold_bytes=holds.enter_context(self.hold_bytes(param="reply")),
        )
        check_limit("prompt_logprobs", generation.num_prompt_logprobs, limits.PROMPT_LOGPROBS)
        holds.enter_context(self._open_tokens.hold(2 * generation.num_prompt_logprobs // num_choices))
        routing_key = hash((request.cache_salt, request.routing_hint)) if request.routing_hint else None
        job = Job(generation, prompt, list(params.stop), target, context, routing_key, request.priority, group)
        if isinstance(request, pb.ChatRequest) and prompt.media:
            job.pixels = PixelSource(self._preprocessor, request.conversation, target, prompt.media)
        return job

    async def _preprocess(
        self,
        request: pb.ChatRequest | pb.GenerateRequest | pb.TokenizeRequest,
        target: PromptTarget | None,
        holds: ExitStack,
    ) -> PreparedPrompt:
        serialized = _prepare_request(request, target).SerializeToString()  # `ByteSize` would cost as much again
        holds.enter_context(self.hold_bytes(len(serialized)))
        return await self._preprocessor.prepare(serialized)

    async def _echo(
        self, request: pb.ChatRequest | pb.GenerateRequest, packed_ids: bytes, with_ids: bool
    ) -> PromptEcho | None:
        token_ids, text = memoryview(packed_ids).cast("I"), ""
        if isinstance(request, pb.GenerateRequest) and request.echo:
            try:
                text = (
                    request.text
                    or (await self._preprocessor.detokenize(pb.DetokenizeRequest(token_ids=token_ids))).text
                )
            except RequestError as error:
                raise error.renamed({"token_ids": "prompt"}) from None
        token_bytes = await self._preprocessor.token_bytes() if request.sampling.HasField("prompt_logprobs") else None
        is_wanted = text or with_ids or token_bytes is not None
        return PromptEcho(token_ids, text, with_ids, token_bytes) if is_wanted else None

    def _worker_info(self, grace_s: float) -> WorkerInfo:
        """The workers' common info. Raises if there is no worker, or another service has been down for `grace_s`."""
        if self._is_draining:
            raise unavailable(_SHUTTING_DOWN)
        if (info := self._relay.fleet.info) is None:
            raise unavailable(_WRONG_WORKERS if self._relay.fleet.available else NO_WORKER)
        for link in self._text_services:
            link.raise_if_down_for(grace_s)
        if not self._relay.can_parse(self.checkpoint.vocabulary_id):
            raise unavailable(WRONG_PARSER)
        return info

    def _on_change(self, link: Link | None = None) -> None:
        if self._preprocessor.is_up:
            self._relay.fleet.set_vocabulary(self.checkpoint.vocabulary_id)
        is_mismatched = not self._relay.can_parse(self.checkpoint.vocabulary_id)
        if is_mismatched and not self._was_mismatched:
            logger.warning(WRONG_PARSER)
        self._was_mismatched = is_mismatched
        self.readiness_changed.set()

    def _check_name(self, name: str) -> None:
        names = (self.model_name, *self._config.other_model_names)
        if name and name not in names:
            message = f"model {name[:200]!r} does not exist; this server has {', '.join(map(repr, names))}"
            raise RequestError(grpc.StatusCode.NOT_FOUND, message, "model", "model_not_found")


def _thinking_budget(request: pb.ChatRequest) -> int | None:
    """None for a budget that max_tokens would never let the reasoning reach."""
    if (
        not request.HasField("thinking_token_budget")
        or 0 < request.sampling.max_tokens <= request.thinking_token_budget
    ):
        return None
    return request.thinking_token_budget


def _prepare_request(
    request: pb.ChatRequest | pb.GenerateRequest | pb.TokenizeRequest, target: PromptTarget | None = None
) -> PrepareRequest:
    response_format = None if isinstance(request, pb.TokenizeRequest) else request.response_format
    if isinstance(request, pb.ChatRequest):
        single = request.HasField("parallel_tool_calls") and not request.parallel_tool_calls
        return PrepareRequest(
            conversation=request.conversation,
            target=target,
            response_format=response_format,
            single_tool_call=single,
            defers_pixels=True,
            thinking_token_budget=_thinking_budget(request),
        )
    kind = request.WhichOneof("prompt") if isinstance(request, pb.GenerateRequest) else request.WhichOneof("input")
    if kind is None:
        raise invalid("prompt" if isinstance(request, pb.GenerateRequest) else "input", "is required")
    prepared = PrepareRequest(target=target, response_format=response_format, **{kind: getattr(request, kind)})
    prepared.omit_special_tokens = request.HasField("add_special_tokens") and not request.add_special_tokens
    return prepared
