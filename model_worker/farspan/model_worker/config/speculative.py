"""What `--speculative-config` asks for. This module does not import torch, so that the CLI can check the flag."""

import json
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from farspan.common.errors import StartupError

MAX_SPECULATIVE_TOKENS = 32
MAX_LOOKUP_TOKENS = 32
OFF = "off"
CPU_DEFAULT = '{"method": "ngram"}'

_DEFAULT_NUM_TOKENS = {"eagle3": 4, "mtp": 3, "ngram": 24}
_OTHER_NAMES = {"qwen3_next_mtp": "mtp", "qwen3_5_mtp": "mtp"}  # vLLM's
_IGNORED_KEYS = ("attention_backend", "moe_backend", "draft_tensor_parallel_size", "enforce_eager")  # vLLM's tuning


@dataclass(frozen=True, slots=True)
class SpeculativeConfig:
    """The keys of `--speculative-config`."""

    method: str
    num_speculative_tokens: int
    model: str | None = None  # an EAGLE3 draft: a hub name or a folder
    adaptive: bool = True  # False checks every token that can be drafted, whatever it costs
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 8
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None  # in place of the draft's own
    revision: str | None = None  # of `model`: a branch, tag or commit


def parse_speculative_config(text: str) -> SpeculativeConfig:
    """Raises `StartupError`, naming the key."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        _refuse(f"is not JSON, nor {OFF}: {error}")
    if not isinstance(values, dict):
        _refuse('must be a JSON object, such as {"method": "ngram"}')
    values = {key: value for key, value in values.items() if value is not None and key not in _IGNORED_KEYS}
    known = [field.name for field in fields(SpeculativeConfig)]
    if unknown := [key for key in values if key not in known]:
        _refuse(f"has the unknown key {unknown[0]!r}; it takes {', '.join(known)}")
    method = values.setdefault("method", "eagle3" if "model" in values else None)
    if not isinstance(method, str) or method not in _DEFAULT_NUM_TOKENS | _OTHER_NAMES:
        _refuse(f'needs "method": "eagle3", "mtp" or "ngram", not {json.dumps(method)}')
    method = values["method"] = _OTHER_NAMES.get(method, method)
    if method == "eagle3" and not (isinstance(values.get("model"), str) and values["model"]):
        _refuse('needs "model" for eagle3: a hub name or a folder')
    if method != "eagle3" and values.pop("model", method) != method:
        _refuse(f'takes no "model" for {method}')
    if "revision" in values and (method != "eagle3" or not isinstance(values["revision"], str)):
        _refuse('takes "revision" only as a string, for an eagle3 "model"')
    if not isinstance(values.get("adaptive", True), bool):
        _refuse('needs true or false for "adaptive"')
    _count(values, "num_speculative_tokens", _DEFAULT_NUM_TOKENS[method], 1, MAX_SPECULATIVE_TOKENS)
    default_min = 1 if values.get("prompt_lookup_max") == 1 else 2
    shortest = _count(values, "prompt_lookup_min", default_min, 1, MAX_LOOKUP_TOKENS)
    _count(values, "prompt_lookup_max", max(shortest, 8), shortest, MAX_LOOKUP_TOKENS)
    if (aux_layers := values.get(key := "eagle_aux_hidden_state_layer_ids")) is not None:
        if not isinstance(aux_layers, list) or not aux_layers or any(type(number) is not int for number in aux_layers):
            _refuse(f'needs a list of layer numbers for "{key}"')
        values[key] = tuple(aux_layers)
    return SpeculativeConfig(**values)


def _count(values: dict[str, Any], key: str, default: int, low: int, high: int) -> int:
    value = values.setdefault(key, default)
    if type(value) is not int or not low <= value <= high:
        _refuse(f'needs an integer from {low} to {high} for "{key}", not {json.dumps(value)}')
    return value


def _refuse(problem: str) -> NoReturn:
    raise StartupError(f"--speculative-config {problem}") from None
