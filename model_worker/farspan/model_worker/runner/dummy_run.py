"""Dummy runs: made-up steps that compile the kernels and show how much memory a step takes.

Every block table names page 0 throughout, so a run at any position touches one page and bypasses the block pool.
"""

from array import array
from collections.abc import Callable, Iterator
from functools import partial

from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.runner.cuda_graphs import batch_sizes
from farspan.model_worker.runner.model_runner import ModelRunner
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.sampling.params import MAX_TOP_LOGPROBS
from farspan.model_worker.scheduling.sequence import Chunk, Sequence

_DEEP = 2400  # far enough for sparse attention to choose among blocks
_EVERY_OPTION = SamplingParams(
    top_k=50, top_p=0.9, min_p=0.01, presence_penalty=0.5, logit_bias={0: 1.0}, num_logprobs=MAX_TOP_LOGPROBS
)


def warm_up_runs(runner: ModelRunner, max_num_batched_tokens: int) -> Iterator[Callable[[], None]]:
    """Calls that between them run every kernel. A GPU kernel's tile follows the row count, and is compiled apart."""
    each_size = runner.executor.model.ops.platform.compiles_each_size
    yield partial(runner.sampler.warm_up, runner.executor.max_num_seqs)
    for count in batch_sizes(runner.executor.max_num_seqs) if each_size else [1]:
        yield partial(_dummy_run, runner, [(_DEEP, 1)] * count, _EVERY_OPTION)
    chunk_lens = [base << shift for shift in range(12) for base in (16, 24)] if each_size else [24]
    for chunk_len in {min(chunk_len, max_num_batched_tokens) for chunk_len in chunk_lens}:
        yield partial(_dummy_run, runner, [(_DEEP, chunk_len)], SamplingParams(temperature=0))


def profile_run(runner: ModelRunner, num_tokens: int) -> None:
    """The step that takes most memory: every row samples, and one is at full length, which sizes the workspaces."""
    count, max_model_len = runner.executor.max_num_seqs, runner.executor.max_model_len
    spans = [(_DEEP if row else max_model_len, (num_tokens + row) // count) for row in range(count)]
    _dummy_run(runner, spans, _EVERY_OPTION)


def _dummy_run(runner: ModelRunner, spans: list[tuple[int, int]], params: SamplingParams) -> None:
    """One step with a chunk for each (start, length), moved back where it would pass the end of the context."""
    vocab_size = runner.executor.model.spec.vocab_size
    chunks = []
    for row, (depth, chunk_len) in enumerate(spans):
        end = min(depth + chunk_len, runner.executor.max_model_len)
        start = max(0, end - chunk_len)
        token_ids = array("i", [0]) * start + array("i", ((row + it) % vocab_size for it in range(start, end)))
        sequence = Sequence(token_ids, end, end + 1, b"", [])
        chunks.append(Chunk(sequence, row, start, end, True, [0] * blocks_for(end), 0))
    runner.launch(chunks, [runner.sampler.start(params, [0]) for _ in chunks]).sampled.wait()
