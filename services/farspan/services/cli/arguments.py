"""Rewrites a command's arguments in one spelling, given the many that vLLM takes, so that argparse can read them."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from farspan.common.errors import StartupError

if TYPE_CHECKING:
    from farspan.services.cli.flags import Flag

_OPTION = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ForeignFlag:
    """Another server's flag, which sets nothing here. It is accepted if that changes no reply."""

    is_switch: bool = False  # its values are "true" and "false"
    is_list: bool = False
    accepted: tuple[str, ...] | None = None  # None is every value
    advice: str = ""  # for the other values

    def check(self, name: str, value: str) -> None:
        """Raises `StartupError`, without quoting the value, which may be a secret."""
        if self.accepted is not None and value.lower() not in self.accepted:
            choices = " or ".join(self.accepted)
            problem = f"can only be {choices}" if choices and not self.is_switch else "is not supported"
            raise StartupError(f"{name} {problem}: {self.advice}")


@dataclass(slots=True)
class _Option:
    name: str
    values: list[str]
    flag: "Flag | None" = None


class FlagNames:
    """Finds a command's flags by any of their spellings."""

    def __init__(self, flags: Iterable["Flag"], foreign: Mapping[str, ForeignFlag]) -> None:
        self.own = {name: flag for flag in flags for name in (flag.name, *flag.aliases)}
        self.foreign = {name: flag for name, flag in foreign.items() if name not in self.own}

    def is_option(self, word: str) -> bool:
        """Whether a word is a flag. As in argparse, one with a space is a value, unless it names a known flag."""
        name = self.resolve(re.split("[=.]", word)[0])[0]
        return bool(_OPTION.fullmatch(word)) and (" " not in word or name in self.own or name in self.foreign)

    def is_switch(self, name: str) -> bool:
        flag = self.own.get(name) or self.foreign.get(name)
        return flag is not None and flag.is_switch

    def resolve(self, spelling: str) -> tuple[str, bool]:
        """The flag's name with hyphens for underscores, and whether `--no-` negates it."""
        name = spelling.replace("_", "-")
        positive = name.replace("--no-", "--", 1)
        return (positive, True) if positive != name and self.is_switch(positive) else (name, False)

    def unknown(self, name: str) -> str:
        """The message for a flag that the command does not have."""
        close = get_close_matches(name, [it for it in self.own if it.startswith("--")], n=1, cutoff=0.8)
        hint = f"; did you mean {close[0]}?" if close else "; --help lists the flags"
        return f"unrecognized argument {name[:80]}{hint}"


def respell(names: FlagNames, words: Sequence[str]) -> list[str]:
    """`words` with the positionals first, and every option as `--name=value` or `--name`. Raises `StartupError`."""
    options, positionals = _split(names, words)
    if not positionals and "model" in names.own:
        positionals = _take_trailing_model(options)
    rest = []
    for option in _merge_dotted(options):
        is_joined = option.flag is not None and option.flag.is_lines and option.values
        values = ["\n".join(option.values)] if is_joined else option.values
        rest += [f"{option.name}={value}" for value in values] or [option.name]
    return [*rest, "--", *positionals] if any(it.startswith("-") for it in positionals) else [*positionals, *rest]


def take_foreign(names: FlagNames, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits respelled `words` into the command's own, and the names of the foreign flags."""
    own: list[str] = []
    foreign: list[str] = []
    for index, word in enumerate(words):
        if word == "--":
            return [*own, *words[index:]], foreign
        spelling = word.partition("=")[0]
        if names.resolve(spelling)[0] in names.foreign:
            foreign.append(spelling)
        else:
            own.append(word)
    return own, foreign


def _split(names: FlagNames, words: Sequence[str]) -> tuple[list[_Option], list[str]]:
    options: list[_Option] = []
    positionals: list[str] = []
    rest = list(reversed(words))

    def has_value() -> bool:
        return bool(rest) and rest[-1] != "--" and not names.is_option(rest[-1])

    while rest:
        if (word := rest.pop()) == "--":
            return options, positionals + rest[::-1]
        if not names.is_option(word):
            positionals.append(word)
            continue
        spelling, has_equals, attached = word.partition("=")
        spelling, dot, key = spelling.partition(".")
        name, is_negated = names.resolve(spelling)
        flag, foreign = names.own.get(name), names.foreign.get(name)
        values = [attached] if has_equals else []
        if not has_equals and (flag or foreign) and not names.is_switch(name):
            takes_several = flag.is_list or flag.is_lines if flag else names.foreign[name].is_list
            while has_value() and (takes_several or not values):
                values.append(rest.pop())
        name = flag.name if flag else name
        if foreign:
            if foreign.is_switch == bool(values) and foreign.accepted != ():
                raise StartupError(f"{name} takes {'no' if values else 'a'} value")
            foreign.check(name, values[0] if values else str(not is_negated).lower())
        elif re.fullmatch(r"-O[0-3]", word) and "-O" in names.foreign:
            name, values = "-O", [word[2:]]
        elif flag is None and word not in ("-h", "--help"):
            has_attached_value = not word.startswith("--") and word[:2] in names.own  # -iFILE
            if not has_attached_value:
                raise StartupError(names.unknown(name))
            name, values, dot = names.own[word[:2]].name, [word[2:]], ""
        if flag and dot:
            if not flag.is_json or not values:
                raise StartupError(f"{name}.{key} needs a value" if flag.is_json else f"{name} has no key {key}")
            options.append(_Option(f"{name}.{key}", values, flag))
        elif flag and not name.startswith("-"):  # --model
            if not values:
                raise StartupError(f"{spelling} takes a value")
            positionals += values
        else:
            values = _json_list(values) if flag and flag.is_list else values
            options.append(_Option(f"--no-{name[2:]}" if is_negated else name, values, flag))
    return options, positionals


def _take_trailing_model(options: Sequence[_Option]) -> list[str]:
    """Removes MODEL from `--api-key KEY MODEL`. Where it may be another key or name, nothing is guessed."""
    runs = [it for it in options if it.flag and it.flag.is_lines and len(it.values) > 1]
    if not runs:
        return []
    first, last_word = runs[0], runs[0].values[-1]
    may_be_key = first.flag is not None and first.flag.is_secret and "/" not in last_word
    has_config = any(it.name == "--config" for it in options)
    if len(runs) > 1 or len(first.values) > 2 or has_config or (may_be_key and not os.path.isdir(last_word)):
        raise StartupError(f"{first.name} has several values, and the last may be MODEL: put MODEL before the flags")
    return [first.values.pop()]


def _json_list(values: list[str]) -> list[str]:
    """The items of a lone JSON list of strings, as in vLLM's `--allowed-origins '["*"]'`, or else `values`."""
    if len(values) == 1 and values[0].startswith('["'):
        with suppress(ValueError):
            if all(isinstance(it, str) for it in json.loads(values[0])):
                return list(json.loads(values[0]))
    return values


def _merge_dotted(options: Sequence[_Option]) -> list[_Option]:
    """Replaces every `--name.key.inner VALUE` of a flag by one `--name JSON`."""
    plain = [it for it in options if "." not in it.name]
    objects: dict[str, dict[str, Any]] = {}
    for option in (it for it in options if "." in it.name):
        name, *path, key = option.name.split(".")
        if any(it.name == name for it in plain):
            raise StartupError(f"{name} is given both whole and as {option.name}; use one form")
        target = objects.setdefault(name, {})
        for step in path:
            if not isinstance(target := target.setdefault(step, {}), dict):
                raise StartupError(f"{option.name}: {step} already has a value")
        try:
            target[key] = json.loads(option.values[0])
        except (ValueError, RecursionError):
            target[key] = {"True": True, "False": False}.get(option.values[0], option.values[0])
    return plain + [_Option(name, [json.dumps(value)]) for name, value in objects.items()]
