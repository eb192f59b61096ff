"""`farspan chat`: a conversation in the terminal."""

import sys
from contextlib import closing, suppress
from typing import Any

import grpc

from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.services.client import Client, RequestError


def run_chat(address: str, system_prompt: str | None, quick: str | None, options: dict[str, Any]) -> None:
    history = [_turn("system", system_prompt)] if system_prompt else []
    with Client(address) as client:
        try:
            model = client.model_info().name
            if quick is None and sys.stdin.isatty():
                print(f"Talking to {model}. Ctrl-C cuts a reply short, /clear starts over, Ctrl-D leaves.")
                _converse(client, history, options)
            else:
                text = quick if quick is not None else sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
                _print_reply(client, [*history, _turn("user", text)], options)
        except RequestError as error:
            unreachable = error.status == grpc.StatusCode.UNAVAILABLE
            sys.exit(f"farspan: no server is ready at {address}: {error}" if unreachable else f"farspan: {error}")


def _converse(client: Client, opening: list[dict[str, str]], options: dict[str, Any]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives input() editing and history
    history = opening
    while True:
        try:
            text = input("> ")
        except EOFError:
            return print()
        if text.strip() == "/clear":
            history = opening
        elif text.strip():
            asked = [*history, _turn("user", text)]
            try:
                history = [*asked, _print_reply(client, asked, options)]
            except RequestError as error:
                print(f"farspan: {error}", file=sys.stderr)


def _print_reply(client: Client, messages: list[dict[str, str]], options: dict[str, Any]) -> dict[str, str]:
    """The assistant's turn. Reasoning goes to stderr, so that a pipe gets only the answer."""
    pieces: list[str] = []
    thoughts, was_cut = [], False
    dim = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() else "{}"
    with suppress(KeyboardInterrupt), closing(client.chat_stream(messages, **options)) as stream:
        for reply in stream:
            for delta in reply.choices:
                if delta.reasoning:
                    thoughts.append(delta.reasoning)
                    print(dim.format(delta.reasoning), end="", file=sys.stderr, flush=True)
                if delta.content:
                    if thoughts and not pieces:
                        print(file=sys.stderr, flush=True)
                    pieces.append(delta.content)
                was_cut = delta.finish_reason == FINISH_REASON_LENGTH
                print(delta.content, end="", flush=True)
    print(flush=True)
    if was_cut:
        print("[cut off at the token limit]", file=sys.stderr)
    return _turn("assistant", "".join(pieces)) | {"reasoning": "".join(thoughts)}


def _turn(role: str, text: str) -> dict[str, str]:
    return {
        "role": role,
        "content": text.encode(errors="replace").decode(),
    }  # a terminal can send bytes that are not text
