"""`LLM`: lists of prompts in, lists of replies out."""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, redirect_stderr
from typing import Any, Literal, Self, overload

from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2 import Reply
from farspan.rpc.errors import RequestError
from farspan.services.cli.commands import serve
from farspan.services.cli.commands.run_batch import MAX_CONCURRENCY, PRIVATE_SETTINGS
from farspan.services.cli.flags import parse_command_line
from farspan.services.client import Client, Messages
from farspan.services.offline.concurrency import as_completed
from farspan.services.offline.server import NO_TLS, PrivateServer, ServerLost

Prompt = str | Sequence[int]
Options = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class LLM:
    """A model that is served for this program alone, until `close`, the end of a `with` block or the program's exit.

    `settings` are the flags of `farspan serve`, such as `max_model_len=4096`. At most `max_concurrency` requests of a
    call are open at once. Raises `StartupError`, which names the cause.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, max_concurrency: int = MAX_CONCURRENCY.default, **settings: Any
    ) -> None:
        if not isinstance(max_concurrency, int) or max_concurrency < 1:
            raise StartupError(f"max_concurrency must be an integer of at least 1, not {max_concurrency!r}")
        self._max_concurrency = max_concurrency
        quiet = {"FARSPAN_LOG_LEVEL": os.environ.get("FARSPAN_LOG_LEVEL", "warning")}
        self._server = PrivateServer(_serve_argv(os.fspath(model), settings), quiet)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the services, and returns when they have ended."""
        self._server.close()

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Options = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Reply]: ...

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Options = None,
        *,
        return_exceptions: bool,
        **options: Any,
    ) -> list[Reply | RequestError]: ...

    def generate(self, prompts: Prompt | Iterable[Prompt], sampling_params: Options = None, **options: Any) -> Any:
        """A reply for each prompt, in order. A prompt is text or token ids, and one alone counts as a list of one.

        `options` are those of `Client.generate`. `sampling_params` overrides them: one dict, or one for each prompt.
        `progress=False` hides the bar. The first failure raises `RequestError` and cancels the rest, unless
        `return_exceptions=True` puts each error in its reply's place.
        """
        if isinstance(prompts, Mapping | bytes):
            raise TypeError(f"prompts must be text, token ids or a list of those, not {type(prompts).__name__}")
        items: list[Any] = [prompts] if isinstance(prompts, str) else _as_list(prompts)
        items = [items] if items and isinstance(items[0], int) else items
        for index, item in enumerate(items):
            if not isinstance(item, str | list | tuple) or not (isinstance(item, str) or _has_only_ids(item)):
                raise TypeError(f"prompts[{index}] must be text or a list of token ids; chat() takes messages")
        return self._run(Client.generate, "prompts", items, sampling_params, **options)

    @overload
    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Options = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Reply]: ...

    @overload
    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Options = None,
        *,
        return_exceptions: bool,
        **options: Any,
    ) -> list[Reply | RequestError]: ...

    def chat(self, messages: Messages | Iterable[Messages], sampling_params: Options = None, **options: Any) -> Any:
        """`generate` for conversations, each a list of messages, with the options of `Client.chat`."""
        items: list[Any] = list(messages)
        items = [items] if items and isinstance(items[0], Mapping) else items
        if not all(isinstance(item, list | tuple) for item in items):
            raise TypeError("messages must be a list of dicts with role and content, or a list of such lists")
        return self._run(Client.chat, "messages", items, sampling_params, **options)

    def _run(
        self,
        method: Callable[..., Reply],
        name: str,
        items: list[Any],
        sampling_params: Options,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Reply | RequestError]:
        if self._server.is_closed:
            raise RuntimeError("this LLM is closed, or belongs to the process that this one was forked from")
        own_options = _for_each(sampling_params, len(items))
        replies: dict[int, Reply | RequestError] = {}

        def send(index: int) -> Reply:
            return self._server.with_retries(lambda: method(client, items[index], **{**options, **own_options[index]}))

        with (
            Client(self._server.grpc_address, api_key=self._server.api_key) as client,  # closing cancels its requests
            closing(as_completed(send, len(items), self._max_concurrency, progress)) as results,
        ):
            for index, result in results:
                if isinstance(result, Exception) and (
                    not return_exceptions or not isinstance(result, RequestError) or isinstance(result, ServerLost)
                ):
                    result.add_note(f"in the request for {name}[{index}]")
                    raise result
                replies[index] = result
        return [replies[index] for index in range(len(items))]


def _as_list(values: Any) -> list[Any]:
    """A list in which NumPy's arrays and torch's tensors have become lists."""
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _has_only_ids(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int) for value in values)


def _for_each(options: Options, count: int) -> Sequence[Mapping[str, Any]]:
    if options is None or isinstance(options, Mapping):
        return [options or {}] * count
    if not isinstance(options, Sequence) or not all(isinstance(it, Mapping) for it in options):
        raise TypeError("sampling_params must be a dict, or a list of dicts")
    if len(options) != count:
        raise ValueError(f"sampling_params has {len(options)} entries for {count} requests")
    return options


def _serve_argv(model: str, settings: Mapping[str, Any]) -> list[str]:
    """The arguments of `farspan serve` for `settings`, checked by its own parser."""
    argv = []
    for name, value in settings.items():
        word = name.replace("_", "-")
        if name in PRIVATE_SETTINGS:
            raise StartupError(f"an LLM's server is private, so it takes no {name}; `farspan serve` does")
        if isinstance(value, bool):
            argv.append(f"--{word}" if value else f"--no-{word}")
        elif isinstance(value, Mapping):
            argv.append(f"--{word}={json.dumps(dict(value))}")
        elif value is not None:
            argv += [f"--{word}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    argv += ["--", model] if model.startswith("-") else [model]
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            _, args = parse_command_line([serve.COMMAND], ["serve", *argv], {**os.environ, **NO_TLS})
    except SystemExit:
        raise StartupError(complaint.getvalue().strip().partition(": ")[2]) from None
    if args.ssl_certfile:
        raise StartupError("an LLM's server is private, so its config file may not have ssl-certfile")
    return argv
