"""`farspan chat`: a conversation in the terminal."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import grpc

from farspan.common.text_files import decode_text
from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.services.cli.chat_http import HttpChatClient
from farspan.services.client import Client, RequestError

Json = dict[str, Any]
ChatClient = Client | HttpChatClient

_HELP = """Alt-Enter starts a new line, Ctrl-C cuts a reply short, /clear starts over, Ctrl-D leaves.
/attach FILE adds an image or a video to your next message."""


class _BadAttachment(Exception):
    pass


def run_chat(
    address: str, access: Json, system_prompt: str | None, quick: str | None, paths: Sequence[str], options: Json
) -> None:
    """Runs a chat, or sends one message. `access` has the client's settings, and `options` each request's."""
    history = [_turn("system", system_prompt)] if system_prompt else []
    with closing(_client_for(address, access)) as client:
        try:
            attached = [_attachment(path) for path in paths]
            model = client.model_info().name
            if quick is None and sys.stdin.isatty():
                print(f"Talking to {model}.\n{_HELP}")
                _converse(client, history, attached, options)
            else:
                text = quick if quick is not None else decode_text(sys.stdin.buffer.read(), "standard input")
                _print_reply(client, [*history, _turn("user", text, attached)], options)
        except _BadAttachment as error:
            sys.exit(f"farspan: {error}")
        except RequestError as error:
            unreachable = error.status == grpc.StatusCode.UNAVAILABLE
            sys.exit(f"farspan: no server is ready at {address}: {error}" if unreachable else f"farspan: {error}")


def _client_for(address: str, access: Json) -> ChatClient:
    """The client for a URL, or for a gRPC port's `HOST:PORT`."""
    scheme, _, rest = address.rpartition("://")
    if scheme in ("http", "https"):
        return HttpChatClient(address, access.get("api_key"), access.get("ca_certs"))
    return Client(rest.rstrip("/"), **(access | {"tls": True} if scheme == "grpcs" else access))


def _converse(client: ChatClient, opening: list[Json], attached: list[Json], options: Json) -> None:
    from farspan.services.cli.chat_input import message_reader

    read_message, history = message_reader(), opening
    while True:
        try:
            text = read_message()
        except EOFError:
            return print()
        except KeyboardInterrupt:  # it may have been meant for a reply that had just ended
            print("\nCtrl-D leaves.")
            continue
        command, _, argument = text.strip().partition(" ")
        try:
            if text.strip() == "/clear":
                history, attached = opening, []
            elif text.strip() == "/help":
                print(_HELP)
            elif command == "/attach":
                attached = [*attached, *map(_attachment, _typed_paths(argument.strip()))]
            elif command:
                asked, attached = [*history, _turn("user", text, attached)], []
                history = [*asked, _print_reply(client, asked, options)]
        except (RequestError, _BadAttachment) as error:
            print(f"farspan: {error}", file=sys.stderr)


def _typed_paths(text: str) -> list[str]:
    """The paths after /attach: one as typed, or several quoted as a terminal writes dropped files."""
    if not text:
        raise _BadAttachment("/attach needs the name of a file")
    with suppress(OSError, ValueError, RuntimeError):
        if not Path(text).expanduser().exists():
            return shlex.split(text)
    return [text]


def _attachment(path: str) -> Json:
    from farspan.services.preprocessor.media.containers import container_format
    from farspan.services.preprocessor.media.images import image_format
    from farspan.services.preprocessor.media.limits import LIMITS, BadMedia, Kind, check_file_bytes

    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(max(limits.file_bytes for limits in LIMITS.values()) + 1)
        kind: Kind = "image" if image_format(data) else "video"
        if kind == "video" and not container_format(data):
            raise BadMedia(
                "is neither an image (PNG, JPEG, WebP, GIF, BMP, AVIF, HEIC) nor a video (MP4, MOV, WebM, Matroska)"
            )
        check_file_bytes(kind, len(data))
    except (OSError, RuntimeError) as error:
        raise _BadAttachment(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except BadMedia as problem:
        raise _BadAttachment(f"{path} {problem}") from None
    return {"type": kind, "data": data}


def _print_reply(client: ChatClient, messages: list[Json], options: Json) -> Json:
    """Streams a reply, and returns it as a turn. Reasoning goes to stderr, so that a pipe gets only the answer."""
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


def _turn(role: str, text: str, attached: Sequence[Json] = ()) -> Json:
    text = text.encode(errors="replace").decode()  # a terminal can send bytes that are not text
    return {"role": role, "content": [*attached, {"type": "text", "text": text}] if attached else text}
