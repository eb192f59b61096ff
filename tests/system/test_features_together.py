"""A random M3 with every feature at once, and a rank that dies in mid-reply.

It has a picture, reasoning, a tool call held to its schema, MXFP8 weights, an fp8 cache, tensor and expert parallelism,
a draft and a disk tier.
"""

import json
import re
import secrets

import pytest

from farspan.protos.v1.common_pb2 import FINISH_REASON_TOOL_CALLS
from farspan.services.api.deltas import ReplyJoiner
from farspan.services.client import Client
from tests.support.byte_tokenizer import MARKERS
from tests.support.collector import collecting
from tests.support.drafts import eagle3, save_draft
from tests.support.media_files import (
    IMAGE_ID,
    M3_SPECIAL,
    VIDEO_ID,
    image_part,
    openai_for,
    saved,
    texture,
    user,
    write_m3_folder,
)
from tests.support.metrics import Samples
from tests.support.server import serve, wait_until, while_crawling
from tests.support.vision_checkpoints import M3, save_vision_checkpoint

BITS = ["--quantization=mxfp8", "--kv-cache-dtype=fp8", "--tensor-parallel-size=2", "--enable-expert-parallel"]
SIZES = ["--max-model-len=4K", "--kv-cache-memory-bytes=16M", "--max-num-batched-tokens=500"]
END_OF_THOUGHT = 256 + len(M3_SPECIAL) + MARKERS.index("</mm:think>")
PARAMETERS = {
    "type": "object",
    "properties": {"word": {"type": "string", "pattern": "^[ab]{60}$"}},
    "required": ["word"],
}
OPTIONS = {
    "seed": 3,
    "temperature": 3.0,
    "logit_bias": {ord("a"): 100, ord("b"): 100, END_OF_THOUGHT: 92},  # a random draft is often right, and thought ends
    "thinking_mode": "enabled",
    "tools": [{"type": "function", "function": {"name": "say", "parameters": PARAMETERS, "strict": True}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 600,
    "logprobs": 2,
    "return_token_ids": True,
}
STOPPING = OPTIONS | {"stop": "abba"}


def messages(picture=0):
    return user(image_part(saved(texture(336, 280, picture))), " ".join(map(str, range(600))))  # past 2,048 tokens


def told(replies):
    """The one choice, whole, without its calls' random ids."""
    joiner = ReplyJoiner()
    for reply in replies:
        joiner.add(reply)
    (choice,) = joiner.whole().choices
    for call in choice.tool_calls:
        call.ClearField("id")
    return choice


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The checkpoint, and its replies with neither a draft nor a tier."""
    folder = write_m3_folder(tmp_path_factory.mktemp("m3"))
    save_vision_checkpoint(folder, M3 | {"image_token_index": IMAGE_ID, "video_token_index": VIDEO_ID})
    with serve(folder, *BITS, *SIZES) as server, Client(server.grpc_address) as client:
        whole, stopped = (told(client.chat_stream(messages(), **options)) for options in (OPTIONS, STOPPING))
        other_picture = told(client.chat_stream(messages(picture=1), **OPTIONS | {"max_tokens": 1}))
    return folder, whole, stopped, other_picture


def test_the_reply_sees_the_picture_reasons_and_calls_the_tool(case):
    _, whole, stopped, other_picture = case
    assert other_picture.logprobs[0].top != whole.logprobs[0].top
    (call,) = whole.tool_calls
    assert (
        whole.reasoning
        and whole.finish_reason == FINISH_REASON_TOOL_CALLS
        and (call.name, call.complete) == ("say", True)
    )
    assert re.fullmatch("[ab]{60}", json.loads(call.arguments_json)["word"])
    assert len(stopped.token_ids) < len(whole.token_ids)


def test_the_reply_is_the_same_bits(case, tmp_path):
    folder, whole, stopped, _ = case
    save_draft(tmp_path / "draft")
    flags = ["--workers=2", "--speculative-config", eagle3(tmp_path / "draft"), "--worker-timeout=60"]
    flags += ["--kv-offload-dir", tmp_path / "kv", "--kv-resident-share=0.25"]
    with (
        collecting() as collector,
        serve(folder, *BITS, *SIZES, *flags, f"--otlp-traces-endpoint={collector.endpoint}") as server,
        Client(server.grpc_address) as client,
    ):

        def metric(name):
            return Samples.fetch(server.http_url).total(name)

        wait_until(lambda: metric("num_workers") == 2, 300)
        assert told(client.chat_stream(messages(), **STOPPING)) == stopped
        wait_until(lambda: metric("kv_offload_disk_written_blocks_total") >= 16)

        followers = {name: server.services()[name].children()[0] for name in ("worker-0", "worker-1")}
        wait_until(lambda: not any(server.worker_stats(name).num_running for name in followers))
        stream = client.chat_stream(messages(), **OPTIONS)
        replies = while_crawling(followers.values(), lambda: [next(stream), next(stream)])
        for follower, is_busy in [(it, server.worker_stats(name).num_running) for name, it in followers.items()]:
            (follower.kill if is_busy else follower.resume)()
        replies += stream
        usage = replies[-1].usage
        assert told(replies) == whole
        assert 0 < usage.accepted_draft_tokens < usage.draft_tokens
        assert 0 < usage.reasoning_tokens < len(whole.token_ids)
        assert "MXFP8 weights" in server.log and "on each of 2 ranks, with whole experts" in server.log
        wait_until(lambda: metric("kv_resident_misses_total"))  # selected blocks came from below the device
        assert metric("request_failovers_total") == 1
        wait_until(lambda: metric("kv_offload_disk_restored_blocks_total") >= 16)  # what the dead worker wrote
        wait_until(
            lambda: 0 < metric("spec_decode_num_accepted_tokens_total") < metric("spec_decode_num_draft_tokens_total")
        )

        trace_id = secrets.token_hex(16)
        headers = {"traceparent": f"00-{trace_id}-{'7' * 16}-01"}
        settings = {name: OPTIONS[name] for name in ("seed", "temperature", "logit_bias")}
        usage = openai_for(server)(messages=user("Hi"), max_tokens=30, extra_headers=headers, **settings).usage
        (decode,) = wait_until(lambda: [span for span in collector.trace(trace_id) if span.name == "decode"])
        accepted = usage.completion_tokens_details.accepted_prediction_tokens
        assert decode.attributes["farspan.accepted_draft_tokens"] == accepted > 0
