import subprocess
import sys

import pytest

from farspan.parser_service import StreamParser
from farspan.parser_service.engine.dialects import ALIASES, DIALECTS, get_dialect
from tests.support.parsing import DELIMITER, NAMESPACE, parse, strict, tool

each_dialect = pytest.mark.parametrize("name", DIALECTS)


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_reads_its_dialects_calls(alias):
    assert parse(alias, [DIALECTS[ALIASES[alias]].write_calls([("f", {"a": "b"})])]).calls == [("f", {"a": "b"})]


def test_an_unknown_dialect_is_refused_by_name():
    with pytest.raises(ValueError, match="unknown dialect 'llama': choose from minimax_m3, "):
        StreamParser("llama")


@each_dialect
def test_written_calls_read_back(name):
    rows = {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "number"}}}
    tools = [tool("f", on="boolean", rows=rows)]
    calls = [("f", {"s": '\n "é" \\\n', "a:b": "007", "on": False, "rows": [{"x": 1.5}, {}]}), ("g", {})]
    parsed = parse(name, [DIALECTS[name].write_calls(calls)], tools)
    assert (strict(parsed.calls), parsed.content.strip()) == (strict(calls), "")
    assert DIALECTS[name].write_calls([]) == ""


def test_a_variant_has_a_name_of_its_own():
    assert [get_dialect(name).name for name in ("hy_v3:a1", "granite:think")] == ["hy_v3:a1", "granite:think"]
    for name in ("hy_v3:", "hy_v3:a>", "hy_v3:" + "a" * 33, "hermes:think"):
        with pytest.raises(ValueError, match="unknown dialect"):
            get_dialect(name)


@pytest.mark.parametrize(
    ("name", "prompt", "opens"),
    [
        ("qwen3_xml", "assistant\n<think>\n", True),
        ("qwen3_xml", "assistant\n<think>\n\n</think>\n\n", False),
        ("hermes", "system: think in <think> tags\nassistant\n", False),
        ("minimax_m3", "ai\n<mm:think>", True),
        ("minimax_m3", "ai\n</mm:think>", False),
        ("gemma4", "<|channel>thought\n", True),
        ("gemma4", "<|channel>thought\n<channel|>", False),
        ("granite", "<think>", False),
    ],
)
def test_only_the_end_of_a_prompt_opens_reasoning(name, prompt, opens):
    assert get_dialect(name).opens_reasoning(prompt) is opens


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("gemma4", ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", DELIMITER]),
        ("granite", ["<|tool_call|>"]),
        ("minimax_m3", [NAMESPACE, "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"]),
        ("openai", ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]),
        ("llama3_json", ["<|python_tag|>"]),
        ("mistral", ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]),
        ("glm", ["<think>", "<arg_key>", "</arg_value>"]),
    ],
)
def test_only_markup_survives_the_skipping_of_special_tokens(name, kept):
    assert list(filter(get_dialect(name).keeps_token, [*kept, "<s>", "<|end_of_text|>", "<|call|>", ""])) == kept


def test_importing_the_parser_loads_nothing_heavy():
    code = "import sys, farspan.parser_service; print({'torch', 'grpc', 'asyncio', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
