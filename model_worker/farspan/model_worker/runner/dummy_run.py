"""Dummy runs: made-up steps that compile the kernels and show how much memory a step takes.

Every block table names page 0 throughout, so a run at any position touches one page and bypasses the block pool.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from farspan.kernels.specs import cdiv
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.runner.cuda_graphs import batch_sizes
from farspan.model_worker.runner.model_runner import ModelRunner
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.sampling.params import MAX_TOP_LOGPROBS
from farspan.model_worker.scheduling.sequence import Chunk, Sequence

SPARSE_FROM = 2400  # a position far enough for sparse attention to choose among blocks

_STATELESS = SamplingParams(top_k=50, top_p=0.9, min_p=0.01, logit_bias={0: 1.0}, num_logprobs=MAX_TOP_LOGPROBS)
_EVERY_OPTION = replace(_STATELESS, presence_penalty=0.5)

Run = Callable[[], None]


def warm_up_runs(runner: ModelRunner, max_tokens: int, num_lookahead_tokens: int) -> list[Run]:
    """Calls that between them run every kernel. A GPU kernel's tile follows the row count, and is compiled apart."""
    each_size, max_num_seqs = runner.executor.model.ops.platform.compiles_each_size, runner.executor.max_num_seqs
    runs: list[Run] = [partial(runner.sampler.warm_up, max_num_seqs)]
    for count in batch_sizes(max_num_seqs) if each_size else [1]:
        runs.append(partial(_decodes, runner, count, max_tokens, num_lookahead_tokens))
    chunk_lens = [base << shift for shift in range(12) for base in (16, 24)] if each_size else [24]
    for chunk_len in {min(chunk_len, max_tokens) for chunk_len in chunk_lens}:
        runs.append(partial(_dummy_run, runner, [(SPARSE_FROM, chunk_len)], [SamplingParams(temperature=0)]))
    return runs


def profile_runs(runner: ModelRunner, max_tokens: int, max_graph_tokens: int, num_lookahead_tokens: int) -> list[Run]:
    """The steps whose memory is set aside: the largest, the one that graphs keep, and the one with most logits."""
    runs: list[Run] = [partial(_full_step, runner, size) for size in (max_tokens, max_graph_tokens) if size]
    if num_lookahead_tokens:
        runs.append(partial(_decodes, runner, runner.executor.max_num_seqs, max_tokens, num_lookahead_tokens))
    return runs


def _full_step(runner: ModelRunner, num_tokens: int) -> None:
    """Every row samples, and one is at full length, which sizes the workspaces."""
    count, max_model_len = runner.executor.max_num_seqs, runner.executor.max_model_len
    spans = [(SPARSE_FROM if row else max_model_len, (num_tokens + row) // count) for row in range(count)]
    _dummy_run(runner, spans, [_EVERY_OPTION] * count)


def _decodes(runner: ModelRunner, count: int, max_tokens: int, num_lookahead_tokens: int) -> None:
    """A decode step and, with speculation, a second that checks as many draft tokens as fit."""
    max_model_len = runner.executor.max_model_len
    lookahead = min(num_lookahead_tokens, cdiv(max_tokens - count, count), max_model_len - 2)
    position = min(SPARSE_FROM, max_model_len - 2 - lookahead)
    _dummy_run(runner, [(position, 1)] * count, [_EVERY_OPTION] * count)
    if lookahead:  # Requests without penalties sample all their rows at once, and one with them makes the sampler copy.
        _dummy_run(runner, [(position + 1, 1)] * count, [_EVERY_OPTION] + [_STATELESS] * (count - 1), lookahead)


def _dummy_run(
    runner: ModelRunner, spans: list[tuple[int, int]], params: list[SamplingParams], num_lookahead_tokens: int = 0
) -> None:
    """One step with a chunk for each (start, length), moved back where it would pass the end of the context."""
    vocab_size = runner.executor.model.spec.vocab_size
    chunks = []
    for row, (depth, chunk_len) in enumerate(spans):
        end = min(depth + chunk_len, runner.executor.max_model_len)
        start, pages = max(0, end - chunk_len), [0] * blocks_for(end + num_lookahead_tokens)
        token_ids = array("i", [0]) * start + array("i", ((row + it) % vocab_size for it in range(start, end)))
        sequence = Sequence(token_ids, end, end + 1, b"", [])
        chunks.append(Chunk(sequence, row, start, end, True, pages, 0, 0.0, num_lookahead_tokens, bounded_pages=pages))
    runner.launch(chunks, [runner.sampler.start(it, [0]) for it in params]).sampled.wait()
