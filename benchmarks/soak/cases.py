"""The requests that the clients choose from, each with the reply that it gets alone on a cold cache."""

import base64
import io
from dataclasses import dataclass, field
from random import Random

import grpc
from PIL import Image

from benchmarks.soak.apis import Api, Body
from benchmarks.soak.checkpoint import END_OF_THOUGHT
from benchmarks.soak.deployment import MAX_MODEL_LEN, PATIENCE_S, SoakError
from benchmarks.soak.transcript import Answer, Transcript

KINDS = ("chat", "next turn", "choices", "stop string", "tool call", "image")
_LETTERS = "abcdefghij klmnop qrstuvwxyz øπ語"


@dataclass(frozen=True, slots=True)
class Case:
    kind: str
    body: Body
    solo: list[Answer] = field(default_factory=list)
    refusal: tuple[grpc.StatusCode, str] | None = None  # its status, and a word of its message


async def good_cases(api: Api, rng: Random, num_each: int) -> list[Case]:
    """`num_each` of each of `KINDS`."""
    systems = [{"role": "system", "content": _words(rng, 100, 220)} for _ in range(3)]

    def request(content: object, **more: object) -> Body:
        return {
            "messages": [*rng.sample(systems, rng.randrange(2)), {"role": "user", "content": content}],
            "seed": rng.getrandbits(32),
            "temperature": rng.choice((0.7, 1.0)),
            "top_p": rng.choice((0.9, 1.0)),
            "frequency_penalty": rng.choice((0.0, 0.5)),
            "max_tokens": rng.randint(24, 64),
            "return_token_ids": True,
            **more,
        }

    async def alone(kind: str, body: Body) -> Case:
        transcript = Transcript(body.get("n", 1))
        async for _ in api.send(body | {"cache_salt": f"solo {rng.random()}"}, transcript, PATIENCE_S):
            pass
        if not transcript.is_complete or transcript.violations:
            raise SoakError(f"a {kind} failed alone: {transcript.error or transcript.violations}")
        return Case(kind, body, [answer for _, answer in sorted(transcript.answers.items())])

    cases = []
    for _ in range(num_each):
        chat = await alone("chat", request(_words(rng, 20, 200), ignore_eos=True, thinking_mode="disabled"))
        said = chat.solo[0].reasoning + chat.solo[0].content
        turns = [{"role": "assistant", "content": said}, {"role": "user", "content": _words(rng, 20, 60)}]
        thinking = {"thinking_mode": "enabled", "logit_bias": {str(END_OF_THOUGHT): 4}, "max_tokens": 160}
        cases += [
            chat,
            await alone("next turn", chat.body | {"messages": chat.body["messages"] + turns}),
            await alone("choices", request(_words(rng, 20, 200), n=rng.randint(2, 3))),
            await alone("stop string", chat.body | {"stop": ["never said", said[len(said) // 2 :][:3]]}),
            await alone("tool call", request(_words(rng, 20, 60), **_forced_tool(rng), **thinking)),
            await alone("image", request([_picture(rng), {"type": "text", "text": _words(rng, 20, 60)}])),
        ]
    for kind, holds in (
        ("stop string", lambda answer: answer.finish == "stop"),
        ("tool call", lambda answer: answer.finish == "stop" and answer.calls.endswith("}")),
        ("tool call", lambda answer: bool(answer.reasoning)),
    ):
        if not any(holds(case.solo[0]) for case in cases if case.kind == kind):
            raise SoakError(f"no {kind} has the reply that it was made for")
    return cases


def bad_cases() -> list[Case]:
    """Between them, the gateway, the preprocessor and a worker all refuse some."""

    def bad(word: str, content: object = "Hi", status: str = "INVALID_ARGUMENT", **more: object) -> Case:
        body = {"messages": [{"role": "user", "content": content}], **more}
        return Case("bad", body, refusal=(grpc.StatusCode[status], word))

    no_string = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "(a"}}}
    return [
        bad("top_p", top_p=7),
        bad("does not exist", status="NOT_FOUND", model="another"),
        bad("context length", "x" * MAX_MODEL_LEN),
        bad("content[0]", [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        bad("tool_choice", tool_choice="required"),
        bad("response_format", response_format=no_string),
    ]


def _words(rng: Random, least: int, most: int) -> str:
    return "".join(rng.choices(_LETTERS, k=rng.randint(least, most)))


def _forced_tool(rng: Random) -> Body:
    text = {"type": "string", "pattern": f"^[a-z]{{{rng.choice((4, 8, 12))}}}$"}
    parameters = {"type": "object", "properties": {"x": text}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
    return {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "f"}}}


def _picture(rng: Random) -> Body:
    size, file = (rng.randint(56, 200), rng.randint(56, 200)), io.BytesIO()
    Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize(size, Image.Resampling.NEAREST).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
