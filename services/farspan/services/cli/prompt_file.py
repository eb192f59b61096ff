"""A file of prompts, as token ids that have been through a checkpoint's chat template."""

from array import array
from pathlib import Path
from typing import Any

from farspan.checkpoint.files import resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.rpc.errors import RequestError
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import conversation
from farspan.services.bench.data_files import bad_line, read_data_text, read_records
from farspan.services.preprocessor.generation_config import read_eos_ids
from farspan.services.preprocessor.prompts import PromptBuilder

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_prompts(
    path: Path, model: str, tokenizer: str | None, revision: str | None = None, tokenizer_revision: str | None = None
) -> tuple[list["array[int]"], list[int]]:
    """The prompts, and the tokens that end a reply. Raises `StartupError`, naming the line."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        records = list(read_records(path))
    else:
        lines = (line.lstrip("\ufeff").strip() for line in read_data_text(path).split("\n"))
        records = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not records:
        raise StartupError(f"{path} has no prompts")
    folder = resolve_checkpoint(model, weights=False, revision=revision)
    other = resolve_checkpoint(tokenizer, weights=False, revision=tokenizer_revision) if tokenizer else None
    builder = PromptBuilder(other or folder, read_eos_ids(folder))
    prompts = []
    for number, record in records:
        try:
            prepared = builder.prepare(PrepareRequest(conversation=conversation(Fields(_request(record)))))
        except RequestError as error:
            raise bad_line(path, number, error.message) from None
        except (ValueError, RecursionError) as error:
            raise bad_line(path, number, error) from None
        prompts.append(array("i", prepared.token_ids))
    return prompts, sorted(builder.eos_ids)


def _request(value: Any) -> dict[str, Any]:
    if isinstance(value, dict) and value.get("messages") is None:
        value = value.get("prompt")
    if isinstance(value, str):
        return {"messages": [{"role": "user", "content": value}]}
    if not isinstance(value, dict):
        raise ValueError('expected a string, or an object with "messages" or "prompt"')
    return value
