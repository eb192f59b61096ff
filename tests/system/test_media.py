"""Images and video through `farspan serve`, on a random M3."""

import http.server
import io
import os
import pty
import subprocess
import threading
from functools import partial

import av
import numpy as np
import openai
import pytest
import torch
from transformers.video_utils import VideoMetadata

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.services.client import Client, RequestError
from tests.support.collector import collecting
from tests.support.m3_processor import m3_processor
from tests.support.media_files import (
    IMAGE_ID,
    VIDEO_ID,
    encoded,
    image_part,
    openai_for,
    saved,
    text_part,
    texture,
    url_part,
    user,
    video_part,
    write_m3_folder,
)
from tests.support.server import FARSPAN, clean_env, serve, wait_until
from tests.support.vision_checkpoints import M3, save_vision_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = write_m3_folder(tmp_path_factory.mktemp("m3"))
    config = M3 | {"image_token_index": IMAGE_ID, "video_token_index": VIDEO_ID}
    return folder, save_vision_checkpoint(folder, config)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder, and the place on loopback that serves it."""
    folder = tmp_path_factory.mktemp("site")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield folder, f"127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(checkpoint, site, collector):
    flags = ["--dtype=float32", "--max-model-len=4096", "--max-num-batched-tokens=128"]  # chunks cut through media
    flags += ["--media-size-rule=area"]  # as transformers, which is the oracle
    flags += [f"--allowed-media-domains={site[1]}", f"--otlp-traces-endpoint={collector.endpoint}"]
    with serve(checkpoint[0], *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "100", "no_proxy": "*"}) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def test_logprobs_match_transformers_for_images_video_and_a_tool_result(checkpoint, client):
    # Sides are multiples of 28 and the files are lossless, so both models get the same pixels.
    pictures = [texture(336, 280, 1), texture(84, 140, 2)]
    video = encoded((texture(140, 112, seed) for seed in range(11)), "mov", "qtrle", rate=1, format="rgb24")
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "this"}}}
    messages = [
        *user("Compare ", image_part(saved(pictures[0])), " with ", video_part(video)),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [text_part("Seen:"), image_part(saved(pictures[1]))]},
    ]
    reply = client.chat(messages, temperature=0, max_tokens=1, logprobs=20, return_token_ids=True)

    frames = np.stack([frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(video)).decode()])
    with m3_processor(checkpoint[0]) as processor, torch.no_grad():
        inputs = processor(
            text=[processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)],
            images=pictures,
            videos=[frames],
            video_metadata=[VideoMetadata(total_num_frames=11, fps=1, frames_indices=list(range(11)))],
            videos_kwargs={"do_convert_rgb": False},
            return_tensors="pt",
        )
        wanted = {name: values for name, values in inputs.items() if torch.is_tensor(values)}
        expected = checkpoint[1](**wanted).logits[0, -1].log_softmax(-1)
    assert reply.prompt_token_ids[:] == inputs["input_ids"][0].tolist() == client.tokenize(messages)
    top = reply.choices[0].logprobs[0].top
    assert [entry.logprob for entry in top] == pytest.approx([expected[e.token_id].item() for e in top], abs=2e-4)

    messages[0]["content"][3] = video_part(encoded(texture(140, 112, seed) for seed in range(101)))
    other = client.chat(messages, temperature=0, max_tokens=1, logprobs=20)
    assert other.usage.prompt_tokens == reply.usage.prompt_tokens
    assert [e.logprob for e in other.choices[0].logprobs[0].top] != pytest.approx([e.logprob for e in top], abs=2e-3)


def test_every_way_of_sending_a_file_gives_the_same_reply_from_the_cache(server, client, site):
    video = encoded((texture(224, 224, seed) for seed in range(5)), rate=2)
    (site[0] / "clip.mp4").write_bytes(video)
    first = client.chat(user(video_part(video, fps=2), "?"), temperature=0, max_tokens=1, logprobs=0)
    assert first.usage.cached_tokens == 0
    for source in (video, f"http://{site[1]}/clip.mp4"):
        reply = openai_for(server)(messages=user(url_part("video", source, fps=2), "?"), max_tokens=1, logprobs=True)
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(first.choices[0].logprobs[0].logprob)
        assert reply.usage.prompt_tokens_details.cached_tokens == 2 * BLOCK_SIZE
    other = encoded((texture(224, 224, seed) for seed in range(1, 6)), rate=2)
    assert client.chat(user(video_part(other, fps=2), "?"), max_tokens=1).usage.cached_tokens == 0
    assert client.chat(user(video_part(video, fps=2), "?"), max_tokens=1, cache_salt="b").usage.cached_tokens == 0


def test_a_bad_part_is_named_before_any_stream(server, client):
    with pytest.raises(openai.BadRequestError, match="damaged PNG") as caught:
        openai_for(server)(messages=user("a", url_part("image", saved(texture(99, 99))[:500])), stream=True)
    assert caught.value.param == "messages[0].content[1]"
    with pytest.raises(RequestError, match="is not an MP4") as caught:
        client.chat(user(video_part(b"text")))
    assert caught.value.param == "messages[0].content[0]"


def test_the_preprocessor_traces_its_steps(server, site, collector):
    trace_id = "5" * 32
    texture(400, 400).save(site[0] / "picture.png")
    parts = user(url_part("image", f"http://{site[1]}/picture.png"))
    openai_for(server)(messages=parts, max_tokens=1, extra_headers={"traceparent": f"00-{trace_id}-{'7' * 16}-01"})

    def spans():
        found = {span.name: span for span in collector.trace(trace_id) if "preprocessor" in span.service}
        return found if found.keys() >= {"fetch", "template", "media", "tokenize"} else None

    expected = {"farspan.media.files": 1, "farspan.media.tokens": 14 * 14, "farspan.media.cached": 0}
    assert wait_until(spans)["media"].attributes.items() >= expected.items()


def test_chat_attaches_files(server, client, tmp_path):
    def chat(*flags, **streams):
        port = server.grpc_address.split(":")[1]
        command = [*FARSPAN, "chat", "--grpc-port", port, "--temperature=0", "--max-tokens=12", *flags]
        return subprocess.run(command, capture_output=True, env=clean_env(), cwd=tmp_path, timeout=120, **streams)

    picture, video = saved(texture(200, 200)), encoded([texture(56, 56, 5)] * 3)
    (tmp_path / "my picture.dat").write_bytes(picture)
    (tmp_path / "clip.mp4").write_bytes(video)
    (tmp_path / "notes.txt").write_text("words")
    with_files, without = (
        client.chat(user(*parts, "Hi"), temperature=0, max_tokens=12).choices[0].content.encode()
        for parts in ([image_part(picture), video_part(video)], [])
    )
    assert with_files != without
    assert chat("--quick=Hi", "--attach", "my picture.dat", "clip.mp4").stdout == with_files + b"\n"

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"/attach gone.png\n/attach my picture.dat\n/attach 'clip.mp4'\n/attach notes.txt\nHi\n\x04")
    done = chat(stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert with_files in done.stdout and done.returncode == 0
    assert b"cannot read gone.png" in done.stderr and b"notes.txt is neither an image" in done.stderr
