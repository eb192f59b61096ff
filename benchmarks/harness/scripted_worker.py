"""The real worker service around an engine that computes nothing: at a fixed pace, every request gets a token.

python -m benchmarks.harness.scripted_worker MODEL LISTEN STEP_MS [OTLP_ENDPOINT]
"""

import gc
import random
import sys
import time
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import cycle
from typing import cast

from farspan import tracing
from farspan.kv_store.block_pool import BlockPool
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import EngineInfo, FinishReason, Output, Request, SpeculationCounts, Timings
from farspan.model_worker.sampling.grammars.library import GrammarLibrary
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.kv_cache_manager import KVCacheManager
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.server.service import serve_engine
from farspan.rpc import server

VOCAB_SIZE = 49_152


@dataclass(slots=True)
class _Stream:
    num_left: int
    timings: Timings


class ScriptedEngine:
    def __init__(self, step_s: float) -> None:
        self.info = EngineInfo("scripted", "scripted", "none", "float32", VOCAB_SIZE, 1 << 20)
        self.scheduler = Scheduler(KVCacheManager(BlockPool(1)), StepBudget(1), 1)  # only for its load
        self.speculation_counts = SpeculationCounts()
        self._tokens = cycle(random.Random(0).choices(range(1000, VOCAB_SIZE), k=100_003))
        self._streams: dict[Hashable, _Stream] = {}
        self.num_waiting = 0
        self._step_s = step_s
        self._due = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._streams)

    def add(self, request: Request) -> None:
        if not self._streams:
            self._due = time.monotonic()
        for choice in (request, *request.forks):
            self._streams[choice.id] = _Stream(choice.params.max_tokens, Timings(time.time_ns()))

    def cancel(self, request_id: Hashable) -> None:
        self._streams.pop(request_id, None)

    def step(self) -> list[Output]:
        began_ns = time.time_ns()
        self._due += self._step_s
        time.sleep(max(0.0, self._due - time.monotonic()))
        outputs = []
        for request_id, stream in list(self._streams.items()):
            if not stream.timings.first_token_ns:
                stream.timings.scheduled_ns, stream.timings.first_token_ns = began_ns, time.time_ns()
            stream.num_left -= 1
            ending = None if stream.num_left else FinishReason.LENGTH
            outputs.append(Output(request_id, [next(self._tokens)], finish_reason=ending, timings=stream.timings))
            if ending:
                del self._streams[request_id]
        return outputs


async def serve(model: str, listen_address: str, step_s: float) -> None:
    engine = cast(Engine, ScriptedEngine(step_s))
    await serve_engine(engine, GrammarLibrary(model, VOCAB_SIZE), listen_address)


def main() -> None:
    model, listen_address, step_ms, *endpoint = sys.argv[1:]
    gc.freeze()  # as the real worker does
    with tracing.exporting("worker", endpoint[0] if endpoint else None):
        server.run(serve(model, listen_address, float(step_ms) / 1000))


if __name__ == "__main__":
    main()
