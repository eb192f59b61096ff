"""A checkpoint folder with no weights: token i is byte i, with M3's markers and a template that has M3's habits."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ("]~!b[", "]~b]", "[e~[")
MARKERS = ("<mm:think>", "</mm:think>")
BEGIN, ROLE, END, THINK, UNTHINK = range(256, 261)

# Like M3's, it has two instruction slots and no others, reads reasoning_content, walks arguments as a dict, and shows
# no call ids.
TEMPLATE = """\
{% macro element(key, value) %}<{{ key }}>
{%- if value is mapping %}{% for k, v in value.items() if v is not none %}{{ element(k, v) }}{% endfor %}
{%- else %}{{ value }}{% endif %}</{{ key }}>{% endmacro %}
{% macro words(content) %}
{% if content is string %}{{ content }}{% else %}{{ content | map(attribute='text') | join }}{% endif %}
{% endmacro %}
{% set state = namespace(rest=messages, called=false) %}
]~!b[
{%- for slot, roles in [('system', ['root']), ('developer', ['system', 'developer'])] %}
]~b]{{ slot }}:
{%- if state.rest and state.rest[0].role in roles %}
{{ state.rest[0].content }}{% set state.rest = state.rest[1:] %}
{% endif %}
{% if slot == 'developer' and tools %}
{{ tools | map(attribute='function') | list | tojson(ensure_ascii=False) }}
{%- endif %}
[e~[
{%- endfor %}
{% for turn in state.rest if turn.role in ['user', 'assistant', 'tool'] %}
{% if turn.role == 'tool' and not state.called %}{{ raise_exception('a result needs a call before ]~b]') }}{% endif %}
{{ ']~b]' ~ turn.role ~ ':' }}
{%- if turn.reasoning_content %}<mm:think>{{ turn.reasoning_content }}</mm:think>{% endif %}
{{ words(turn.content) }}
{%- for call in turn.tool_calls %}{% set state.called = true %}
{{ element(call.function.name, dict(call.function.arguments.items())) }}
{%- endfor %}
[e~[
{%- endfor %}
{% if add_generation_prompt %}]~b]assistant:{{ '<mm:think>' if thinking_mode == 'enabled' }}{% endif %}
"""


def write_byte_tokenizer(folder, template=TEMPLATE, special=SPECIAL, generation_config=None):
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder
