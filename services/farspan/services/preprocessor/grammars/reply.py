"""The grammar of a whole reply: free reasoning, then what the request demands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from farspan.common.limits import SCHEMA_DEPTH, OverLimit
from farspan.parser_service.engine.dialects import Dialect
from farspan.rpc.errors import invalid, refusal, too_large
from farspan.services.preprocessor.grammars import formats as f
from farspan.services.preprocessor.grammars.calls import CALL_SYNTAX, CallSyntax
from farspan.services.preprocessor.grammars.formats import Format
from farspan.services.preprocessor.grammars.schemas import Budget, Schema, SchemaError, enforceable


class Reasoning(Enum):
    NONE = auto()
    OPEN = auto()  # the prompt has opened it
    OPTIONAL = auto()  # the model may open it


class Calling(Enum):
    FORBIDDEN = auto()
    OPTIONAL = auto()
    REQUIRED = auto()


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    parameters: Schema
    strict: bool
    param: str  # the field that the parameters came from


def json_reply(schema: Any) -> Format:
    return _from_schema(schema, True, "response_format", f.json_value, Budget())


def chat_reply(
    dialect: Dialect,
    reasoning: Reasoning,
    calling: Calling,
    functions: Sequence[Function],
    single_call: bool,
    content: Format | None,
) -> Format:
    """The grammar of a chat reply. `content` constrains a reply without calls, if it is not free."""
    syntax, openers = CALL_SYNTAX[dialect.name], list(dialect.block_openers)
    call_starts = sorted({*openers, *syntax.strays})
    if calling is Calling.FORBIDDEN:
        return _after_reasoning(dialect, reasoning, content, []) if content else f.any_text(call_starts)
    budget = Budget()
    arguments = {function.name: _arguments(function, calling, syntax, budget) for function in functions}
    block = syntax.block(arguments, single_call)
    openers = [opener for opener in openers if opener not in syntax.strays]
    if calling is Calling.OPTIONAL and content is None:
        rules = [[opener, block] for opener in openers]
        return {"type": "dispatch", "rules": rules, "loop": not single_call, "excludes": list(syntax.strays)}
    calls = f.sequence(f.either(map(f.text, openers)), block)
    if syntax.separator is None and not single_call:
        calls = f.repeat(f.sequence(f.optional(f.text("\n")), calls), at_least=1)
    if calling is Calling.OPTIONAL and content:
        return _after_reasoning(dialect, reasoning, f.either([content, calls]), call_starts)
    return _after_reasoning(dialect, reasoning, calls, call_starts, needs_closer=False)


def _arguments(function: Function, calling: Calling, syntax: CallSyntax, budget: Budget) -> Format:
    """The grammar of a call's arguments. A schema that is not strict applies only to a forced call."""
    schema = function.parameters if function.strict or calling is Calling.REQUIRED else {}
    if schema.get("type") not in ("object", None):
        raise invalid(function.param, "must describe an object")
    return _from_schema(schema | {"type": "object"}, function.strict, function.param, syntax.arguments, budget)


def _after_reasoning(
    dialect: Dialect, reasoning: Reasoning, answer: Format, call_starts: list[str], needs_closer: bool = True
) -> Format:
    if reasoning is Reasoning.NONE:
        return answer
    closer = f.sequence(dialect.think_closer, f.blanks())
    thought = f.sequence(
        f.any_text([dialect.think_closer, *call_starts]), closer if needs_closer else f.optional(closer)
    )
    if reasoning is Reasoning.OPEN:
        return f.sequence(thought, answer)
    opened = f.sequence(f.optional(f.text("\n")), dialect.think_opener, thought)
    return f.sequence(f.optional(f.either([opened, closer])), answer)  # a bare closer skips the reasoning


def _from_schema(schema: Any, strict: bool, param: str, write: Callable[[Schema], Format], budget: Budget) -> Format:
    try:
        budget.spend_on(written := write(enforceable(schema, strict)))
    except (SchemaError, OverLimit) as error:
        raise refusal(param, error) from None
    except RecursionError:  # through $refs, each of which is deep
        raise too_large(param, SCHEMA_DEPTH) from None
    return written | {"source": param}
