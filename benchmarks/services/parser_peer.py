"""Times vLLM's streaming tool parsers for `benchmarks.services.parser`, which runs this with vLLM's interpreter.

It reads jobs as JSON on standard input, and writes its results as the last line of standard output.
"""

import json
import sys
import time
from collections.abc import Sequence
from importlib import import_module, metadata
from itertools import accumulate
from typing import Any

REPEATS = 5
LIMIT_S = 3.0  # for one call: some of the parsers are quadratic, or worse
_BATCH = 64


class MarkerTokenizer:
    """All that the parsers ask of a tokenizer. No token ids are passed, so they match text, as ours does."""

    all_special_tokens: Sequence[str] = ()
    all_special_ids: Sequence[int] = ()

    def get_vocab(self) -> dict[str, int]:
        return {}


def run(job: dict[str, Any]) -> dict[str, Any]:
    parser_class = import_module("vllm.tool_parsers").ToolParserManager.get_tool_parser(job["parser"])
    protocol = import_module("vllm.entrypoints.openai.chat_completion.protocol")
    request = protocol.ChatCompletionRequest(model="peer", messages=[], tools=job["tools"], tool_choice="auto")
    texts = list(accumulate(job["deltas"], initial=""))  # outside the timing, though its server pays for this too
    steps = list(zip(texts, texts[1:], job["deltas"], strict=False))
    timings: list[float] = []
    while len(timings) < REPEATS and sum(timings) < 1:
        parser = parser_class(MarkerTokenizer(), request.tools)
        messages = []
        start = time.process_time()
        for first in range(0, len(steps), _BATCH):
            batch = steps[first : first + _BATCH]
            messages += [parser.extract_tool_calls_streaming(*step, (), (), (), request) for step in batch]
            if time.process_time() - start > LIMIT_S:
                return {"seconds": LIMIT_S, "arguments": None}
        timings.append(time.process_time() - start)
    if hasattr(parser, "finish_streaming"):
        messages.append(parser.finish_streaming())
    calls = [call for message in messages if message for call in message.tool_calls]
    return {"seconds": min(timings), "arguments": "".join(call.function.arguments or "" for call in calls)}


if __name__ == "__main__":
    results = [run(job) for job in json.load(sys.stdin)]
    print(json.dumps({"version": metadata.version("vllm"), "results": results}))
