"""The routes that only use the tokenizer: vLLM's three, and Anthropic's count of tokens."""

from aiohttp import web

from farspan.protos.v1.inference_pb2 import DetokenizeRequest, TokenizeRequest
from farspan.rpc.errors import RequestError, invalid
from farspan.services.api.json_fields import token_ids
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.http.anthropic.requests import read_count_tokens
from farspan.services.gateway.http.body import BodyReader, parse_json
from farspan.services.gateway.http.errors import json_response
from farspan.services.gateway.http.openai.requests import read_conversation

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizerRoutes:
    def __init__(self, pipeline: Pipeline, bodies: BodyReader) -> None:
        self._pipeline, self._bodies = pipeline, bodies

    async def tokenize(self, http: web.BaseRequest) -> web.Response:
        request, with_strs = await self._bodies.read(http, _read_tokenize)
        tokens, strs = (await self._pipeline.tokenize(request)).token_ids[:], None
        if with_strs:
            names = DetokenizeRequest(token_ids=tokens, return_token_strs=True)
            strs = (await self._pipeline.detokenize(names)).token_strs[:]
        max_model_len = self._pipeline.model_info().max_model_len
        return json_response(
            {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": strs}
        )

    async def detokenize(self, http: web.BaseRequest) -> web.Response:
        try:
            response = await self._pipeline.detokenize(await self._bodies.read(http, _read_detokenize))
        except RequestError as error:
            raise error.renamed({"token_ids": "tokens"}) from None
        return json_response({"prompt": response.text})

    async def info(self, http: web.BaseRequest) -> web.Response:
        self._pipeline.model_info()
        info = self._pipeline.checkpoint
        tokens = {name: info.named_tokens.get(name) for name in _NAMED_TOKENS}
        return json_response(
            {"tokenizer_class": info.tokenizer_class, **tokens, "chat_template": info.chat_template or None}
        )

    async def count_tokens(self, http: web.BaseRequest) -> web.Response:
        request, field_names = await self._bodies.read(http, read_count_tokens)
        try:
            return json_response({"input_tokens": len((await self._pipeline.tokenize(request)).token_ids)})
        except RequestError as error:
            raise error.renamed(field_names) from None


def _read_tokenize(data: bytes) -> tuple[TokenizeRequest, bool]:
    body = parse_json(data)
    request = TokenizeRequest(model=body.get("model", str) or "")
    if body.values.get("messages") is None:
        request.text = body.require("prompt", str)
        request.add_special_tokens = body.get("add_special_tokens", bool) is not False
    elif body.values.get("prompt") is None:
        request.conversation.CopyFrom(read_conversation(body))
    else:
        raise invalid("prompt", "cannot be given together with messages")
    return request, bool(body.get("return_token_strs", bool))


def _read_detokenize(data: bytes) -> DetokenizeRequest:
    body = parse_json(data)
    return DetokenizeRequest(
        model=body.get("model", str) or "", token_ids=token_ids(body.require("tokens", list), "tokens")
    )
