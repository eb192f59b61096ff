"""The one path that a request takes, whichever API it came through: check, preprocess, admit, generate."""

import asyncio
import secrets
from struct import unpack

import grpc

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest, PromptTarget
from farspan.rpc.errors import RequestError, invalid
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.generation import Generation
from farspan.services.gateway.links import Link, PreprocessorLink, unavailable
from farspan.services.gateway.relay import Relay
from farspan.services.gateway.sampling import check_can_stop, check_sampling, pick_seed, resolve_sampling

MAX_OPEN_CHOICES = 4096  # from arrival until the client has read the reply
MAX_OPEN_PROMPT_TOKENS = 1 << 27  # over those choices; 512 MiB of ids
MAX_CACHE_SALT_CHARS = 1024


class Pipeline:
    def __init__(self, config: GatewayConfig) -> None:
        self._served_model_name = config.served_model_name
        self._preprocessor = PreprocessorLink(config.preprocessor_address, self)
        self._relay = Relay(config.worker_address, config.parser_address, self)
        self.links = (self._relay.worker, self._preprocessor, self._relay.parser)
        self.readiness_changed = asyncio.Event()
        self._is_closing = False
        self._num_open_choices = 0
        self._num_open_prompt_tokens = 0

    @property
    def is_ready(self) -> bool:
        return not self._is_closing and all(link.is_up for link in self.links)

    def require_ready(self) -> None:
        if self._is_closing:
            raise unavailable("the server is shutting down")
        for link in self.links:
            if not link.is_up:
                raise unavailable(f"the {link.name} is unavailable: it is still starting, or has stopped")

    def link_changed(self, link: Link) -> None:
        if not link.is_up and link is not self._preprocessor:
            self._relay.fail_all(unavailable(f"the {link.name} became unavailable during the request"))
        self.readiness_changed.set()

    def close(self) -> None:
        self._is_closing = True
        self._relay.fail_all(unavailable("the server is shutting down"))

    def model_info(self, name: str = "") -> pb.ModelInfo:
        """Describes the served model, provided that `name` is its name or empty."""
        self.require_ready()
        worker, checkpoint = self._relay.worker.info, self._preprocessor.info
        served = self._served_model_name or checkpoint.model
        if name and name != served:
            message = f"model {name[:200]!r} does not exist; this server has {served!r}"
            raise RequestError(grpc.StatusCode.NOT_FOUND, message, "model", "model_not_found")
        return pb.ModelInfo(
            name=served,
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
        prepared = await self._preprocessor.prepare(_prompt_of(request))
        return pb.TokenizeResponse(token_ids=_unpacked(prepared.token_ids))

    async def start(self, request: pb.ChatRequest | pb.GenerateRequest) -> Generation:
        """Accept `request` or raise. Use the result in a `with`: leaving that cancels whatever is unfinished."""
        model = self.model_info(request.model)
        check_sampling(request.sampling, model.vocab_size, self._preprocessor.info)
        if len(request.cache_salt) > MAX_CACHE_SALT_CHARS:
            raise invalid("cache_salt", f"can have at most {MAX_CACHE_SALT_CHARS} characters")
        num_choices = request.sampling.n or 1
        if self._num_open_choices + num_choices > MAX_OPEN_CHOICES:
            raise _full(f"{MAX_OPEN_CHOICES} open choices")
        self._num_open_choices += num_choices
        try:
            return await self._launch(request, model.name, num_choices)
        except BaseException:
            self._num_open_choices -= num_choices
            raise

    async def _launch(self, request: pb.ChatRequest | pb.GenerateRequest, name: str, num_choices: int) -> Generation:
        worker, checkpoint, params = self._relay.worker.info, self._preprocessor.info, request.sampling
        target = PromptTarget(
            model_identity=worker.model_identity,
            vocab_size=worker.vocab_size,
            max_model_len=worker.max_model_len,
            cache_salt=request.cache_salt,
            accepts_media=worker.accepts_media,
        )
        prompt = await self._preprocessor.prepare(_prompt_of(request, target))
        if prompt.HasField("grammar"):
            check_can_stop(params, checkpoint)
            await self._relay.worker.compile_grammar(prompt.grammar)
        token_bytes = await self._preprocessor.token_bytes() if params.HasField("logprobs") else None

        self.require_ready()
        if self._relay.worker.info != worker:
            raise unavailable("the worker changed during the request")
        token_ids = prompt.token_ids
        num_tokens = len(token_ids) // 4
        if self._num_open_prompt_tokens + num_tokens * num_choices > MAX_OPEN_PROMPT_TOKENS:
            raise _full(f"{MAX_OPEN_PROMPT_TOKENS} prompt tokens in open choices")
        sampling = resolve_sampling(params, worker.vocab_size, checkpoint, worker.max_model_len - num_tokens)
        header = pb.Reply(
            id=secrets.token_hex(16),
            model=name,
            seed=params.seed if params.HasField("seed") else pick_seed(),
            prompt_token_ids=_unpacked(token_ids) if request.return_token_ids else (),
        )
        names_its_tool = isinstance(request, pb.ChatRequest) and request.conversation.tool_choice.HasField("name")
        generation = Generation(
            header, num_tokens, num_choices, request.return_token_ids, token_bytes, self._release, names_its_tool
        )
        self._relay.start(generation, prompt, sampling, params.stop, request.cache_salt)
        self._num_open_prompt_tokens += num_tokens * num_choices
        return generation

    def _release(self, generation: Generation) -> None:
        self._relay.stop(generation)
        self._num_open_choices -= len(generation.choices)
        self._num_open_prompt_tokens -= len(generation.choices) * generation.num_prompt_tokens
        generation.choices.clear()  # they point back at it, and a long output should not wait for the collector


def _prompt_of(
    request: pb.ChatRequest | pb.GenerateRequest | pb.TokenizeRequest, target: PromptTarget | None = None
) -> PrepareRequest:
    form = None if isinstance(request, pb.TokenizeRequest) else request.response_format
    if isinstance(request, pb.ChatRequest):
        single = request.HasField("parallel_tool_calls") and not request.parallel_tool_calls
        return PrepareRequest(
            conversation=request.conversation, target=target, response_format=form, single_tool_call=single
        )
    kind = request.WhichOneof("prompt") if isinstance(request, pb.GenerateRequest) else request.WhichOneof("input")
    if kind is None:
        raise invalid("prompt" if isinstance(request, pb.GenerateRequest) else "input", "is required")
    return PrepareRequest(target=target, response_format=form, **{kind: getattr(request, kind)})


def _unpacked(token_ids: bytes) -> tuple[int, ...]:
    return unpack(f"<{len(token_ids) // 4}I", token_ids)


def _full(limit: str) -> RequestError:
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the server is at its limit of {limit}; try again later")
