import asyncio
import io
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from farspan.common.errors import StartupError
from farspan.services.cli import chat_input
from farspan.services.cli.chat_session import run_chat
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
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


@pytest.mark.parametrize("paste", ["\x1b[200~a\r\n\tb\x1b[201~\r", "a\r\tb\r", "a\x1b\r\tb\r"])
def test_a_paste_of_several_lines_is_one_message(paste, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(chat_input, "create_output", lambda **_: DummyOutput())
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        read = chat_input.message_reader()
        keyboard.send_text(paste)
        assert read() == "a\n\tb"
        keyboard.send_text("c\r\x04")
        assert read() == "c"
        with pytest.raises(EOFError):
            read()


async def test_a_url_may_name_either_port(tmp_path, capsys):
    async def chat(url, *flags):
        command, args = parse_command_line(COMMANDS, ["chat", "--url", url, "--quick=Hi", *flags], {})
        await asyncio.to_thread(command.run, args)

    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = [*b"ok"]
        http, grpc = stack.gateway.http_url, stack.gateway.grpc_address
        for url in (http, f"{http}/v1/", http.removeprefix("http://"), f"grpc://{grpc}"):
            await chat(url, "--seed=7", "--max-tokens=2")
            printed = capsys.readouterr()
            assert printed.out == "ok\n" and "cut off" in printed.err
        assert len({(it.prompt_token_ids, it.sampling.seed) for it in stack.worker.requests}) == 1
        command, args = parse_command_line(COMMANDS, ["chat", "--url", http, "--quick=Hi", "--temperature=-1"], {})
        refusal = await asyncio.to_thread(pytest.raises, SystemExit, command.run, args)
        assert refusal.match("temperature")
