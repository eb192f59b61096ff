"""The dialects' rules once more, over a whole text and with no regard for cost. It shares no code with the product.

`parse_whole` raises `Undefined` for a malformed call that no rule repairs, or one that the rules leave open.
"""

import json
import re
from decimal import Decimal

NS, MARK = "]<]minimax[>[", '<|"|>'
LENIENT = json.JSONDecoder(strict=False)


class Undefined(Exception):
    pass


class Text:
    def __init__(self, text):
        self.rest = text

    def take(self, pattern):
        found = re.match(pattern.replace("§", re.escape(NS)).replace("¶", re.escape(MARK)), self.rest, re.DOTALL)
        if found:
            self.rest = self.rest[found.end() :]
        return found

    def need(self, pattern):
        found = self.take(pattern)
        if not found:
            raise Undefined(pattern)
        return found

    def json(self):
        self.take(r"\s*")
        value, end = LENIENT.raw_decode(self.rest)
        self.rest = self.rest[end:]
        return value


class Schema:
    def __init__(self, root, nodes):
        self.root, self.nodes, self.types = root, [], set()
        for node in nodes:
            self.add(node)

    def add(self, node):
        if not isinstance(node, dict):
            return
        self.nodes.append(node)
        kind = node.get("type", [])
        self.types.update([kind] if isinstance(kind, str) else kind)
        names = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
        self.types.update(names[type(v)] for v in node.get("enum", []) + ([node["const"]] if "const" in node else []))
        if node.get("nullable"):
            self.types.add("null")
        if "$ref" in node:
            _, table, name = node["$ref"].split("/")
            self.add(self.root[table][name])
        for branch in node.get("anyOf", []) + node.get("oneOf", []) + node.get("allOf", []):
            self.add(branch)

    def member(self, key):
        declared = [node["properties"][key] for node in self.nodes if key in node.get("properties", {})]
        return Schema(self.root, declared or [node.get("additionalProperties") for node in self.nodes])

    def item(self):
        return Schema(self.root, [node.get("items") for node in self.nodes])

    def typed(self, raw):
        word = raw.strip()
        if word == "None" and "string" not in self.types:
            word = "null"
        if word.lower() in ("true", "false"):
            word = word.lower()
        if "string" not in self.types and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word):
            if "number" in self.types:
                return float(word) if re.search(r"\.\d|[eE]", word) else int(Decimal(word))
            if "integer" in self.types and Decimal(word) == int(Decimal(word)):
                return int(Decimal(word))
        try:
            value = json.loads(word, parse_constant=str)
        except ValueError:
            return raw
        fits = {type(None): "null", bool: "boolean", int: "integer number", float: "number", dict: "object"}
        return value if self.types & set({**fits, list: "array"}.get(type(value), "").split()) else raw


def m3_children(text):
    children = []
    while True:
        if opener := text.take(r"\s*§\s*<(?!/)([^>]*)>"):
            leaf = text.take(r"((?:(?!§).)*)(?=§\s*</)")
            children.append((opener[1], leaf[1] if leaf else m3_children(text)))
            text.need(r"\s*§\s*</[^>]*>")
        elif unnamed := text.take(r"\s*§(?!\s*<)((?:(?!§).)*)§\s*</([^>]*)>"):
            children.append((unnamed[2], unnamed[1]))
        else:
            return children


def m3_value(body, schema):
    containers = schema.types & {"array", "object"}
    if isinstance(body, list):
        if (
            len(containers) == 2
            and body[0][0] == "item"
            and (schema.member("item").nodes or any(key != "item" for key, _ in body))
        ):
            raise Undefined("the schema lets `item` be either an array's member or a key")
        if containers == {"array"} or (containers != {"object"} and all(key == "item" for key, _ in body)):
            return [m3_value(child, schema.item()) for _, child in body]
        return {key: m3_value(child, schema.member(key)) for key, child in body}
    if schema.types and "string" not in schema.types:
        if containers and not body.strip():
            return [] if "array" in containers else {}
        if not body:
            return None
    return schema.typed(body)


def minimax_m3(text, schemas):
    while invoke := text.take(r'\s*§<?invoke name="([^"]*)">'):
        schema = schemas(invoke[1])
        yield invoke[1], {key: m3_value(body, schema.member(key)) for key, body in m3_children(text)}
        text.need(r"\s*§</invoke>")
    text.need(r"\s*§</tool_call>|\s*\Z")


def minimax_m2(text, schemas):
    while invoke := text.take(r"""\s*<invoke name=(["']?)([^<>\n]*)\1>"""):
        arguments = {}
        while not text.take(r"\s*</invoke>"):
            key = text.need(r"""\s*<parameter name=(["']?)([^<>\n]*)\1>""")[2]
            raw = text.need(r"(.*?)</parameter>(?=\s*(<parameter name=|</invoke>))")[1]
            arguments[key] = schemas(invoke[2]).member(key).typed(raw)
        yield invoke[2], arguments
    text.need(r"\s*</minimax:tool_call>|\s*\Z")


def glm(text, schemas):
    name, arguments = text.need(r"\s*([^\s<]+)(<tool_sep>)?")[1], {}
    while not text.take(r"\s*</tool_call>"):
        key = text.need(r"\s*<arg_key>([^<]*)</arg_key>(\s*<arg_value>)?")[1]
        raw = text.need(r"(.*?)</arg_value>(?=\s*(<arg_key>|</tool_call>))")[1]
        arguments[key] = schemas(name).member(key).typed(raw)
    yield name, arguments


def functions(text, schemas, lines):
    name, arguments = text.need(r"\s*<function=([^<>\n]+)>")[1], {}
    end = r"</parameter>(?=\s*(<parameter=|</function>))"
    if lines:
        end += r"|(?<=\n)(?=<parameter=|</function>\s*</tool_call>)"
    while not text.take(r"\s*</function>"):
        key = text.need(r"\s*<parameter=([^<>\n]*)>")[1]
        raw = text.need(f"(.*?)(?:{end})")[1]
        arguments[key] = schemas(name).member(key).typed(raw.removeprefix("\n").removesuffix("\n") if lines else raw)
    yield name, arguments
    text.need(r"\s*</tool_call>|\s*\Z")


def gemma_string(text):
    if found := text.take(r"\s*¶(.*?)¶"):
        return found[1]
    return text.json() if text.take(r'\s*(?=")') else None


def gemma_value(text):
    if (string := gemma_string(text)) is not None:
        return string
    if text.take(r"\s*\["):
        items = []
        while not text.take(r"\s*\]"):
            items.append(gemma_value(text))
            text.take(r"\s*,")
        return items
    if text.take(r"\s*[{(]"):
        members = {}
        while not text.take(r"\s*[})]"):
            key = gemma_string(text)
            key = text.need(r"[^:=]*")[0].strip() if key is None else key
            text.need(r"\s*[:=]")
            members[key] = gemma_value(text)
            text.take(r"\s*,")
        return members
    return None if text.take(r"\s*None") else text.json()


def gemma4(text, schemas):
    name = text.need(r"\s*(?:call)?:([^{(]+)")[1]
    yield name, gemma_value(text)
    text.need(r"\s*<tool_call\|>|\s*\Z")


def json_call(call):
    arguments = call.get("arguments", call.get("parameters", {}))
    return call["name"], LENIENT.decode(arguments) if isinstance(arguments, str) else arguments


def hermes(text, schemas):
    yield json_call(text.json())
    text.need(r"[\s}]*(</tool_call>|\Z)")


def granite(text, schemas):
    yield from map(json_call, text.json())


def openai(text, schemas):
    name = text.need(r"([^\s<]+).*?<\|message\|>")[1]
    yield name, text.json()
    text.need(r"<\|(end|call)\|>")


def llama3_json(text, schemas):
    yield json_call(text.json())
    while text.take(";"):
        yield json_call(text.json())


def mistral(text, schemas):
    if named := text.take(r"([^\s\[]+)(\[CALL_ID\]\w+)?\[ARGS\]"):
        yield named[1], text.json()
    else:
        yield from granite(text, schemas)


def hy_v3(text, schemas):
    while text.take(r"\s*<tool_call>"):
        yield from glm(text, schemas)
    text.need(r"\s*</tool_calls>|\s*\Z")


THINK = ("<think>", "</think>")
GRAMMARS = {  # think opener, think closer, what starts a block, the block's reader
    "minimax_m3": ("<mm:think>", "</mm:think>", r"§<tool_call>(?=\s*(§<?invoke name=|\Z))", minimax_m3),
    "minimax_m2": (*THINK, r"<minimax:tool_call>(?=\s*(<invoke name=|\Z))", minimax_m2),
    "glm": (*THINK, r"<tool_call>(?=\s*(\w[^\s<]*\s*(<arg_key>|</tool_call>)|\Z))", glm),
    "gemma4": (r"<\|channel>thought\n", r"<channel\|>", r"<\|tool_call>(?=\s*(call:|:\w|\Z))", gemma4),
    "qwen3_xml": (*THINK, r"<tool_call>(?=\s*(<function=|\Z))", lambda *given: functions(*given, lines=True)),
    "mimo": (*THINK, r"<tool_call>(?=\s*(<function=|\Z))", lambda *given: functions(*given, lines=False)),
    "hermes": (*THINK, r"<tool_call>(?=\s*(\{|\Z))", hermes),
    "granite": ("(?!)", "(?!)", r"(<\|tool_call\|>|<tool_call>)(?=\s*(\[|\Z))", granite),
    "openai": (
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>",
        r"(<\|start\|>assistant)?(<\|channel\|>\w+)? to=functions\.",
        openai,
    ),
    "llama3_json": ("(?!)", "(?!)", r"<\|python_tag\|>(?=\s*\{)", llama3_json),
    "mistral": (r"\[THINK\]", r"\[/THINK\]", r"\[TOOL_CALLS\](?=\s*\[|[^\s\[]+\[(ARGS|CALL_ID))", mistral),
    "hy_v3": (*THINK, r"<tool_calls>(?=\s*(<tool_call>|\Z))", hy_v3),
}


def parse_whole(dialect, output, tools, starts_in_reasoning):
    """Returns reasoning, content and a list of (name, arguments)."""
    think_opener, think_closer, block_start, read_block = GRAMMARS[dialect]
    roots = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    text, said, calls = Text(output), {True: "", False: ""}, []
    stretches = []  # where the content after each block starts
    in_reasoning = bool(text.take(r"\s*" + think_opener)) or starts_in_reasoning
    while text.rest:
        if text.take(think_closer):
            in_reasoning = False
        elif text.take(block_start) or (dialect == "qwen3_xml" and not in_reasoning and text.take("(?=<function=)")):
            in_reasoning = False
            if not text.take(r"\s*\Z"):
                said[False] = said[False] if said[False].strip() else ""
                stretches.append(len(said[False]))
                calls += read_block(text, lambda name: Schema(roots.get(name), [roots.get(name)]))
        else:
            said[in_reasoning] += text.need(r".[^<\[\]]*")[0]
    end = next((start for start in stretches if not said[False][start:].strip()), None)
    return said[True], said[False][:end], calls
