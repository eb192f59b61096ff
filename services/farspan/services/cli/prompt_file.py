"""A file of prompts, as token ids that have been through a checkpoint's chat template."""

import codecs
import json
from array import array
from pathlib import Path
from typing import Any

from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.rpc.checkpoint import resolve_checkpoint
from farspan.rpc.errors import RequestError
from farspan.rpc.startup import StartupError
from farspan.services.json_fields import Fields
from farspan.services.json_requests import conversation
from farspan.services.preprocessor.generation_config import read_eos_ids
from farspan.services.preprocessor.prompts import PromptBuilder


def read_prompts(path: Path, model: str, tokenizer: str | None) -> tuple[list["array[int]"], list[int]]:
    """The prompts, and the tokens that end a reply. Raises `StartupError`, naming the line."""
    lines = [(number, line) for number, line in enumerate(_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise StartupError(f"{path} has no prompts")
    folder = resolve_checkpoint(model, weights=False)
    builder = PromptBuilder(resolve_checkpoint(tokenizer, weights=False) if tokenizer else folder, read_eos_ids(folder))
    prompts = []
    for number, line in lines:
        try:
            body = _request(json.loads(line) if path.suffix.lower() == ".jsonl" else line.strip())
            prepared = builder.prepare(PrepareRequest(conversation=conversation(Fields(body))))
        except RequestError as error:
            raise StartupError(f"{path}, line {number}: {error.message}") from None
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{path}, line {number}: {error}") from None
        prompts.append(array("i", prepared.token_ids))
    return prompts, sorted(builder.eos_ids)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: see byte {error.start}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _request(value: Any) -> dict[str, Any]:
    if isinstance(value, dict) and "messages" not in value:
        value = value.get("prompt")
    if isinstance(value, str):
        return {"messages": [{"role": "user", "content": value}]}
    if not isinstance(value, dict):
        raise ValueError('expected a string, or an object with "messages" or "prompt"')
    return value
