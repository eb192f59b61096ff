"""OpenAI's custom tools, whose input is free text. The model sees each as a function of one string."""

import json

from farspan.common.json_text import read_json_text
from farspan.protos.v1.common_pb2 import Tool

PARAMETERS = json.dumps({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})


def as_function(name: str, description: str, syntax: str = "", grammar: str = "") -> Tool:
    """`syntax` is "lark" or "regex", or empty for free text."""
    rule = f"The input must match this {syntax} grammar:\n{grammar}" if grammar else ""
    tool = Tool(name=name, description="\n\n".join(filter(None, (description, rule))), parameters_json=PARAMETERS)
    if syntax:
        setattr(tool, f"input_{syntax}", grammar)
    return tool


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def input_of(arguments_json: str) -> str:
    """The text in a call's arguments, which may be cut off. Arguments of another shape are passed on as they are."""
    try:
        arguments = read_json_text(arguments_json, may_be_cut=True)
    except ValueError:
        return arguments_json
    text = arguments.get("input") if isinstance(arguments, dict) else None
    return text if isinstance(text, str) else arguments_json
