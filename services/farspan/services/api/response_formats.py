"""The form of the content, under OpenAI's, vLLM's and llama.cpp's names for it."""

from collections.abc import Iterator

from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.services.api.json_fields import Fields, typed

_ANY_OBJECT = '{"type": "object"}'
_KINDS = ("json", "regex", "choice", "grammar")
_TOP_LEVEL = {f"guided_{kind}": kind for kind in _KINDS} | {"json_schema": "json", "grammar": "grammar"}
FORMAT_FIELDS = ("response_format", "structured_outputs", *_TOP_LEVEL)


def response_format(body: Fields) -> pb.ResponseFormat | None:
    """The one form that the body demands. A schema may stand beside `json_object`, which it narrows."""
    forms = [(param, _read(kind, fields, name)) for param, kind, fields, name in _demands(body)]
    if any(kind == "json" for _, kind, _, _ in _demands(body)):
        forms = [it for it in forms if it[1].json_schema != _ANY_OBJECT] or forms[:1]
    if len(forms) > 1:
        raise invalid(forms[1][0], f"cannot be used with {forms[0][0]}")
    return forms[0][1] if forms else None


def format_field(body: Fields) -> str:
    """The body's own name for what the gRPC API calls `response_format`."""
    return next((param for param, kind, _, _ in _demands(body) if kind != "json_object"), "response_format")


def _demands(body: Fields) -> Iterator[tuple[str, str, Fields, str]]:
    """For each: its name in errors, its kind, and the object and key that hold it."""
    if body.get("response_format", dict) is not None:
        form = body.child("response_format")
        form.one_of("type", dict.fromkeys(("text", "json_object", "json_schema")))
        if (kind := form.require("type", str)) != "text" and form.values.get("schema") is not None:
            yield "response_format", "json", form, "schema"
        elif kind == "json_schema":
            form.child("json_schema").require("schema", dict)
            yield "response_format", "json", form.child("json_schema"), "schema"
        elif kind == "json_object":
            yield "response_format", "json_object", form, "type"
    outputs = body.child("structured_outputs")
    for name in ("structural_tag", "whitespace_pattern"):
        outputs.refuse(name)
    for name in ("disable_any_whitespace", "disable_additional_properties"):
        outputs.refuse(name, False)
    body.refuse("guided_whitespace_pattern")
    body.refuse("structural_tag")
    if outputs.get("json_object", bool):
        yield outputs.param("json_object"), "json_object", outputs, "json_object"
    for fields, kinds in ((outputs, dict(zip(_KINDS, _KINDS, strict=True))), (body, _TOP_LEVEL)):
        for name, kind in kinds.items():
            if fields.values.get(name) is not None and (name, fields.values[name]) != ("grammar", ""):
                yield fields.param(name), kind, fields, name


def _read(kind: str, fields: Fields, name: str) -> pb.ResponseFormat:
    if kind == "json_object":
        return pb.ResponseFormat(json_schema=_ANY_OBJECT)
    if kind == "json":
        is_text = isinstance(fields.values[name], str)
        return pb.ResponseFormat(json_schema=fields.require(name, str) if is_text else fields.object_as_text(name))
    if kind == "choice":
        texts = [typed(text, str, fields.param(name)) for text in fields.require(name, list)]
        return pb.ResponseFormat(choice=pb.Choices(texts=texts))
    text = fields.require(name, str)
    return pb.ResponseFormat(regex=text) if kind == "regex" else pb.ResponseFormat(grammar=text)
