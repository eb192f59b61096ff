"""The Preprocessor service's description of a checkpoint, and its Detokenize."""

import json
from contextlib import asynccontextmanager
from functools import partial

import grpc
import pytest
from transformers import AutoTokenizer

from farspan.protos.v1.inference_pb2 import DetokenizeRequest
from farspan.protos.v1.preprocessor_pb2 import GetPreprocessorInfoRequest
from farspan.protos.v1.preprocessor_pb2_grpc import PreprocessorStub, add_PreprocessorServicer_to_server
from farspan.rpc.channels import open_channel
from farspan.rpc.errors import RequestError
from farspan.rpc.server import Server
from farspan.services.preprocessor.service import SERVICE_NAME, PreprocessorServicer
from tests.support.byte_tokenizer import END, TEMPLATE, THINK, UNTHINK, write_byte_tokenizer
from tests.support.chat_prompts import PLAIN


@asynccontextmanager
async def serving(folder):
    register = partial(add_PreprocessorServicer_to_server, PreprocessorServicer(str(folder)))
    server = Server("127.0.0.1:0", SERVICE_NAME, register)
    await server.start()
    try:
        async with open_channel(f"127.0.0.1:{server.port}") as channel:
            yield PreprocessorStub(channel)
    finally:
        await server.stop()


async def refusal(stub, token_ids):
    with pytest.raises(grpc.RpcError) as caught:
        await stub.Detokenize(DetokenizeRequest(token_ids=token_ids))
    error = RequestError.from_rpc(caught.value)
    assert (error.status, error.param) == (grpc.StatusCode.INVALID_ARGUMENT, "token_ids")
    return error.message


async def test_detokenize_equals_transformers(tmp_path):
    oracle = AutoTokenizer.from_pretrained(write_byte_tokenizer(tmp_path))
    async with serving(tmp_path) as stub:
        for token_ids in ([], [*" é\n".encode(), END, THINK, 0xE2], list(range(len(oracle)))):
            response = await stub.Detokenize(DetokenizeRequest(token_ids=token_ids, return_token_strs=True))
            assert response.text == oracle.decode(token_ids)
            assert response.token_strs == oracle.convert_ids_to_tokens(token_ids)
        assert not (await stub.Detokenize(DetokenizeRequest(token_ids=[END]))).token_strs


async def test_no_id_past_the_vocabulary_has_text(tmp_path):
    async with serving(write_byte_tokenizer(tmp_path)) as stub:
        for token_id in (*range(UNTHINK + 1, UNTHINK + 6), 2**32 - 1):  # the first few are stand-ins
            assert f"id {token_id}," in await refusal(stub, [65, token_id])


async def test_a_checkpoint_with_no_tokenizer_cannot_detokenize(tmp_path):
    async with serving(tmp_path) as stub:
        assert "no tokenizer.json" in await refusal(stub, [65])


@pytest.mark.parametrize("named", [{}, {"tokenizer_class": "GPT2Tokenizer"}])
async def test_the_info_describes_the_tokenizer(tmp_path, named):
    config = {"eos_token": {"content": "[e~["}, "chat_template": TEMPLATE, **named}
    (write_byte_tokenizer(tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    async with serving(tmp_path) as stub:
        info = await stub.GetInfo(GetPreprocessorInfoRequest())
    assert (dict(info.named_tokens), info.chat_template) == ({"eos_token": "[e~["}, TEMPLATE)
    assert info.tokenizer_class == named.get("tokenizer_class", "")


@pytest.mark.parametrize(
    ("template", "count"), [(TEMPLATE, 1), ('{{ tools }}<tool_call>{"name"' + PLAIN, 0), (PLAIN, 0)], ids=range(3)
)
def test_start_up_warns_if_calls_cannot_be_parsed(tmp_path, caplog, template, count):
    PreprocessorServicer(str(write_byte_tokenizer(tmp_path, template)))
    assert sum(it.levelname == "WARNING" and "--tool-call-parser" in it.message for it in caplog.records) == count
