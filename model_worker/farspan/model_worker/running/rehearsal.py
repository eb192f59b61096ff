"""Made-up steps, which compile the kernels and show how much memory a step takes.

Every block table names page 0 throughout, so a rehearsal at any depth touches one page and bypasses the block pool.
"""

from array import array

from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.running.runner import Runner
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.sampling.params import MAX_TOP_LOGPROBS
from farspan.model_worker.scheduling.sequence import Chunk, Sequence

_DEEP = 2400  # far enough for sparse attention to choose among blocks
_EVERY_OPTION = SamplingParams(
    top_k=50, top_p=0.9, min_p=0.01, presence_penalty=0.5, logit_bias={0: 1.0}, num_logprobs=MAX_TOP_LOGPROBS
)


def warm_up(runner: Runner, chunk_lens: list[int]) -> None:
    """Decode and prefill each of `chunk_lens`, at the start of a sequence and deep in one."""
    for depth, params in ((0, SamplingParams(temperature=0)), (_DEEP, _EVERY_OPTION)):
        for chunk_len in (1, *chunk_lens):
            _rehearse(runner, [chunk_len], depth, params)


def rehearse_largest_step(runner: Runner, max_num_batched_tokens: int) -> None:
    """The most tokens and the most draws at once."""
    count = runner.max_num_seqs
    chunk_lens = [(max_num_batched_tokens + row) // count for row in range(count)]
    _rehearse(runner, chunk_lens, _DEEP, _EVERY_OPTION)


def _rehearse(runner: Runner, chunk_lens: list[int], depth: int, params: SamplingParams) -> None:
    vocab_size = runner.decoder.spec.vocab_size
    chunks = []
    for row, chunk_len in enumerate(chunk_lens):
        end = min(depth + chunk_len, runner.max_model_len)
        token_ids = array("i", ((row + position) % vocab_size for position in range(end)))
        sequence = Sequence(token_ids, end, end + 1, b"", [])
        chunks.append(Chunk(sequence, row, max(0, end - chunk_len), end, True, [0] * blocks_for(end), 0))
    runner.launch(chunks, [runner.sampler.start(params, [0]) for _ in chunks]).draws.wait()
