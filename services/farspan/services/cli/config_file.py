"""`--config`: a YAML file of flags. Errors give the line, and never quote it, since it may hold a key."""

import json
import re
from argparse import ArgumentTypeError
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from farspan.common.errors import StartupError
from farspan.common.text_files import read_text
from farspan.services.cli.arguments import FlagNames

if TYPE_CHECKING:
    from farspan.services.cli.flags import Flag

_TAG = "tag:yaml.org,2002:"
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")


class _Loader(yaml.SafeLoader):
    """Reads `1e6` as a number, as JSON does, where YAML 1.1 has a string."""


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789"))


def read_config(path: Path, names: FlagNames) -> tuple[dict[str, Any], list[str]]:
    """The settings by destination, and the names of the foreign flags. Raises `StartupError`."""
    settings: dict[str, Any] = {}
    foreign: list[str] = []
    lines: dict[str, int] = {}
    for key, node in _entries(path):
        line, spelling = key.start_mark.line + 1, str(key.value)
        try:
            if not re.fullmatch(r"[\w-]+", spelling, re.ASCII):
                raise ValueError("expected a flag's name, a colon, a space and a value")
            short = f"-{spelling.lstrip('-')}"
            name, is_negated = names.resolve(short if short in names.own else f"-{short}")
            flag = names.own.get(name)
            name = flag.name if flag else name
            if name in lines:
                raise ValueError(f"{spelling} is already set on line {lines[name]}")
            lines[name] = line
            if name == "--config":
                raise ValueError("one config file cannot name another")
            if flag is None and name not in names.foreign:
                raise ValueError(names.unknown(name))
            if node.tag == f"{_TAG}null":
                if flag and flag.is_secret:  # or a slip would leave the server open
                    raise ValueError(f"{spelling} has no value; quote it, or remove the line")
            elif flag:
                value = _setting(flag, node)
                settings[flag.dest] = not value if is_negated else value
            else:
                text = node.value if isinstance(node, yaml.ScalarNode) else "{}"
                if names.is_switch(name):
                    text = str(_is_true(name, text) != is_negated).lower()
                names.foreign[name].check(name, text)
                foreign.append(f"--no-{name[2:]}" if names.is_switch(name) and text == "false" else name)
        except ValueError as error:
            raise StartupError(f"{path}, line {line}: {error}") from None
    return settings, foreign


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    if not (text := read_text(path)):
        raise StartupError(f"{path} is empty")
    try:
        documents = [it for it in yaml.compose_all(text, _Loader) if it.tag != f"{_TAG}null"]
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        problem = re.sub(r"(alias|handle) .*", r"\1", error.problem or "")
        advice = "use spaces, not tabs" if "\\t" in problem else "check its indentation and quotes"
        raise StartupError(f"{path}, line {mark.line + 1 if mark else 1}: not YAML ({problem}); {advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartupError(f"{path} is not YAML: it has control characters, or is nested too deeply") from None
    if len(documents) > 1 or not all(isinstance(it, yaml.MappingNode) for it in documents):
        raise StartupError(f"{path} must be one YAML mapping, with lines such as `max-model-len: 4096`")
    return [entry for document in documents for entry in document.value]


def _setting(flag: "Flag", node: yaml.Node) -> Any:
    """A flag's value. A scalar is read as typed, so that `1.10`, `007` and `off` stay what they are."""
    try:
        if flag.is_json and isinstance(node, yaml.MappingNode):
            try:
                return flag.convert(json.dumps(_Loader("").construct_document(node)))
            except (yaml.YAMLError, TypeError, RecursionError):
                raise ValueError("it must have only what JSON has; quote dates") from None
        takes_several = flag.is_list or flag.is_lines
        items = node.value if takes_several and isinstance(node, yaml.SequenceNode) else [node]
        texts = [_text(item) for item in items]
        if flag.is_list:
            return tuple(map(flag.convert, texts))
        return flag.convert_text("\n".join(texts))
    except (ValueError, ArgumentTypeError) as error:
        raise ValueError(f"{flag.name.lstrip('-')}: {error}") from None


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("it takes a plain value, not a list or a mapping")
    if not node.tag.startswith(_TAG) or node.tag == f"{_TAG}null":
        raise ValueError("YAML reads the value as a tag or as null; quote it")
    if node.style is None and node.value.startswith(_CURLY_QUOTES):
        raise ValueError("the value is in curly quotes; use straight ones")
    return str(node.value).strip()


def _is_true(name: str, text: str) -> bool:
    truth = _Loader.bool_values | {"1": True, "0": False}
    if text.lower() not in truth:
        raise ValueError(f"{name[2:]} must be true or false")
    return truth[text.lower()]
