"""The Preprocessor gRPC service."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import grpc
import numpy as np

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.tokenizer_config import TokenizerConfig
from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1 import preprocessor_pb2 as pb
from farspan.protos.v1 import preprocessor_pb2_grpc
from farspan.protos.v1.inference_pb2 import DetokenizeRequest, DetokenizeResponse
from farspan.rpc import server
from farspan.rpc.errors import RequestError, report_errors
from farspan.services.preprocessor.generation_config import read_defaults, read_eos_ids
from farspan.services.preprocessor.media.allowed_hosts import AllowedHosts
from farspan.services.preprocessor.media.families import load_processor
from farspan.services.preprocessor.media.fetch import MediaFetcher
from farspan.services.preprocessor.media.parts import MediaPart
from farspan.services.preprocessor.output_rules import has_schemas_to_enforce
from farspan.services.preprocessor.prompts import PromptBuilder
from farspan.services.preprocessor.tokenizing.detokenize import detokenize

logger = logging.getLogger(__name__)

SERVICE_NAME = "farspan.v1.Preprocessor"
_LONG_REQUEST_BYTES = 256 << 10
_HUGE_REQUEST_BYTES = 8 << 20  # twice a million tokens of prose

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
    ) -> None:
        folder = resolve_checkpoint(model, weights=False, revision=revision)
        self._tokenizer_folder = (
            resolve_checkpoint(tokenizer, weights=False, revision=tokenizer_revision) if tokenizer else folder
        )
        self._builder = PromptBuilder(
            self._tokenizer_folder, read_eos_ids(folder), chat_template_path, dialect, load_processor(folder)
        )
        self._fetcher = MediaFetcher(AllowedHosts(allowed_media_domains))
        self._info = pb.PreprocessorInfo(
            model=model,
            defaults=read_defaults(folder),
            eos_token_ids=sorted(self._builder.eos_ids),
            has_tokenizer=self._builder.tokenizer is not None,
            dialect=self._builder.dialect.name if self._builder.dialect else "",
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
        # One executor for each size of prompt bounds the memory of large ones, and small ones never wait behind them.
        self._short_executor = ThreadPoolExecutor(2, "short-prompts")
        self._long_executor = ThreadPoolExecutor(1, "long-prompts")
        self._huge_executor = ThreadPoolExecutor(1, "huge-prompts")
        self._schema_executor = ThreadPoolExecutor(16, "schemas")  # a schema's size does not tell what it costs
        self._image_executor = ThreadPoolExecutor(2, "images")
        self._video_executor = ThreadPoolExecutor(1, "videos")

    async def GetInfo(self, request: pb.GetPreprocessorInfoRequest, context: Context) -> pb.PreprocessorInfo:
        return self._info

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: Context) -> pb.Vocabulary:
        async with report_errors(context):
            token_bytes = (await asyncio.to_thread(Vocabulary.load, self._tokenizer_folder)).token_bytes
            offsets = np.fromiter(accumulate(map(len, token_bytes), initial=0), dtype="<i4")
            return pb.Vocabulary(data=b"".join(token_bytes), offsets=offsets.tobytes())

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.PreparedPrompt:
        is_cancelled = threading.Event()

        def check_cancelled() -> None:
            if is_cancelled.is_set():
                raise RequestError(grpc.StatusCode.CANCELLED, "the caller cancelled the request")

        async with report_errors(context):
            has_parts = request.HasField("conversation")
            parts = await asyncio.to_thread(self._builder.media_parts, request) if has_parts else []
            work = partial(contextvars.copy_context().run, self._builder.prepare, request, check_cancelled)
            try:
                async with self._fetcher.fetched(parts):
                    return await asyncio.get_running_loop().run_in_executor(self._executor_for(request, parts), work)
            finally:
                is_cancelled.set()

    async def Detokenize(self, request: DetokenizeRequest, context: Context) -> DetokenizeResponse:
        async with report_errors(context):
            work = partial(detokenize, request, self._builder.tokenizer)
            return await asyncio.get_running_loop().run_in_executor(self._executor_for(request), work)

    def _executor_for(
        self, request: pb.PrepareRequest | DetokenizeRequest, parts: Sequence[MediaPart] = ()
    ) -> ThreadPoolExecutor:
        if parts:
            return self._video_executor if any(part.kind == "video" for part in parts) else self._image_executor
        if (num_bytes := request.ByteSize()) > _HUGE_REQUEST_BYTES:
            return self._huge_executor
        if num_bytes > _LONG_REQUEST_BYTES:
            return self._long_executor
        has_schemas = isinstance(request, pb.PrepareRequest) and has_schemas_to_enforce(request)
        return self._schema_executor if has_schemas else self._short_executor


def run_preprocessor(servicer: PreprocessorServicer, listen_address: str) -> None:
    """Serve until the process is told to stop."""
    register = partial(preprocessor_pb2_grpc.add_PreprocessorServicer_to_server, servicer)
    server.run(server.serve(listen_address, SERVICE_NAME, register))
