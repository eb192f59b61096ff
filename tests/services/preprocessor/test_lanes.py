import asyncio
import threading

import pytest

from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import conversation
from farspan.services.preprocessor.lanes import Lane, Lanes
from farspan.services.preprocessor.prompts import PromptBuilder
from farspan.services.preprocessor.time_slice import check_time
from tests.support.byte_tokenizer import write_byte_tokenizer


async def test_costly_work_leaves_the_quick_lane_to_others_and_stops_when_its_caller_leaves():
    lane, lanes_seen = Lane("quick", 1, 0.01, slow := Lane("slow", 1)), set()

    def endless():
        while True:
            lanes_seen.add(threading.current_thread().name)
            check_time()

    hogs = [asyncio.create_task(lane.run(endless, 0)) for _ in range(3)]
    await asyncio.sleep(0)
    assert await lane.run(lambda: "done", 0) == "done"
    while "slow_0" not in lanes_seen:
        await asyncio.sleep(0.01)
    for hog in hogs:
        hog.cancel()
    with pytest.raises(ZeroDivisionError):
        await slow.run(lambda: 1 / 0, 1 << 30)


async def test_a_small_request_passes_large_ones():
    lane, order, gate = Lane("one", 1), [], threading.Event()
    runs = [lane.run(gate.wait, 0), *(lane.run(lambda it=it: order.append(it), it) for it in (10**8, 10**7, 0))]
    finished = asyncio.gather(*runs)
    await asyncio.sleep(0)
    gate.set()
    await finished
    assert order == [0, 10**7, 10**8]


async def test_a_small_schema_that_the_template_makes_large_is_not_rendered_in_the_quick_lane(tmp_path):
    template = "{{ tools | tojson(indent=4) }}{% for message in messages %}{{ message.content }}{% endfor %}"
    builder, schema = PromptBuilder(write_byte_tokenizer(tmp_path, template)), {"enum": [0] * 2000}
    for _ in range(50):
        schema = {"properties": {"a": schema}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]

    async def lane_of(**fields):
        request = PrepareRequest(
            conversation=conversation(Fields({"messages": [{"role": "user", "content": "hi"}]} | fields))
        )
        lane = Lanes().for_text(request.ByteSize())
        return await lane.run(lambda: builder.prepare(request) and threading.current_thread().name, 0)

    assert (await lane_of()).startswith("short") and not (await lane_of(tools=tools)).startswith("short")
