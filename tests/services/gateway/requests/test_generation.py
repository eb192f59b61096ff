from farspan.protos.v1.inference_pb2 import Reply
from farspan.protos.v1.parser_pb2 import ParseResponse
from farspan.protos.v1.worker_pb2 import WorkerSampling
from farspan.services.gateway.requests.generation import Generation


async def test_a_stalled_reader_keeps_few_of_the_parsers_messages_alive():
    generation = Generation(Reply(), 1, WorkerSampling(), [1], 0.0, False, None, lambda: None, False)
    responses = [ParseResponse(deltas=[{"num_tokens": 1, "content": "a"}]) for _ in range(100)]
    for response in responses:
        generation.accept(generation.choices[0], response.deltas[0])
    for response in responses:
        response.deltas[0].content = "b"  # shows through wherever the message itself was kept
    assert (await generation.read()).choices[0].content == "b" * 8 + "a" * 92
