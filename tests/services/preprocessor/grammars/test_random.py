"""Random schemas and random walks through their masks, with jsonschema and `re` as the judges."""

import json
import os
import random
import re

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from benchmarks.harness.constrained import MARKUP, STOP, TOKENS, Constrained, allowed, with_forced_call, with_schema
from farspan.common import guidance
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.grammars.patterns import read_pattern
from farspan.services.preprocessor.grammars.regular import found_in_text, spell

NUM_SCHEMAS = int(os.environ.get("FARSPAN_TEST_SCHEMAS", 25))
WEIGHTS = np.array([byte == 10 or 32 <= byte < 127 for byte in range(256)] + [8] * (len(MARKUP) + 1), float)
WEIGHTS[list(b'"}],')] = 8
PATTERNS = ["^[A-Z]{2}$", "^a", "b$", '^(["<]|\\\\)+$', r"^\d?\n?x"]


def random_schema(rng, depth, is_exact, kind=None):
    """With `is_exact`, it has only what a grammar enforces, and no union whose type a dialect could mistake."""

    def inner(kind=None):
        return random_schema(rng, depth - 1, is_exact, kind) if depth > 0 else {"type": "boolean"}

    def some(**choices):
        return {keyword: rng.choice(values) for keyword, values in choices.items() if rng.random() < 0.4}

    kinds = ["string", "integer", "number", "boolean", "enum"] + ["array", "object", "union", "ref"] * (depth > 0)
    match kind or rng.choice(kinds):
        case "string":
            schema = {"type": "string", **some(minLength=[1, 2], maxLength=[2, 5], pattern=PATTERNS)}
            extra = some(pattern=["^(?!a)", r"^(.)\1"], **{"not": [{"maxLength": 1}]})
        case "integer" | "number" as name:
            schema = {"type": name, **some(minimum=[-5, 0, 1.5], exclusiveMaximum=[7, 100], multipleOf=[2, 3])}
            extra = some(**{"not": [{"minimum": 3}]})
        case "boolean":
            schema, extra = {"type": "boolean"}, some(type=[["boolean", "null"], ["boolean", "string"]])
        case "enum":
            schema, extra = {"enum": rng.sample(["a", "a b", "é\n", 1, 12, 2.5, True], 3)}, {}
        case "array":
            schema = {"type": "array", "items": inner(), **some(minItems=[1, 2], maxItems=[2, 3])}
            extra = some(uniqueItems=[True], prefixItems=[[inner()]], contains=[inner()])
        case "object":
            properties = {key: inner() for key in rng.sample(["a", "ab", "b c", "é", "item"], rng.randint(1, 3))}
            required = rng.sample(list(properties), rng.randint(0, len(properties)))
            schema = {"type": "object", "properties": properties, "required": required}
            schema |= some(additionalProperties=[False, {"type": "boolean"}])
            extra = some(
                maxProperties=[2], patternProperties=[{"^x": inner()}], allOf=[[inner("object") if depth > 1 else {}]]
            )
        case "union":
            schema, extra = {"anyOf": [inner("integer"), inner("boolean")]}, some(anyOf=[[inner(), inner()]])
        case _:
            schema, extra = {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, {}
    return schema if is_exact else schema | extra


def wander(request, rng):
    """The output of a model that knows nothing, or None if it does not end."""
    matcher, output = request.start(), b""
    for _ in range(600):
        mask = allowed(matcher)
        assert mask.any(), output
        weights = mask * WEIGHTS
        if (token := rng.choices(range(len(TOKENS)), weights if weights.any() else mask)[0]) == STOP:
            return output.decode()
        assert matcher.accept(token)
        output += TOKENS[token]
    return None


@pytest.mark.parametrize("name", [None, *DIALECTS])
def test_a_reply_ends_well_exactly_if_it_fits_and_the_grammar_alone_suffices_where_it_can(name):
    rng, verdicts = random.Random(name or ""), []
    for number in range(NUM_SCHEMAS):
        schema = random_schema(rng, 3, is_exact := number % 2 == 0, "object")
        try:
            request = Constrained(with_forced_call(schema), name) if name else Constrained(with_schema(schema))
        except RequestError as error:
            assert not is_exact and "cannot be met" in error.message
            continue
        for text in filter(None, (wander(request, rng) for _ in range(3))):
            error = request.parse(text).error
            checks = list(request.rules.checks)
            del request.rules.checks[:]
            choice = request.parse(text).choice
            request.rules.checks.extend(checks)
            assert [call.complete for call in choice.tool_calls] == [True] * bool(name), (schema, text)
            value = json.loads(choice.tool_calls[0].arguments_json if name else choice.content)
            verdicts.append(Draft202012Validator(schema).is_valid(value))
            assert verdicts[-1] or (error and not is_exact), (schema, text)
            assert not (error and is_exact), (schema, text, error)
    assert verdicts.count(True) > NUM_SCHEMAS and False in verdicts


def random_pattern(rng, depth=2):
    def item():
        atoms = ["a", "b", ".", '"', r"\\", r"\n", "[^a]", r"[\w\"]", r"\D", "é"]
        atom = f"({random_pattern(rng, depth - 1)})" if depth and rng.random() < 0.3 else rng.choice(atoms)
        return atom + rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}?"])

    branches = ["".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2))]
    return "|".join(
        rng.choice(["", "^"][:depth]) + it + rng.choice(["", "$"][:depth]) if depth else it for it in branches
    )


def test_a_pattern_means_the_same_to_the_grammar_the_check_and_python():
    rng = random.Random(0)
    for _ in range(4 * NUM_SCHEMAS):
        pattern = read_pattern(source := random_pattern(rng))
        tree = found_in_text(pattern.tree)
        raw, quoted = (guidance.probe(f"start: {spell(tree, in_json)}") for in_json in (False, True))
        for text in ("".join(rng.choices('ab"\\\né1', k=rng.randint(0, 5))) for _ in range(20)):
            is_found = bool(re.search(source.replace("$", r"\Z"), text, re.ASCII))
            assert bool(re.search(pattern.python, text)) == is_found, (source, text)
            assert guidance.accepts(raw, text) == is_found, (source, text)
            assert guidance.accepts(quoted, json.dumps(text, ensure_ascii=False)[1:-1]) == is_found, (source, text)
