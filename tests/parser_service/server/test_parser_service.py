from functools import partial

import grpc
import pytest

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.server.service import SERVICE_NAME, ParserServicer
from farspan.protos.v1.parser_pb2 import ParseDelta, ParseRequest, ParseStream
from farspan.protos.v1.parser_pb2_grpc import ParserStub, add_ParserServicer_to_server
from farspan.rpc.channels import open_channel
from farspan.rpc.server import Server


@pytest.fixture
async def parse():
    servicer = ParserServicer(Vocabulary([bytes([byte]) for byte in range(256)], frozenset()))
    server = Server("127.0.0.1:0", SERVICE_NAME, partial(add_ParserServicer_to_server, servicer))
    await server.start()

    async def parse(*requests):
        async with open_channel(f"127.0.0.1:{server.port}") as channel:
            call, answers = ParserStub(channel).Parse(), []
            for request in requests:
                await call.write(request)
                answers.append(list((await call.read()).deltas))
            return answers

    yield parse
    await server.stop()


async def test_streams_on_one_call_keep_their_own_state(parse):
    opened = [ParseStream(id=1, stop=["bc"]), ParseStream(id=2, stop=["bc"]), ParseStream(id=3)]
    first, second = await parse(
        ParseRequest(open=opened, stream_ids=[1, 2], token_counts=[2, 2], token_ids=b"abxb", cancel=[3]),
        ParseRequest(stream_ids=[3, 1, 1], token_counts=[1, 2, 1], token_ids=b"zcde", finish=[1, 2, 3]),
    )
    assert [(delta.stream_id, delta.content, delta.num_tokens) for delta in first] == [(1, "a", 2), (2, "x", 2)]
    assert second == [
        ParseDelta(stream_id=1, num_tokens=1, finished=True, matched_stop="bc"),
        ParseDelta(stream_id=2, content="b", finished=True),
    ]


async def test_bad_settings_fail_only_their_stream(parse):
    opened = [ParseStream(id=1, stop=[""]), ParseStream(id=2)]
    [(bad, good)] = await parse(ParseRequest(open=opened, stream_ids=[1, 2], token_counts=[1, 1], token_ids=b"ab"))
    assert bad.finished and bad.failure.message.startswith("stop ")
    assert good.content == "b"


async def test_arrays_that_disagree_end_the_call_by_name(parse):
    with pytest.raises(grpc.RpcError) as caught:
        await parse(ParseRequest(stream_ids=[1], token_counts=[5], token_ids=[1]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "token_counts" in caught.value.details()
