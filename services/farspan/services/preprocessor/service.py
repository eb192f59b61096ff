"""The Preprocessor gRPC service."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import grpc
import numpy as np

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.tokenizer_config import TokenizerConfig
from farspan.checkpoint.vocabulary import Vocabulary, vocabulary_id
from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1 import preprocessor_pb2 as pb
from farspan.protos.v1 import preprocessor_pb2_grpc
from farspan.protos.v1.inference_pb2 import Conversation, DetokenizeRequest, DetokenizeResponse, Message
from farspan.rpc import server
from farspan.rpc.contract import CONTRACT_VERSION
from farspan.rpc.errors import RequestError, report_errors
from farspan.services.preprocessor.generation_config import read_defaults, read_eos_ids
from farspan.services.preprocessor.lanes import Lane, Lanes
from farspan.services.preprocessor.media.allowed_hosts import AllowedHosts
from farspan.services.preprocessor.media.families import load_processor
from farspan.services.preprocessor.media.fetch import MediaFetcher
from farspan.services.preprocessor.media.parts import MediaPart
from farspan.services.preprocessor.media.processor import SizeRule
from farspan.services.preprocessor.prompts import PromptBuilder
from farspan.services.preprocessor.tokenizing.detokenize import detokenize

logger = logging.getLogger(__name__)

SERVICE_NAME = "farspan.v1.Preprocessor"

Context = grpc.aio.ServicerContext[Any, Any]


class PreprocessorServicer(preprocessor_pb2_grpc.PreprocessorServicer):
    def __init__(
        self,
        model: str,
        tokenizer: str | None = None,
        chat_template_path: str | None = None,
        dialect: Dialect | None = None,
        allowed_media_domains: Sequence[str] = (),
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        media_size_rule: SizeRule = "vendor",
        *,
        generation_config: str = "auto",
        generation_overrides: Mapping[str, Any] | None = None,
        default_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        folder = resolve_checkpoint(model, weights=False, revision=revision)
        self._tokenizer_folder = (
            resolve_checkpoint(tokenizer, weights=False, revision=tokenizer_revision) if tokenizer else folder
        )
        processor = load_processor(folder, media_size_rule)
        self._builder = PromptBuilder(
            self._tokenizer_folder, read_eos_ids(folder), chat_template_path, dialect, processor
        )
        if default_template_kwargs:
            self._builder.set_default_variables(dict(default_template_kwargs))
        self._fetcher = MediaFetcher(AllowedHosts(allowed_media_domains))
        self._info = pb.PreprocessorInfo(
            model=model,
            defaults=read_defaults(folder, generation_config, generation_overrides),
            eos_token_ids=sorted(self._builder.eos_ids),
            has_tokenizer=self._builder.tokenizer is not None,
            dialect=self._builder.dialect.name if self._builder.dialect else "",
            vocabulary_id=vocabulary_id(self._tokenizer_folder),
            contract_version=CONTRACT_VERSION,
        )
        if templates := self._builder.templates:
            config = TokenizerConfig.load(self._tokenizer_folder)
            self._info.tokenizer_class = config.tokenizer_class
            self._info.named_tokens.update(config.named_tokens)
            self._info.chat_template = templates.sources.get("default", "")
            if templates.shows_tools and not self._builder.dialect:
                logger.warning(
                    "the chat template takes tools, but the model's tool call format is unknown, so calls will come "
                    "back as content; if it is a supported one, name it with --tool-call-parser"
                )
        self._lanes = Lanes()

    async def GetInfo(self, request: pb.GetPreprocessorInfoRequest, context: Context) -> pb.PreprocessorInfo:
        return self._info

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: Context) -> pb.Vocabulary:
        async with report_errors(context):
            token_bytes = (await asyncio.to_thread(Vocabulary.load, self._tokenizer_folder)).token_bytes
            offsets = np.fromiter(accumulate(map(len, token_bytes), initial=0), dtype="<i4")
            return pb.Vocabulary(data=b"".join(token_bytes), offsets=offsets.tobytes())

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.PreparedPrompt:
        async with report_errors(context):
            if request.target.vocabulary_id not in ("", self._info.vocabulary_id):
                raise RequestError(grpc.StatusCode.UNAVAILABLE, "the preprocessor's tokenizer has changed")
            parts, lane, num_bytes = await asyncio.to_thread(self._survey, request)
            async with self._fetcher.fetched(parts):
                return await lane.run(partial(self._builder.prepare, request), num_bytes)

    async def ReadPixels(self, request: pb.ReadPixelsRequest, context: Context) -> pb.ReadPixelsResponse:
        async with report_errors(context):
            pixels = self._builder.cached_pixels(request.digest)
            if not pixels and request.HasField("part"):
                conversation = Conversation(messages=[Message(parts=[request.part])])
                parts = self._builder.media_parts(pb.PrepareRequest(conversation=conversation))
                async with self._fetcher.fetched(parts):
                    work = partial(self._builder.read_pixels, parts[0], request.target, request.digest)
                    pixels = await self._lanes.media.run(work, 0)
            return pb.ReadPixelsResponse(pixels=pixels)

    async def Detokenize(self, request: DetokenizeRequest, context: Context) -> DetokenizeResponse:
        async with report_errors(context):
            work, num_bytes = partial(detokenize, request, self._builder.tokenizer), 4 * len(request.token_ids)
            return await self._lanes.for_text(num_bytes).run(work, num_bytes)

    def _survey(self, request: pb.PrepareRequest) -> tuple[list[MediaPart], Lane, int]:
        """A request's media, its first lane and its size."""
        parts, num_bytes = self._builder.media_parts(request), request.ByteSize()
        return parts, self._lanes.media if parts else self._lanes.for_text(num_bytes), num_bytes


def run_preprocessor(servicer: PreprocessorServicer, listen_address: str) -> None:
    """Serve until the process is told to stop."""
    register = partial(preprocessor_pb2_grpc.add_PreprocessorServicer_to_server, servicer)
    server.run(server.serve(listen_address, SERVICE_NAME, register))
