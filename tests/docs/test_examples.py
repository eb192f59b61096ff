"""Runs the docs' Python, curl and grpcurl examples. The services are real, with real tokenizers, but for the worker."""

import asyncio
import re
import subprocess
from contextlib import asynccontextmanager

import pytest
from PIL import Image
from tokenizers import Tokenizer

from farspan.checkpoint.files import resolve_checkpoint
from farspan.services.cli.commands import DEFAULT_MODEL
from tests.support import programs
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.pages import PAGES, page_named
from tests.support.scripted import scripted_stack

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REPLY = "A scripted reply."
CALL = '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]'


@asynccontextmanager
async def serving(model):
    folder = resolve_checkpoint(model, weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def script(request):
        prompt = tokenizer.decode(memoryview(request.prompt_token_ids).cast("I").tolist())
        text = CALL if "get_weather" in prompt and "17 C" not in prompt else REPLY
        if "Answer in JSON" in prompt:
            text = f'{{"blue": true, "why": "{REPLY}"}}'
        return [*tokenizer.encode(text, add_special_tokens=False).ids, request.sampling.stop_token_ids[0]]

    async with scripted_stack(folder, tokenizer.get_vocab_size(), has_tower=model == SMOLVLM) as stack:
        stack.worker.script = script
        yield stack


def aimed_at(stack, text):
    """`text` with this stack's addresses in place of the default ones. It must have no others."""
    addresses = {
        "http://127.0.0.1:8000": stack.gateway.http_url,
        "127.0.0.1:50051": stack.gateway.grpc_address,
        "127.0.0.1:50054": stack.address("parser"),
    }
    ours = "|".join(map(re.escape, addresses))
    assert not re.search(r"://|\d\.\d+:\d|Client\(\)", re.sub(ours, "", text)), text
    return re.sub(ours, lambda match: addresses[match[0]], text)


def python_examples(pages):
    """All but those of `LLM`, which start a server of their own. The offline tests run that page's."""
    blocks = [(page, it) for page in pages for it in page.blocks if it.language == "python" and not it.is_nested]
    return [(page, it.text) for page, it in blocks if "LLM(" not in it.text]


@pytest.mark.parametrize("model", [DEFAULT_MODEL, SMOLVLM])
async def test_python(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (64, 48), "red").save("photo.jpg")
    examples = python_examples(page for page in PAGES if (page.name == "docs/media.md") == (model == SMOLVLM))
    assert examples
    async with serving(model) as stack:
        for page, code in examples:
            await asyncio.to_thread(exec, compile(aimed_at(stack, code), page.name, "exec"), {})
            printed = capsys.readouterr().out
            assert "A script" in printed or not re.search(r"(Client|OpenAI)\(", code), code
            if "StreamParser(" in code:
                assert re.sub(r"call_\w+", "call_…", printed) in page.text


@pytest.mark.parametrize("program", ["curl", "grpcurl"])
async def test_shell(program):
    programs.require(program)
    commands = [words for page in PAGES for words in page.commands() if words[0] == program]
    assert commands
    async with serving(DEFAULT_MODEL) as stack:
        for words in commands:
            argv = [aimed_at(stack, word) for word in words] + ["--fail"] * (program == "curl")
            done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0 and done.stdout, (words, done.stderr)


async def test_every_metric_is_described(tmp_path):
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack, stack.http.get("/metrics") as response:
        served = set(re.findall(r"^# TYPE farspan:(\w+)", await response.text(), re.MULTILINE))
    spans = {span for name in ("tracing.md", "offloading.md") for span in page_named(name).spans}
    assert served and not served - spans
    assert not {span for span in spans if span.endswith(("_total", "_seconds", "_perc"))} - served
