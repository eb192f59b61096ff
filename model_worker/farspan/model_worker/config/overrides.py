"""`--hf-overrides`: changes to a checkpoint's config.json."""

import json
from typing import Any, NoReturn

from farspan.common.errors import StartupError, one_line

_MAX_BRACKETS = 200  # which bounds the depth of every recursion over the result


def parse_overrides(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    if text.count("{") + text.count("[") > _MAX_BRACKETS:
        raise StartupError(f"--hf-overrides has more than {_MAX_BRACKETS} objects and lists")
    try:
        values = json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise StartupError(f"--hf-overrides is not valid JSON: {one_line(error)}") from None
    if not isinstance(values, dict):
        raise StartupError("--hf-overrides must be a JSON object, with keys of config.json")
    return values


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Objects are merged key by key, at any depth. Any other value, null included, replaces the config's."""
    return config | {
        key: overridden(config[key], value) if isinstance(value, dict) and isinstance(config.get(key), dict) else value
        for key, value in overrides.items()
    }


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
