import json

import pytest

from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2 import THINKING_MODE_DISABLED, THINKING_MODE_ENABLED, Conversation, SamplingParams
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.services.preprocessor.generation_config import read_defaults
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.byte_tokenizer import write_byte_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}|{{ enable_thinking }}|{{ reasoning_effort }}|{{ tone }}"


def test_sampling_defaults_come_from_the_source_and_then_the_overrides(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "top_k": 5}')
    elsewhere = tmp_path / "other"
    assert read_defaults(tmp_path, "vllm") == SamplingParams()
    assert read_defaults(elsewhere, str(tmp_path)) == SamplingParams(temperature=0, top_k=5)
    assert read_defaults(tmp_path, "auto", {"temperature": 0.5, "top_k": None}) == SamplingParams(temperature=0.5)
    assert read_defaults(tmp_path, "auto", {"do_sample": True}) == SamplingParams(top_k=5)
    for source, overrides in [(str(elsewhere), {}), ("auto", {"num_beams": 2}), ("auto", {"top_p": 7})]:
        with pytest.raises(StartupError, match="generation-config"):
            read_defaults(tmp_path, source, overrides)


def test_a_request_overrides_the_default_variables_in_any_field(tmp_path):
    (path := tmp_path / "template.jinja").write_text(TEMPLATE)
    builder = PromptBuilder(write_byte_tokenizer(tmp_path), chat_template_path=str(path))

    def shown(kwargs=None, **fields):
        messages = [{"role": "user", "content": "hi"}]
        conversation = Conversation(messages=messages, template_kwargs_json=json.dumps(kwargs), **fields)
        token_ids = builder.prepare(PrepareRequest(conversation=conversation)).token_ids
        return token_ids[::4].decode().partition("|")[2]

    builder.set_default_variables({"enable_thinking": False, "tone": "dry"})
    assert shown() == "False||dry"
    assert shown({"tone": "warm"}) == "False||warm"
    assert shown(thinking_mode=THINKING_MODE_ENABLED) == shown({"thinking_mode": "enabled"}) == "True||dry"
    builder.set_default_variables({"reasoning_effort": "high"})
    assert shown() == "|high|"
    assert shown(reasoning_effort="low") == "|low|"
    assert shown(thinking_mode=THINKING_MODE_DISABLED) == "False||"
    for bad in ({"messages": []}, {"enable_thinking": "no"}):
        with pytest.raises(StartupError, match="--default-chat-template-kwargs"):
            builder.set_default_variables(bad)
