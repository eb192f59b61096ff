"""Checked access to a checkpoint's config.json."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from farspan.common.errors import StartupError

KeyPath = tuple[str, ...]


@dataclass(slots=True)
class _Usage:
    """What has become of a file's keys. All of its sections share one."""

    read: set[KeyPath] = field(default_factory=set)
    ignored: set[KeyPath] = field(default_factory=set)
    sections: set[KeyPath] = field(default_factory=set)


class ConfigFile:
    """One object of the config. A null counts as absent, and a key without a default is required."""

    def __init__(self, values: dict[str, Any], file: str = "config.json") -> None:
        self._given, self._file = values, file
        self._values = {key: value for key, value in values.items() if value is not None}
        self._path: KeyPath = ()
        self._usage = _Usage()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self and default is None:
            raise StartupError(f"{self._file} lacks {self._name(key)}")
        self._usage.read.add((*self._path, key))
        return self._values.get(key, default)

    def section(self, key: str) -> "ConfigFile":
        """A nested object, empty if absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "it must be an object")
        self._usage.sections.add((*self._path, key))
        return self._part(values, (*self._path, key))

    def with_defaults(self, **defaults: object) -> "ConfigFile":
        """With a family's own values for keys that are left out. A key that is null stays so."""
        return self._part(defaults | self._given, self._path)

    def ignore(self, *keys: str) -> None:
        """Declare keys that are known and have no effect, such as those that another key overrules."""
        self._usage.ignored.update((*self._path, key) for key in keys)

    def was_read(self, path: KeyPath) -> bool:
        return (*self._path, *path) in self._usage.read

    def unknown(self) -> Iterator[tuple[KeyPath, Any]]:
        """The keys that were neither read nor ignored, here and in the sections that were opened."""
        for key, value in self._values.items():
            if (path := (*self._path, key)) in self._usage.ignored:
                continue
            if path in self._usage.sections:
                yield from self.section(key).unknown()
            elif path not in self._usage.read:
                yield path, value

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < minimum:
            self.refuse(key, f"it must be an integer, at least {minimum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "it must be true or false")
        return bool(value)

    def per_layer(self, key: str, num_layers: int, choices: tuple[object, ...]) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != num_layers:
            self.refuse(key, f"it must list one entry for each of the {num_layers} layers")
        for value in values:
            if value not in choices:
                self.refuse(key, f"{json.dumps(value)} is not supported, only {_either(choices)}")
        return values

    def require(self, key: str, *supported: object) -> None:
        """Refuse a feature that is asked for in any other form than those `supported`."""
        if key in self and self.get(key) not in supported:
            self.refuse(key, f"only {_either(supported)} is supported" if supported else "that is not supported")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise StartupError(f"{self._file} sets {self._name(key)} to {shown(self._values.get(key))}: {reason}")

    def _name(self, key: str) -> str:
        return ".".join((*self._path, key))

    def _part(self, values: dict[str, Any], path: KeyPath) -> "ConfigFile":
        part = ConfigFile(values, self._file)
        part._path, part._usage = path, self._usage
        return part


def shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _either(choices: tuple[object, ...]) -> str:
    return " or ".join(json.dumps(choice) for choice in choices)
