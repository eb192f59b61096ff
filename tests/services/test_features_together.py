"""A random M3 with a picture, a grammar, 8-bit weights and cache, two ranks, a draft and a disk tier. A rank dies."""

import secrets

import pytest

from farspan.services.client import Client
from tests.support.collector import collecting
from tests.support.drafts import eagle3, save_draft
from tests.support.media_files import IMAGE_ID, VIDEO_ID, image_part, openai_for, saved, texture, user, write_m3_folder
from tests.support.metrics import Samples
from tests.support.server import serve, wait_until, while_crawling
from tests.support.vision_checkpoints import M3, save_vision_checkpoint

BITS = ["--quantization=mxfp8", "--kv-cache-dtype=fp8", "--tensor-parallel-size=2", "--enable-expert-parallel"]
SIZES = ["--max-model-len=4K", "--kv-cache-memory-bytes=16M", "--max-num-batched-tokens=500"]
MESSAGES = user(image_part(saved(texture(336, 280))), " ".join(map(str, range(600))))  # past 2,048 tokens
OPTIONS = {
    "seed": 3,
    "temperature": 3.0,
    "logit_bias": {ord("a"): 100, ord("b"): 100},  # so that a random draft is often right
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}},
    "max_tokens": 200,
    "logprobs": 2,
    "return_token_ids": True,
}
STOPPING = OPTIONS | {"stop": "abba"}


def told(replies):
    deltas = [delta for reply in replies for delta in reply.choices]
    tokens = [entry.SerializeToString() for delta in deltas for entry in delta.logprobs]
    return "".join(delta.content for delta in deltas), tokens, deltas[-1].finish_reason


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The checkpoint, and its replies with neither a draft nor a tier."""
    folder = write_m3_folder(tmp_path_factory.mktemp("m3"))
    save_vision_checkpoint(folder, M3 | {"image_token_index": IMAGE_ID, "video_token_index": VIDEO_ID})
    with serve(folder, *BITS, *SIZES) as server, Client(server.grpc_address) as client:
        return folder, *(told(client.chat_stream(MESSAGES, **options)) for options in (OPTIONS, STOPPING))


def test_the_reply_is_the_same_bits(case, tmp_path):
    folder, whole, stopped = case
    assert whole[0].startswith('"') and len(stopped[1]) < len(whole[1]) == 200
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
        assert told(client.chat_stream(MESSAGES, **STOPPING)) == stopped
        wait_until(lambda: metric("kv_offload_disk_written_blocks_total") >= 16)

        followers = {name: server.services()[name].children()[0] for name in ("worker-0", "worker-1")}
        wait_until(lambda: not any(server.worker_stats(name).num_running for name in followers))
        stream = client.chat_stream(MESSAGES, **OPTIONS)
        replies = while_crawling(followers.values(), lambda: [next(stream), next(stream)])
        for follower, is_busy in [(it, server.worker_stats(name).num_running) for name, it in followers.items()]:
            (follower.kill if is_busy else follower.resume)()
        replies += stream
        assert told(replies) == whole
        assert 0 < replies[-1].usage.accepted_draft_tokens < replies[-1].usage.draft_tokens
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
