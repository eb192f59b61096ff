"""Checked access to a checkpoint's config.json."""

import json
import math
from collections.abc import Iterator
from typing import Any, NoReturn

from farspan.common.errors import StartupError


class ConfigFile:
    """One object of the config. A null counts as absent, and a key without a default is required."""

    def __init__(self, values: dict[str, Any], prefix: str = "", file: str = "config.json") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix, self._file = prefix, file

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self and default is None:
            raise StartupError(f"{self._file} lacks {self._prefix}{key}")
        return self._values.get(key, default)

    def section(self, key: str) -> "ConfigFile":
        """A nested object, empty if absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "it must be an object")
        return ConfigFile(values, f"{self._prefix}{key}.", self._file)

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
        if key in self and self._values[key] not in supported:
            self.refuse(key, f"only {_either(supported)} is supported" if supported else "that is not supported")

    def refuse(self, key: str, reason: str) -> NoReturn:
        shown = json.dumps(self._values.get(key))
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        raise StartupError(f"{self._file} sets {self._prefix}{key} to {shown}: {reason}")


def _either(choices: tuple[object, ...]) -> str:
    return " or ".join(json.dumps(choice) for choice in choices)
