import asyncio
import io
import sys

import pytest

from farspan.common.errors import StartupError
from farspan.services.cli.chat_session import run_chat
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.prompts import prompt_text
from tests.support.scripted import scripted_stack


async def test_a_conversation_outlasts_ctrl_c_at_the_prompt_and_commands_are_not_sent(tmp_path, monkeypatch):
    typed = iter(["one", KeyboardInterrupt, "/help", "", "two", "/clear", "three", EOFError])

    def read_line(prompt):
        if isinstance(line := next(typed), str):
            return line
        raise line

    monkeypatch.setattr("builtins.input", read_line)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = [*b"ok"]
        await asyncio.to_thread(run_chat, stack.gateway.grpc_address, {}, None, None, (), {})
    turns = [prompt_text(request).replace("\n", "").split("||")[3:-1] for request in stack.worker.requests]
    assert turns == [["user:one"], ["user:one", "assistant:ok", "user:two"], ["user:three"]]


async def test_piped_text_is_decoded_as_files_are(tmp_path, monkeypatch):
    async def pipe(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        await asyncio.to_thread(run_chat, stack.gateway.grpc_address, {}, None, None, (), {})
        return stack.worker.requests[-1].prompt_token_ids

    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = [*b"ok"]
        assert await pipe("café".encode("utf-16")) == await pipe("café".encode())
        with pytest.raises(StartupError, match="standard input, line 1: not UTF-8 text"):
            await pipe("café au lait".encode("cp1252"))
