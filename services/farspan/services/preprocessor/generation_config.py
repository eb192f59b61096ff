"""A checkpoint's default sampling settings and end-of-sequence tokens."""

from pathlib import Path

from farspan.checkpoint.files import read_json
from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2 import SamplingParams
from farspan.rpc.errors import RequestError
from farspan.services.api.sampling_ranges import check_ranges

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FIELDS = {name: name for name in _SAME_NAME} | {"max_new_tokens": "max_tokens"}


def read_defaults(folder: Path) -> SamplingParams:
    path = folder / "generation_config.json"
    config = read_json(path)
    if config.get("do_sample") is False:
        config["temperature"] = 0
    defaults = SamplingParams()
    for key, field in _FIELDS.items():
        try:
            if config.get(key) is not None:
                setattr(defaults, field, config[key])
        except (TypeError, ValueError):
            raise StartupError(f"{path}: {key} cannot be {config[key]!r}") from None
    try:
        check_ranges(defaults)
    except RequestError as error:
        raise StartupError(f"{path}: {error}") from None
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
