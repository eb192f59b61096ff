"""Small chat templates that have the habits of model families, and a checkpoint folder for each."""

import json

from tests.support.byte_tokenizer import write_byte_tokenizer

# One call a message, reasoning under `thinking`, and a description that must be there.
HARMONY = """\
<|start|>system<|message|>effort {{ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ ';' + tool.function.name + tool.function.description }}{% endfor %}<|end|>
{%- for m in messages %}
{% if m.tool_calls %}
{% if m.content and m.thinking %}{{ raise_exception('content or thinking') }}{% endif %}
{% if m.content or m.thinking %}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- endif %}
{% set call = m.tool_calls[0].function %}
<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary<|message|>{{ call.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

# Ids of nine characters, reasoning as a part, and a system message only if the user spoke last.
MISTRAL = """\
{% macro id(text) %}{{ text if text | length == 9 else raise_exception('nine characters') }}{% endmacro %}
{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}
{% for m in messages %}
{% if m.role == 'user' %}
[INST]{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}({{ id(m.tool_call_id) }}:{{ m.content }})
{%- elif m.role == 'assistant' %}
{% for part in ([{'text': m.content}] if m.content is string else m.content) %}
{{ '[THINK]' + part.thinking + '[/THINK]' if part.thinking else part.text }}
{%- endfor %}
{% for call in m.tool_calls %}
[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ id(call.id) }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}</s>
{%- endif %}
{% endfor %}"""

# Its tokens are put together from a suffix, its system messages are joined, and only its effort turns reasoning on.
HY3 = """\
{% macro tag(name) %}{{ '<{}:v1>'.format(name) }}{% endmacro %}
{% set effort = reasoning_effort | default('no_think') %}
{% if effort not in ['no_think', 'low', 'high'] %}{{ raise_exception('bad effort') }}{% endif %}
{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | map('trim') | join }}effort {{ effort }}
{%- if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages if m.role != 'system' %}{{ tag(m.role) }}{{ m.content }}
{%- for call in m.tool_calls %}{{ tag('tool_calls') + tag('tool_call') + call.function.name + tag('tool_sep') }}
{% for key, value in call.function.arguments.items() %}
{{ tag('arg_key') + key + tag('/arg_key') + tag('arg_value') ~ value ~ tag('/arg_value') }}
{% endfor %}{{ tag('/tool_call') + tag('/tool_calls') }}
{%- endfor %}
{% endfor %}
{% if add_generation_prompt %}{{ tag('assistant') + tag('think') }}{{ tag('/think') if effort == 'no_think' }}
{%- endif %}"""

# It writes no calls, and asks for reasoning only if it has no other instructions.
GRANITE = """\
{% if tools %}Answer with <|tool_call|> and a list. {{ tools | tojson }}
{% elif thinking and messages[0].role != 'system' %}Reason in <think></think> first.{% endif %}
{% for m in messages %}<|role|>{{ m.role }}:{{ m.content }}{% endfor %}<|role|>assistant:"""

# A call's content comes after its results, and ends the turn. Thinking is off unless it is asked for.
GEMMA = """\
{{ 'Think.' if enable_thinking }}{{ tools | tojson if tools }}
{%- for m in messages %}
{% if m.role != 'tool' %}<|turn>{{ m.role }}:{{ '<|channel>thought\n' + m.reasoning + '<channel|>' if m.reasoning }}
{%- for call in m.tool_calls %}
<|tool_call>call:{{ call.function.name }}{{ call.function.arguments | tojson }}<tool_call|>
{%- endfor %}
{% if m.tool_calls and not loop.last %}<|tool_response>{{ loop.nextitem.content }}{% endif %}
{{ m.content + '<turn|>' if m.content }}
{%- endif %}
{% endfor %}
{{ '<|turn>assistant:' if add_generation_prompt and messages[-1].role != 'tool' }}"""

_SPECIAL = {
    HARMONY: "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    MISTRAL: "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS] </s>",
    HY3: "<user:v1> <assistant:v1> <think:v1> </think:v1> <tool_calls:v1> <tool_sep:v1> <eos:v1>",
    GRANITE: "<|role|> <|tool_call|> <|stop|>",
    GEMMA: "<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response>",
}


def write_family(folder, template):
    """generation_config.json lists only the last of its special tokens."""
    special = _SPECIAL[template].split()
    write_byte_tokenizer(folder, template, special, {"eos_token_id": [255 + len(special)]})
    (folder / "config.json").write_text(json.dumps({"model_type": "unknown"}))
    return folder
