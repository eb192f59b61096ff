import psutil

from farspan.protos.v1.inference_pb2 import Reply
from farspan.protos.v1.parser_pb2 import ParseResponse
from farspan.protos.v1.worker_pb2 import WorkerSampling
from farspan.services.gateway.requests.generation import Generation


async def test_a_stalled_reader_does_not_keep_the_other_streams_output_in_memory():
    generation = Generation(Reply(), 1, 4096, WorkerSampling(), [1], 0.0, False, None, lambda: None, False)
    deltas = [{"num_tokens": 1, "content": "a"}, {"stream_id": 2, "content": "b" * (1 << 20)}]
    message, process = ParseResponse(deltas=deltas).SerializeToString(), psutil.Process()
    before = process.memory_info().rss
    for _ in range(300):
        generation.accept(generation.choices[0], ParseResponse.FromString(message).deltas[0])
    assert process.memory_info().rss - before < 100 * len(message)
    assert (await generation.read()).choices[0].content == "a" * 300
