"""What a reply repeats of its prompt, before each choice's output: the text, the token ids and their logprobs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from farspan.protos.v1.inference_pb2 import ChoiceDelta
from farspan.protos.v1.worker_pb2 import RequestLogprobs
from farspan.services.gateway.requests.logprobs import add_logprob, tokens_per_message, unpack

_CHARS_PER_DELTA = 1 << 18


@dataclass(eq=False, slots=True)
class PromptEcho:
    token_ids: memoryview
    text: str
    with_ids: bool
    token_bytes: list[bytes] | None  # None unless prompt logprobs were asked for
    num_scored: int = 0
    _scores: list[RequestLogprobs] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.token_bytes is None or self.num_scored == len(self.token_ids) - 1

    def add_scores(self, packed: RequestLogprobs) -> None:
        self._scores.append(RequestLogprobs.FromString(packed.SerializeToString()))  # or it keeps the whole step's
        self.num_scored += len(packed.logprobs)

    def deltas(self, index: int) -> Iterator[ChoiceDelta]:
        """Once it is complete."""
        if self.with_ids:
            yield ChoiceDelta(index=index, prompt_token_ids=self.token_ids)
        for start in range(0, len(self.text), _CHARS_PER_DELTA):
            yield ChoiceDelta(index=index, content=self.text[start : start + _CHARS_PER_DELTA])
        if self.token_bytes is None:
            return
        rows = chain([(0.0, (), ())], *map(unpack, self._scores))
        entries = zip(self.token_ids, rows, chain([0], *(it.ranks for it in self._scores)), strict=True)
        num_top = max((len(it.top_token_ids) // len(it.logprobs) for it in self._scores[:1]), default=0)
        while piece := list(islice(entries, tokens_per_message(num_top))):
            delta = ChoiceDelta(index=index)
            for token, row, rank in piece:
                add_logprob(delta.prompt_logprobs.add, token, row, self.token_bytes).rank = rank
            yield delta
