"""Runs a checkpoint's Jinja chat template in a sandbox, with the settings and helpers that such templates expect."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from farspan.common import limits
from farspan.common.errors import StartupError, one_line
from farspan.common.limits import OverLimit
from farspan.services.preprocessor.time_slice import check_time
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer, any_of

JsonObject = dict[str, Any]

_PIECES_PER_CHECK = 256


class TemplateRefusal(Exception):
    """An error that the template raised on a conversation."""


class ChatTemplate:
    """A compiled chat template. In its output, only its own special tokens are stand-ins (see `tokenizer`)."""

    def __init__(self, source: str, tokenizer: PromptTokenizer, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._named_tokens = {name: tokenizer.trust(text) for name, text in named_tokens.items()}
        self.reserved_names = {"messages", "tools", "add_generation_prompt", *named_tokens}
        self.literals: set[str] = set()
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name)}  # of its variables
            for node in tree.find_all((nodes.Const, nodes.TemplateData)):
                if isinstance(node, nodes.TemplateData):
                    node.data = tokenizer.trust(node.data)
                elif isinstance(node, nodes.Const) and isinstance(node.value, str):
                    self.literals.add(node.value)
                    node.value = tokenizer.trust(node.value)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template has an error on line {error.lineno}: {one_line(error)}") from None
        self._assembled: set[str] = set()
        self._starts_at_end = any_of(())  # the start of an assembled token, at the end of a text

    def allow_assembled(self, tokens: Iterable[str]) -> None:
        """Name the special tokens that the template builds from pieces, as in `'<|' + role + '|>'`."""
        if new := set(tokens) - self._assembled:
            self._assembled |= new
            starts = {token[:size] for token in self._assembled for size in range(1, len(token))}
            self._starts_at_end = re.compile(rf"(?:{any_of(starts).pattern})\Z")

    def trust(self, markup: str) -> str:
        """Our own markup, with its special tokens counting as special."""
        return self._tokenizer.trust(markup)

    def ending(self, prompt: str) -> str:
        """The end of a rendered prompt, as the model reads it."""
        return self._tokenizer.spell_out(prompt[-512:])

    def render(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None = None,
        variables: JsonObject | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        values = {"documents": None, **(variables or {}), "messages": messages, "tools": tools or None}
        if not self._assembled:
            return self._render(values, add_generation_prompt)
        # No literal holds these tokens, so break up the ones in the input and trust those that are left.
        pattern, gap = any_of(self._assembled), str(secrets.randbits(96))
        longest = max(map(len, self._assembled))

        def broken_up(text: str) -> str:
            text = pattern.sub(lambda match: gap.join(match[0]), text)
            end = len(text.rstrip())
            # The template may join this text, trimmed or not, to one that has the rest of a token.
            return (
                text[:end] + gap + text[end:] if self._starts_at_end.search(text, max(0, end - longest), end) else text
            )

        text = self._render(_map_strings(values, broken_up), add_generation_prompt)
        return pattern.sub(lambda match: self._tokenizer.trust(match[0]), text).replace(gap, "")

    def _render(self, values: JsonObject, add_generation_prompt: bool) -> str:
        try:
            return _joined(
                self._template.generate(values | self._named_tokens, add_generation_prompt=add_generation_prompt)
            )
        except OverLimit:
            raise
        except Exception as error:  # a template can raise whatever Python's operators can
            if isinstance(error, TypeError) and values["tools"] is None:  # it may loop over them without a check
                return self._render(values | {"tools": []}, add_generation_prompt)
            raise TemplateRefusal(one_line(TemplateRefusal(self._tokenizer.spell_out(str(error))))) from None


class _GenerationTag(jinja2.ext.Extension):
    """The `{% generation %}` tag, which marks the assistant's text for training. Here it renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return encoder.encode(value) if indent is None else _joined(encoder.iterencode(value))

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = tojson  # Jinja's own sorts keys and escapes for HTML
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _joined(pieces: Iterable[str]) -> str:
    """Joins pieces within the prompt size limit. Indentation can make a prompt hundreds of times its request."""
    kept, remaining = [], limits.PROMPT_CHARS.maximum
    for count, piece in enumerate(pieces):
        if count % _PIECES_PER_CHECK == 0:
            check_time()
        if (remaining := remaining - len(piece)) < 0:
            raise OverLimit(limits.PROMPT_CHARS)
        kept.append(piece)
    return "".join(kept)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
