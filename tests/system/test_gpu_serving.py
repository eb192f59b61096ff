"""`farspan serve` on a GPU: a random M3 with a picture, a grammar, 8-bit weights and cache, a draft and a disk tier."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from farspan.services.client import Client
from tests.support.drafts import eagle3, save_draft
from tests.support.media_files import IMAGE_ID, VIDEO_ID, image_part, saved, texture, user, write_m3_folder
from tests.support.server import serve
from tests.support.vision_checkpoints import M3, save_vision_checkpoint

pytestmark = pytest.mark.gpu

FLAGS = ["--device=cuda", "--quantization=mxfp8", "--kv-cache-dtype=fp8", "--max-model-len=4K"]
FLAGS += ["--kv-cache-memory-bytes=64M", "--max-num-seqs=8"]
OPTIONS = {
    "temperature": 3.0,
    "logit_bias": {ord("a"): 100, ord("b"): 100},  # so that a random draft is often right
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}},
    "max_tokens": 60,
    "logprobs": 2,
}


def replies(folder, flags, clients):
    with serve(folder, *FLAGS, *flags) as server, Client(server.grpc_address) as client:
        assert client.model_info().backend.startswith("triton")

        def ask(seed):
            messages = user(image_part(saved(texture(336, 280))), " ".join(map(str, range(100 + 100 * seed))))
            return client.chat(messages, seed=seed, **OPTIONS)

        with ThreadPoolExecutor(clients) as threads:
            return list(threads.map(ask, range(6)))


def test_batching_drafts_and_a_restart_from_disk_change_no_bit(tmp_path, tmp_path_factory):
    folder = write_m3_folder(tmp_path_factory.mktemp("m3"))
    save_vision_checkpoint(folder, M3 | {"image_token_index": IMAGE_ID, "video_token_index": VIDEO_ID})
    save_draft(tmp_path / "draft")
    expected = [reply.choices[0] for reply in replies(folder, [], clients=1)]
    assert all(len(choice.logprobs) == 60 for choice in expected) and any('"' in it.content for it in expected)

    flags = ["--speculative-config", eagle3(tmp_path / "draft"), "--kv-offload-dir", tmp_path / "kv"]
    together, restarted = replies(folder, flags, clients=6), replies(folder, flags, clients=1)
    assert [reply.choices[0] for reply in together] == [reply.choices[0] for reply in restarted] == expected
    assert sum(reply.usage.accepted_draft_tokens for reply in together) > 0
    assert restarted[0].usage.cached_tokens > 0
