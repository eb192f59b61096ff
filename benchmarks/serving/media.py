"""SmolVLM's first token beside transformers, and the preprocessor's memory for video and many images.

python -m benchmarks.serving.media [--only first-token|memory] [--small]

First token: each side gets the same 1600x1200 JPEG (13 tiles) and a question, then the same file and another question,
and the clock runs from the file's bytes to one generated token. They run one after the other, each warmed up on a
picture of one tile. Farspan answers over HTTP. transformers runs in this process, in whichever of float32 and bfloat16
runs a layer of the tower faster, and `generate` keeps nothing between calls. The prompts' ids must be equal.

Memory: a fresh preprocessor with M3's default settings reads one 720p H.264 video. The figure is its peak resident
memory, less its peak before the request. The file itself travels in the request, so its size is shown too. Linux only.
The last row is 200 different 720p JPEG images in one request.
"""

import argparse
import base64
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import timeit
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import grpc
import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models

from benchmarks.harness.servers import farspan_command, note, running
from farspan.checkpoint.files import resolve_checkpoint
from farspan.protos.v1 import inference_pb2, preprocessor_pb2, preprocessor_pb2_grpc
from farspan.rpc.channels import CHANNEL_OPTIONS
from farspan.services.bench import BenchError
from farspan.services.preprocessor.media.minimax_m3 import MiniMaxM3Processor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("Describe this picture.", "Which colours are in it?")
TARGETS = {"A new image": 1.3, "A second question": 10}
# Seconds and fps: three lengths with one sample size, then three sample sizes with one length.
VIDEOS = ((10, 5.0), (50, 1.0), (250, 0.2), (50, 0.2), (50, 0.5))
MB = 1e6

_CLIP_SECONDS, _CLIP_RATE = 2, 30


@dataclass(frozen=True, slots=True)
class FirstToken:
    seconds: float
    prompt_ids: list[int]


def picture(seed: int, size: tuple[int, int]) -> Image.Image:
    """Smooth random colour, so that no two tiles are alike."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)).resize(size)


def jpeg(seed: int, size: tuple[int, int] = (1600, 1200)) -> bytes:
    file = io.BytesIO()
    picture(seed, size).save(file, "JPEG", quality=90)
    return file.getvalue()


def time_farspan(splits: bool) -> list[FirstToken]:
    def ask(file: bytes, question: str, detail: str) -> FirstToken:
        start = time.perf_counter()
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}", "detail": detail}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "return_token_ids": True}
        with opener.open(f"{server.url}/v1/chat/completions", json.dumps(body).encode(), timeout=600) as response:
            prompt_ids = json.load(response)["prompt_token_ids"]
        return FirstToken(time.perf_counter() - start, prompt_ids)

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with running(farspan_command(MODEL)) as server:
        ask(jpeg(0), QUESTIONS[0], "low")
        return [ask(jpeg(1), question, "auto" if splits else "low") for question in QUESTIONS]


def time_transformers(splits: bool) -> tuple[str, list[FirstToken]]:
    import torch
    import transformers
    from transformers.models.idefics3 import image_processing_pil_idefics3, processing_idefics3

    def ask(model: Any, file: bytes, question: str, splits: bool) -> FirstToken:
        start = time.perf_counter()
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        images = [Image.open(io.BytesIO(file))]
        inputs = processor(images, [text], do_image_splitting=splits, return_tensors="pt").to(model.dtype)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return FirstToken(time.perf_counter() - start, inputs["input_ids"][0].tolist())

    @torch.no_grad()
    def layer_seconds(model: Any) -> float:
        patches = torch.randn(1, 1024, model.config.vision_config.hidden_size, dtype=model.dtype)
        return min(timeit.repeat(lambda: model.model.vision_model.encoder.layers[0](patches, None), number=1, repeat=2))

    transformers.logging.disable_progress_bar()
    folder = resolve_checkpoint(MODEL, weights=True)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    image_processor = image_processing_pil_idefics3.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor: Any = processing_idefics3.Idefics3Processor(image_processor, tokenizer, image_seq_len=64)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    best = min((load(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)), key=layer_seconds)
    ask(best, jpeg(0), QUESTIONS[0], splits=False)
    return str(best.dtype).removeprefix("torch."), [ask(best, jpeg(1), question, splits) for question in QUESTIONS]


def compare_first_tokens(splits: bool) -> None:
    note("Farspan")
    ours = time_farspan(splits)
    note("transformers")
    dtype, theirs = time_transformers(splits)
    print(f"| First token, {len(ours[0].prompt_ids)} in | Farspan | transformers, {dtype} | Ratio | Target |")
    print("|---|---|---|---|---|")
    for (name, target), our, their in zip(TARGETS.items(), ours, theirs, strict=True):
        if our.prompt_ids != their.prompt_ids:
            raise BenchError("the two prompts differ")
        print(
            f"| {name} | {our.seconds:.2f} s | {their.seconds:.2f} s | {their.seconds / our.seconds:.2f} | {target} |"
        )


def encode_clip() -> bytes:
    """A slow pan, with one key frame."""
    file, scene = io.BytesIO(), picture(2, (1400, 720))
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", rate=_CLIP_RATE, options={"preset": "veryfast", "crf": "30"})
        stream.width, stream.height = 1280, 720
        for shift in range(_CLIP_SECONDS * _CLIP_RATE):
            output.mux(stream.encode(av.VideoFrame.from_image(scene.crop((shift, 0, shift + 1280, 720)))))
        output.mux(stream.encode(None))
    return file.getvalue()


def looped(clip: bytes, seconds: int) -> bytes:
    file, stream = io.BytesIO(), None
    with av.open(file, "w", "mp4") as output:
        for start_s in range(0, seconds, _CLIP_SECONDS):
            with av.open(io.BytesIO(clip), "r") as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        shift = int(start_s / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
    return file.getvalue()


def write_m3_folder(folder: Path) -> None:
    """The least that the preprocessor needs to read media as M3."""
    (folder / "config.json").write_text('{"model_type": "minimax_m3_vl"}')
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.add_special_tokens([*MiniMaxM3Processor.placeholders.values(), *MiniMaxM3Processor.brackets])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% if messages[0].content is string %}{{ messages[0].content }}{% else %}"
        "{% for part in messages[0].content %}"
        "{{ part.text or (']<]image[>[' if part.type == 'image' else ']<]video[>[') }}{% endfor %}{% endif %}"
    )


def read_parts(folder: Path, parts: list[inference_pb2.ContentPart]) -> str:
    """The cells for frames, pixels, memory and time."""

    def peak_bytes() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])

    request = preprocessor_pb2.PrepareRequest(
        target=preprocessor_pb2.PromptTarget(vocab_size=5, max_model_len=1 << 20, accepts_media=True)
    )
    request.conversation.messages.add(role="user", parts=parts)
    address = f"unix:{folder}/preprocessor"
    command = [sys.executable, "-m", "farspan", "preprocessor", str(folder), f"--listen={address}"]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            stub = preprocessor_pb2_grpc.PreprocessorStub(channel)
            stub.GetInfo(preprocessor_pb2.GetPreprocessorInfoRequest(), timeout=60, wait_for_ready=True)
            before, start = peak_bytes(), time.perf_counter()
            items = stub.Prepare(request, timeout=120).media
            seconds, growth = time.perf_counter() - start, peak_bytes() - before
    finally:
        process.terminate()
        process.wait()
    num_frames, pixel_bytes = sum(item.num_frames for item in items), sum(len(item.pixels) for item in items)
    return f"{num_frames} | {pixel_bytes / MB:.0f} MB | {growth / MB:.0f} MB | {seconds:.1f} s"


def measure_memory() -> None:
    clip = encode_clip()
    print("| Video | File | fps | Frames | Pixels | Peak memory | Time |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_m3_folder(Path(name))
        for seconds, fps in VIDEOS:
            video = looped(clip, seconds)
            cells = read_parts(Path(name), [inference_pb2.ContentPart(video=inference_pb2.Video(data=video, fps=fps))])
            print(f"| {seconds} s | {len(video) / MB:.1f} MB | {fps:g} | {cells} |", flush=True)
        files = [jpeg(seed, (1280, 720)) for seed in range(200)]
        cells = read_parts(Path(name), [inference_pb2.ContentPart(image=inference_pb2.Image(data=it)) for it in files])
        print(f"| {len(files)} images | {sum(map(len, files)) / MB:.1f} MB | | {cells} |")
    print("Target: peak memory follows the frames sampled, and not the video's length.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("first-token", "memory"))
    parser.add_argument("--small", action="store_true", help="a picture of one tile, to see that the script works")
    args = parser.parse_args()
    try:
        if args.only != "memory":
            compare_first_tokens(splits=not args.small)
        if args.only != "first-token":
            measure_memory()
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
