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
                history = [*asked, _turn("assistant", _print_reply(client, asked, options))]
            except RequestError as error:
                print(f"farspan: {error}", file=sys.stderr)


def _print_reply(client: Client, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    pieces, was_cut = [], False
    with suppress(KeyboardInterrupt), closing(client.chat_stream(messages, **options)) as stream:
        for reply in stream:
            for delta in reply.choices:
                pieces.append(delta.content)
                was_cut = delta.finish_reason == FINISH_REASON_LENGTH
                print(delta.content, end="", flush=True)
    print(flush=True)
    if was_cut:
        print("[cut off at the token limit]", file=sys.stderr)
    return "".join(pieces)


def _turn(role: str, text: str) -> dict[str, str]:
    return {
        "role": role,
        "content": text.encode(errors="replace").decode(),
    }  # a terminal can send bytes that are not text
