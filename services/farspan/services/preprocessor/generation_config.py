"""A checkpoint's default sampling settings and end-of-sequence tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farspan.checkpoint.files import is_present, read_json
from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2 import SamplingParams
from farspan.rpc.errors import RequestError
from farspan.services.api.sampling_ranges import check_ranges

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FIELDS = {name: name for name in _SAME_NAME} | {"max_new_tokens": "max_tokens"}


def read_defaults(folder: Path, source: str = "auto", overrides: Mapping[str, Any] | None = None) -> SamplingParams:
    """The sampling defaults, given the checkpoint, `--generation-config` and `--override-generation-config`."""
    path = (folder if source == "auto" else Path(source).expanduser()) / "generation_config.json"
    if source not in ("auto", "vllm") and not is_present(path):
        raise StartupError(f"--generation-config must be auto, vllm or a folder with {path.name}, not {source!r}")
    defaults = _sampling_params({} if source == "vllm" else read_json(path), str(path))
    flag, overrides = "--override-generation-config", overrides or {}
    if unknown := overrides.keys() - {*_FIELDS, "do_sample"}:
        raise StartupError(f"{flag} has the unknown key {min(unknown)!r}; it takes {', '.join(_FIELDS)} and do_sample")
    for key in overrides.keys() & _FIELDS.keys():  # null removes a default
        defaults.ClearField(_FIELDS[key])  # type: ignore[arg-type]
    if overrides.get("do_sample") and not defaults.temperature:
        defaults.ClearField("temperature")
    defaults.MergeFrom(_sampling_params(dict(overrides), flag))
    return defaults


def _sampling_params(config: dict[str, Any], origin: str) -> SamplingParams:
    if config.get("do_sample") is False:
        config["temperature"] = 0
    defaults = SamplingParams()
    for key, field in _FIELDS.items():
        try:
            if config.get(key) is not None:
                setattr(defaults, field, config[key])
        except (TypeError, ValueError):
            raise StartupError(f"{origin}: {key} cannot be {config[key]!r}") from None
    try:
        check_ranges(defaults)
    except RequestError as error:
        raise StartupError(f"{origin}: {error}") from None
    return defaults


def read_eos_ids(folder: Path) -> set[int]:
    """The end-of-sequence ids of generation_config.json, or else of config.json, where they are more often stale."""
    config = read_json(folder / "config.json")
    for source in (read_json(folder / "generation_config.json"), config, config.get("text_config")):
        value = source.get("eos_token_id") if isinstance(source, dict) else None
        if value is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(index, int) and index < 2**31 for index in ids):
                raise StartupError(f"{folder}: eos_token_id must be a token id or a list of them, not {value!r}")
            return {index for index in ids if index >= 0}
    return set()
