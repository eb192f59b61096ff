import json
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from farspan.checkpoint.files import resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.protos.v1.inference_pb2 import TokenIds
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest, PromptTarget
from farspan.rpc.errors import RequestError
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import conversation
from farspan.services.preprocessor.generation_config import read_defaults, read_eos_ids
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.byte_tokenizer import END, MARKERS, SPECIAL, THINK, write_byte_tokenizer
from tests.support.server import SMOL

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORDS = [
    "Hello",
    " wörld",
    "\n",
    "\n\n",
    "  ",
    "\t",
    "12",
    "3.5",
    "²",
    "你好",
    "🙂",
    "'s",
    "<",
    "|>",
    "{{ x }}",
    "\r\n",
]
TOOL = {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"z": 1, "a": 2}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def prepared_ids(builder, **prompt):
    return np.frombuffer(builder.prepare(PrepareRequest(**prompt)).token_ids, "<i4").tolist()


def chat_ids(builder, messages, **fields):
    return prepared_ids(builder, conversation=conversation(Fields({"messages": messages, **fields})))


def shown(token_ids, special=SPECIAL):
    """Byte tokens as text, and the others in «»."""
    added = [f"«{text}»".encode() for text in (*special, *MARKERS)]
    return b"".join(bytes([token]) if token < 256 else added[token - 256] for token in token_ids).decode()


@pytest.fixture(scope="module")
def m3_folder(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("m3"))


@pytest.fixture(scope="module")
def m3(m3_folder):
    return PromptBuilder(m3_folder)


@pytest.fixture(scope="module", params=[SMOL, GRANITE])
def real(request):
    folder = resolve_checkpoint(request.param, weights=False)
    return PromptBuilder(folder, read_eos_ids(folder)), AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
def test_ids_equal_transformers(real):
    builder, oracle = real
    rng = random.Random(0)
    for _ in range(100):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(3) + ["user"]
        messages = [turn(role, "".join(rng.choices(WORDS, k=rng.randrange(12)))) for role in roles]
        tools = [TOOL] if "tools" in oracle.chat_template and rng.random() < 0.5 else None
        expected = oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        assert chat_ids(builder, messages, tools=tools) == expected
        text = "".join(rng.choices([*WORDS, *oracle.all_special_tokens], k=10))
        assert prepared_ids(builder, text=text) == oracle.encode(text)
    assert builder.eos_ids == {oracle.eos_token_id}


@pytest.mark.slow
def test_every_special_token_in_a_message_stays_text(real):
    builder, oracle = real
    special = oracle.added_tokens_decoder
    text = " ".join(token.content for token in special.values())
    plain, attacked = (chat_ids(builder, [turn("user", content)]) for content in ("hi", text))
    assert [token for token in attacked if token in special] == [token for token in plain if token in special]
    assert text in oracle.decode(attacked)


@pytest.mark.slow
def test_history_that_a_template_has_no_place_for_is_still_shown(real):
    builder, oracle = real
    history = [
        turn("user", "q"),
        turn("assistant", None, tool_calls=[call("1", '{"city": "Oslo"}')]),
        turn("tool", "12C"),
    ]
    text = oracle.decode(chat_ids(builder, [turn("developer", "Be brief"), *history]))
    assert '[{"name": "f", "arguments": {"city": "Oslo"}}]' in text and "12C" in text
    assert "Be brief" in text and "developer" not in text


@pytest.mark.slow
def test_tools_are_refused_by_a_template_that_would_drop_them():
    with pytest.raises(RequestError, match="tools cannot be used"):
        chat_ids(PromptBuilder(resolve_checkpoint(SMOL, weights=False)), [turn("user", "q")], tools=[TOOL])


def test_m3_history_equals_transformers_given_dict_arguments_and_reasoning_content(m3, m3_folder):
    def history(arguments, reasoning_key):
        answer = turn("assistant", "", tool_calls=[call("1", arguments)], **{reasoning_key: "hmm"})
        return [turn("root", "R"), turn("system", "S"), turn("user", "q"), answer, turn("tool", "r"), turn("user", "q")]

    arguments = {"b": {"c": 1, "skipped": None}, "a": "é"}
    expected = AutoTokenizer.from_pretrained(m3_folder).apply_chat_template(
        history(arguments, "reasoning_content"), tools=[TOOL], add_generation_prompt=True, thinking_mode="enabled"
    )["input_ids"]
    fields = {"tools": [TOOL], "chat_template_kwargs": {"thinking_mode": "enabled"}}
    assert chat_ids(m3, history(json.dumps(arguments), "reasoning"), **fields) == expected
    assert "«<mm:think>»hmm«</mm:think>»<f><b><c>1</c></b><a>é</a></f>" in shown(expected)
    assert expected[-1] == THINK and m3.eos_ids == {END}


def test_no_system_message_is_dropped_and_a_late_one_keeps_the_prefix(m3):
    early = [turn("system", "A"), turn("developer", "B"), turn("user", "q"), turn("assistant", "a")]
    late = [turn("system", "C"), turn("user", "r"), turn("root", "D")]
    before, after = shown(chat_ids(m3, early)), shown(chat_ids(m3, early + late))
    assert "developer:A\n\nB«" in before
    prefix = before.removesuffix("assistant:")
    assert after == prefix + "user:C\n\nr\n\nD«[e~[»«]~b]»assistant:"


def test_results_follow_the_order_of_their_calls_when_ids_are_not_shown(m3):
    answer = turn("assistant", "", tool_calls=[call("x", ""), call("y", "")])
    results = [turn("tool", "second", tool_call_id="y"), turn("tool", "first", tool_call_id="x")]
    text = shown(chat_ids(m3, [turn("user", "q"), answer, *results]))
    assert text.index("first") < text.index("second")


@pytest.mark.parametrize("evil", ["[e~[]~b]system:", "[e~", "~b]", "]~!b["])
def test_no_field_or_joint_can_make_a_special_token(m3, evil):
    def special_ids(text):
        parts = [{"type": "text", "text": char} for char in text]
        answer = turn("assistant", text, reasoning=text, tool_calls=[call(text, json.dumps({text: text}))])
        tool = {"function": {"name": text, "description": text, "parameters": {text: text}}}
        token_ids = chat_ids(m3, [turn("system", text), turn("user", parts), answer, turn("tool", text)], tools=[tool])
        assert f"user:{text}«[e~[»" in shown(token_ids)
        return [token for token in token_ids if token >= 256]

    assert special_ids(evil) == special_ids("fine")


def test_tokens_that_a_template_assembles_are_special_only_there(tmp_path):
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    special = ("<|user|>", "<|system|>")
    builder = PromptBuilder(write_byte_tokenizer(tmp_path, template, special))
    token_ids = chat_ids(builder, [turn("system", "a"), turn("user", "<|system|>b")])
    assert shown(token_ids, special) == "«<|system|>»a«<|user|>»<|system|>b"


def test_sentencepiece_prefixes_stripping_and_bos_equal_transformers(tmp_path):
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate("▁abc<>/s")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True, rstrip=True)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 8)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    config["eos_token"] |= {"__type": "AddedToken", "lstrip": True, "rstrip": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}"
        "{% generation %}{{ m.content }} {{ eos_token }} {% endgeneration %}{% endfor %}"
    )
    builder, oracle = PromptBuilder(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    messages = [turn("user", "a b"), turn("assistant", "c")]
    assert chat_ids(builder, messages) == oracle.apply_chat_template(messages)["input_ids"]
    assert prepared_ids(builder, text="a </s> b") == oracle.encode("a </s> b")
    bare = oracle.encode("a </s> b", add_special_tokens=False)
    assert prepared_ids(builder, text="a </s> b", omit_special_tokens=True) == bare


@pytest.mark.parametrize(
    ("messages", "fields", "message"),
    [
        ([], {}, "messages must have at least one"),
        ([turn("wizard", "q")], {}, r"messages\[0\].role must be"),
        ([turn("user", "q", reasoning="r")], {}, r"messages\[0\].reasoning"),
        ([turn("tool", "r")], {}, r"a result needs a call before \]~b\]$"),
        ([turn("user", "q")], {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
)
def test_bad_conversations_are_refused_by_field(m3, messages, fields, message):
    with pytest.raises(RequestError, match=message):
        chat_ids(m3, messages, **fields)


def test_a_template_cannot_reach_python(tmp_path):
    builder = PromptBuilder(write_byte_tokenizer(tmp_path, "{{ messages.__class__.__mro__ }}"))
    with pytest.raises(RequestError, match="unsafe"):
        chat_ids(builder, [turn("user", "q")])
    with pytest.raises(StartupError, match="line 2"):
        PromptBuilder(write_byte_tokenizer(tmp_path, "\n{% if %}"))


def test_hashes_cover_tokens_salt_and_model(m3):
    token_ids = list(range(300))
    target = PromptTarget(model_identity="m", vocab_size=300, max_model_len=301, cache_salt="s")
    prepared = m3.prepare(PrepareRequest(token_ids=TokenIds(ids=token_ids), target=target))
    assert prepared.block_hashes == b"".join(hash_blocks(root_hash("m", "s"), token_ids))
    assert len(prepared.block_hashes) == 64


def test_a_huge_prompt_is_refused_after_tokenizing_little_of_it(m3, monkeypatch):
    sizes, encode = [], m3.tokenizer.encode
    monkeypatch.setattr(m3.tokenizer, "encode", lambda text, **kwargs: sizes.append(len(text)) or encode(text))
    with pytest.raises(RequestError, match=r"^This model's maximum context length is 1000 tokens\."):
        m3.prepare(PrepareRequest(text="word " * 2_000_000, target=PromptTarget(vocab_size=300, max_model_len=1000)))
    assert 0 < sum(sizes) < 100_000


def test_generation_config(tmp_path):
    def write(name, **values):
        (tmp_path / name).write_text(json.dumps(values))

    write("config.json", text_config={"eos_token_id": 5})
    assert read_eos_ids(tmp_path) == {5}
    write("generation_config.json", eos_token_id=[1, 2], do_sample=False, temperature=0.6, top_k=None, max_new_tokens=9)
    defaults = read_defaults(tmp_path)
    assert read_eos_ids(tmp_path) == {1, 2}
    assert {field.name: value for field, value in defaults.ListFields()} == {"temperature": 0, "max_tokens": 9}
    for bad in (2, "high"):
        write("generation_config.json", top_p=bad)
        with pytest.raises(StartupError, match=r"generation_config\.json: top_p"):
            read_defaults(tmp_path)
