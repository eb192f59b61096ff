"""Generated pictures and videos, and M3 checkpoint folders whose tokenizer and template know media."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial

import av
import numpy as np
import openai
import pillow_heif
from PIL import Image

from farspan.protos.v1.preprocessor_pb2 import PrepareRequest, PromptTarget
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import conversation
from farspan.services.preprocessor.media.families import load_processor
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.byte_tokenizer import SPECIAL, TEMPLATE, write_byte_tokenizer

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
M3_MEDIA_TOKENS = ("]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>[")
M3_SPECIAL = (*SPECIAL, *M3_MEDIA_TOKENS)
IMAGE_ID, VIDEO_ID = 259, 260
M3_TEMPLATE = TEMPLATE.replace(
    "{{ content | map(attribute='text') | join }}",
    "{% for part in content %}{{ part.text or {'image': ']<]image[>[', 'video': ']<]video[>['}[part.type] }}"
    "{% endfor %}",
).replace("{{ state.rest[0].content }}", "{{ words(state.rest[0].content) }}")
# Top left, top right, bottom left, bottom right.
CORNERS = np.array([(200, 30, 30), (30, 180, 60), (40, 60, 210), (230, 220, 50)], np.uint8)


def write_m3_folder(folder, **files):
    """No weights. `files` are further JSON files, by stem."""
    write_byte_tokenizer(folder, M3_TEMPLATE, M3_SPECIAL)
    for stem, values in ({"config": {"model_type": "minimax_m3_vl"}} | files).items():
        (folder / f"{stem}.json").write_text(json.dumps(values))
    return folder


def builder_for(folder, size_rule="vendor"):
    return PromptBuilder(folder, processor=load_processor(folder, size_rule))


def request_for(messages, **target):
    """`messages` may be one user turn's parts."""
    if "role" not in messages[0]:
        messages = [{"role": "user", "content": list(messages)}]
    fields = {"model_identity": "m", "vocab_size": 50_000, "max_model_len": 1 << 20, "accepts_media": True} | target
    return PrepareRequest(conversation=conversation(Fields({"messages": messages})), target=PromptTarget(**fields))


def frames_of(item):
    return np.frombuffer(item.pixels, np.uint8).reshape(item.num_frames, item.height, item.width, 3)


def image_part(data, **settings):
    return {"type": "image", "data": data, **settings}


def video_part(data, **settings):
    return {"type": "video", "data": data, **settings}


def text_part(text):
    return {"type": "text", "text": text}


def user(*parts):
    return [{"role": "user", "content": [text_part(part) if isinstance(part, str) else part for part in parts]}]


def openai_for(server):
    client = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused", max_retries=0)
    return partial(client.chat.completions.create, model=client.models.list().data[0].id, temperature=0)


def url_part(kind, source, **settings):
    """`source` is a URL, or a file to put in one."""
    url = source if isinstance(source, str) else f"data:{kind}/any;base64,{base64.b64encode(source).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **settings}}


def quadrants(width=112, height=56):
    """A picture that looks different under every turn and flip."""
    return Image.fromarray(CORNERS.reshape(2, 2, 3)).resize((width, height), Image.Resampling.NEAREST)


def corner_colours(pixels):
    height, width = pixels.shape[:2]
    return np.array([pixels[y * height // 4, x * width // 4] for y in (1, 3) for x in (1, 3)], int)


def texture(width, height, seed=0):
    """Smooth colour with hard edges, like a photograph."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(30, 226, (9, 12, 3), np.uint8)).resize((width, height))
    smooth.paste((40, 200, 90), (width // 3, height // 3, width // 2, height // 2))
    return smooth


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(file, **{"quality": 90} | options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def numbered_frames(count, size=(56, 56)):
    """Frames whose number `frame_number` reads back, however they are compressed."""
    for number in range(count):
        bits = np.array([255 * (number >> bit & 1) for bit in range(16)], np.uint8).reshape(4, 4)
        yield Image.fromarray(bits).resize(size, Image.Resampling.NEAREST).convert("RGB")


def frame_number(pixels):
    height, width = pixels.shape[:2]
    cells = pixels[height // 8 :: height // 4, width // 8 :: width // 4, 0][:4, :4]
    return sum(int(value > 127) << bit for bit, value in enumerate(cells.ravel()))


def encoded(frames, *args, **settings):
    """A video file, made on a thread of its own.

    Run as root, SVT-AV1 gives its caller real-time priority, which every server that a later test starts would inherit.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_encode, frames, *args, **settings).result()


def _encode(
    frames, container="mp4", codec="libx264", rate=10, times_ms=None, options=None, muxer=None, setup=None, **reformat
):
    """`setup` may change the stream, and `reformat` tells how to convert the frames for it."""
    file = io.BytesIO()
    with av.open(file, "w", container, options=muxer or {}) as output:
        stream = output.add_stream(codec, rate=rate, options=options or {})
        stream.pix_fmt = reformat.setdefault("format", "yuv420p")
        stream.codec_context.thread_count = 1
        if times_ms:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for index, image in enumerate(frames):
            if index == 0:
                stream.width, stream.height = image.size
                if setup:
                    setup(stream)
            frame = av.VideoFrame.from_image(image).reformat(**reformat)
            frame.pts = times_ms[index] if times_ms else index
            frame.time_base = Fraction(1, 1000) if times_ms else 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()
