"""Random tools, and replies that call them in each dialect with awkward values, layouts and known faults."""

import json

from tests.support.parsing import spell

KEYS = ["a", "path", "item", "invoke", "-n", "open files", "名", "name", "arguments", "file.glob"]
NAMES = ["run", "run_all", "ledger.post-entry", "f"]
PROSE = ["word", " ", "\n", "\n\n", "é漢🙂", "<", "]", "<tool_", "</thi", "<|", "]<]mini", "1 < 2", ". "]
PROSE += ["<tool_call> tag, so ", "<minimax:tool_call> or ", "<|tool_call> is ", "<|tool_call|> and so ", "<think>"]
WORDS = ["007", "12", "-3.5e2", "true", "FALSE", "null", "None", "none", " 7 ", "[1]", '{"a": 1}', "[1,", "NaN", ""]
WORDS += ["+3", "12.0", ".5", "5."]
DATA = [
    *PROSE,
    *WORDS,
    '"',
    "\\",
    "\t",
    "\r",
    "\x00",
    "'",
    "}",
    "{",
    ",",
    ":",
    "&amp;",
    "\\u12",
    "</think>",
    "</mm:think>",
]
DATA += ["</parameter>", "</parameter> \n", "</invoke>", "</function>", "</tool_call>", "</arg_value>", "<tool_call|>"]
DATA += ["</minimax:tool_call>", "<arg_value>", "</item>", '<|"|', "]<]minimax[>", "<function=f>", "</paramete"]
PROSE += ["[TOOL_CALLS] is. ", "<tool_calls> or ", "<|python_tag|>x"]
DATA += ["<|end|>", "<|channel|>", "[TOOL_CALLS]", "[ARGS]", "</tool_calls>", ";"]
LISTING = ("openai", "llama3_json", "mistral", "hy_v3")
THINK = {
    "minimax_m3": ("<mm:think>", "</mm:think>"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "granite": ("", ""),
    "llama3_json": ("", ""),
    "mistral": ("[THINK]", "[/THINK]"),
    "openai": ("<|channel|>analysis<|message|>", "<|end|>"),
}


class RandomReply:
    """`text` is a reply that makes `num_calls` calls, mostly to `tools`."""

    def __init__(self, dialect, rng):
        self.rng = rng
        self.tools, calls = [], []
        for name in rng.sample(NAMES, rng.randint(1, 3)):
            self.definitions = {}
            schema, arguments = self.members(0)
            if rng.random() < 0.9:
                parameters = {**schema, "$defs": self.definitions}
                self.tools.append({"type": "function", "function": {"name": name, "parameters": parameters}})
            calls.append((name, arguments))
        self.num_calls = len(calls)

        opener, closer = THINK.get(dialect, ("<think>", "</think>"))
        self.starts_in_reasoning = bool(opener) and self.maybe()
        text = rng.choice(["", opener, "\n" + opener]) + self.some(PROSE) + rng.choice(["", closer]) + self.some(PROSE)
        while calls:
            size = rng.randint(1, 3) if dialect in ("minimax_m3", "minimax_m2", "granite", *LISTING) else 1
            text += getattr(self, dialect)(calls[:size]) + self.some(PROSE) + closer * self.maybe(0.1)
            calls = calls[size:]
        self.text = spell(text)

    def maybe(self, chance=0.2):
        return self.rng.random() < chance

    def some(self, fragments):
        return "".join(self.rng.choices(fragments, k=self.rng.randint(0, 5)))

    def gap(self):
        return self.rng.choice(["", "", "\n", " \n\t"])

    def members(self, depth):
        pairs = {key: self.value(depth + 1) for key in self.rng.sample(KEYS, self.rng.randint(0, 4))}
        schema = {"type": "object", "properties": {key: schema for key, (schema, _) in pairs.items()}}
        if pairs and self.maybe():
            schema["additionalProperties"] = schema["properties"].popitem()[1]
        return schema, {key: value for key, (_, value) in pairs.items()}

    def value(self, depth):
        """A schema, and a value that usually fits it."""
        rng = self.rng
        scalars = {
            "string": self.some(DATA),
            "integer": rng.choice([0, -4, 10**25 + 1]),
            "number": rng.choice([3, 0.5, -2.5e-9]),
            "boolean": self.maybe(0.5),
            "null": None,
        }
        kind = rng.choice([*scalars, "string", "string", *["object", "array"] * (depth < 3)])
        if kind == "object":
            schema, value = self.members(depth)
        elif kind == "array":
            items = [self.value(depth + 1) for _ in range(rng.randint(0, 3))]
            schema, value = {"type": kind, "items": {"anyOf": [s for s, _ in items]}}, [v for _, v in items]
        else:
            value = rng.choice(WORDS) if self.maybe() else scalars[kind]
            schema = rng.choice([{"type": kind}, {"type": [kind]}, {"enum": [scalars[kind]]}, {"const": scalars[kind]}])
        if self.maybe():
            schema = {rng.choice(["anyOf", "oneOf", "allOf"]): [schema, {"type": rng.choice([*scalars, "array"])}]}
        if self.maybe(0.1):
            schema = {**schema, "nullable": True}
        if self.maybe():
            self.definitions[name := f"T{len(self.definitions)}"] = schema
            schema = {"$ref": f"#/$defs/{name}"}
        return {} if self.maybe(0.1) else schema, value

    def raw(self, value):
        if isinstance(value, str):
            return value
        return str(value) if not isinstance(value, dict | list) and self.maybe() else self.json(value)

    def json(self, value):
        return json.dumps(value, ensure_ascii=self.maybe(0.5), indent=self.rng.choice([None, None, 2]))

    def elements(self, value):
        if not isinstance(value, dict | list):
            return "" if value is None else self.raw(value)
        text = ""
        for key, child in value.items() if isinstance(value, dict) else [("item", child) for child in value]:
            body = self.elements(child)
            can_lose_opener = not text and key != "invoke" and isinstance(child, str) and body.lstrip()[:1] != "<"
            opener = "§" if can_lose_opener and self.maybe() else f"§{self.gap() * self.maybe()}<{key}>"
            text += f"{self.gap()}{opener}{body}§{self.gap() * self.maybe()}</{key}>"
        return text + self.gap()

    def minimax_m3(self, calls):
        invokes = [f'§{"<" * self.maybe(0.9)}invoke name="{n}">{self.elements(a)}§</invoke>' for n, a in calls]
        return self.gap().join(["§<tool_call>", *invokes, "§</tool_call>"])

    def minimax_m2(self, calls):
        tags, mark = [], self.rng.choice(['"', "'", ""])
        for name, arguments in calls:
            tags.append(f"<invoke name={mark}{name}{mark}>")
            tags += [f"<parameter name={mark}{k}{mark}>{self.raw(v)}</parameter>" for k, v in arguments.items()]
            tags.append("</invoke>")
        return self.gap().join(["<minimax:tool_call>", *tags, "</minimax:tool_call>"])

    def glm(self, calls):
        [(name, arguments)] = calls
        pairs = [
            f"<arg_key>{key}</arg_key>{(self.gap() + '<arg_value>') * self.maybe(0.9)}{self.raw(value)}</arg_value>"
            for key, value in arguments.items()
        ]
        return self.gap().join([f"<tool_call>{name}", *pairs, "</tool_call>"])

    def qwen3_xml(self, calls):
        [(name, arguments)] = calls
        pairs = [f"<parameter={k}>\n{self.raw(v)}" + "\n</parameter>" * self.maybe(0.9) for k, v in arguments.items()]
        return "\n".join(["<tool_call>", f"<function={name}>", *pairs, "</function>", "</tool_call>"])

    def mimo(self, calls):
        [(name, arguments)] = calls
        pairs = [f"<parameter={key}>{self.raw(value)}</parameter>" for key, value in arguments.items()]
        return self.gap().join(["<tool_call>", f"<function={name}>", *pairs, "</function>", "</tool_call>"])

    def braces(self, value):
        if isinstance(value, str):
            return json.dumps(value) if self.maybe(0.1) else f"¶{value}¶"
        if isinstance(value, list):
            return f"[{','.join(map(self.braces, value))}{self.gap()}]"
        if not isinstance(value, dict):
            return "None" if value is None and self.maybe() else json.dumps(value)
        pairs = [
            (self.braces(key) if self.maybe() else key) + self.rng.choice("::=") + self.gap() + self.braces(member)
            for key, member in value.items()
        ]
        return "{" + f",{self.gap()}".join(pairs) + "}"

    def gemma4(self, calls):
        [(name, arguments)] = calls
        body = self.braces(arguments)
        return f"<|tool_call>{'call' * self.maybe(0.9)}:{name}{f'({body[1:-1]})' if self.maybe() else body}<tool_call|>"

    def envelope(self, name, arguments, key="arguments"):
        pairs = [("name", name), (key, self.json(arguments) if self.maybe() else arguments)]
        pairs = pairs[: 2 if arguments or self.maybe(0.5) else 1] + [("id", {"name": "x"})] * self.maybe()
        self.rng.shuffle(pairs)
        return self.json(dict(pairs))

    def hermes(self, calls):
        return self.gap().join(["<tool_call>", self.envelope(*calls[0]) + "}" * self.maybe(), "</tool_call>"])

    def granite(self, calls):
        opener = self.rng.choice(["<|tool_call|>", "<tool_call>"])
        return self.gap().join([opener, "[", ", ".join(self.envelope(*call) for call in calls), "]"])

    def openai(self, calls):
        text = ""
        for name, arguments in calls:
            channel, to = f"<|channel|>{self.rng.choice(['commentary', 'analysis'])}", f" to=functions.{name}"
            header = self.rng.choice(
                [f"<|start|>assistant{to}{channel}", f"<|start|>assistant{channel}{to}", channel + to]
            )
            kind = self.rng.choice(["", " json", " <|constrain|>json", "<|constrain|>json"])
            text += (
                f"{header}{kind}<|message|>{self.gap()}{self.json(arguments)}{self.rng.choice(['<|end|>', '<|call|>'])}"
            )
        return text

    def llama3_json(self, calls):
        (name, arguments), *others = calls
        objects = [self.envelope(name, arguments, "parameters")]
        objects += [self.json({"type": "function"} | {"name": n, "parameters": a}) for n, a in others]
        return "<|python_tag|>" + self.gap() + f";{self.gap()}".join(objects)

    def mistral(self, calls):
        if self.maybe(0.5):
            return self.gap().join(["[TOOL_CALLS]", "[", ", ".join(self.envelope(*call) for call in calls), "]"])
        return "".join(f"[TOOL_CALLS]{n}{'[CALL_ID]a1b2c3d4e' * self.maybe(0.5)}[ARGS]{self.json(a)}" for n, a in calls)

    def hy_v3(self, calls):
        tags = []
        for name, arguments in calls:
            tags.append(f"<tool_call>{name}{'<tool_sep>' * self.maybe(0.9)}")
            tags += [
                f"<arg_key>{k}</arg_key>{self.gap()}<arg_value>{self.raw(v)}</arg_value>" for k, v in arguments.items()
            ]
            tags.append("</tool_call>")
        return self.gap().join(["<tool_calls>", *tags, "</tool_calls>"])
