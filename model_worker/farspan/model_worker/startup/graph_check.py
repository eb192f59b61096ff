"""The self-check of CUDA graphs: with the real weights and ranks, each must give the bits of an eager step."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from farspan.common.errors import StartupError
from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.runner.cuda_graphs import batch_sizes
from farspan.model_worker.runner.dummy_run import SPARSE_FROM
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.runner.input_batch import StepBuilder
from farspan.model_worker.scheduling.sequence import Chunk, Sequence


@contextmanager
def checking_graphs(executor: Executor, num_pages: int, max_tokens: int, max_graph_tokens: int) -> Iterator[None]:
    """Runs a sequence eagerly and, after the body has captured the graphs, its last tokens again in each of them.

    Those begin at a block edge, where a recurrent state can resume.

    It writes to the cache's first pages, so no request may have any. Raises `StartupError`.
    """
    length = min(SPARSE_FROM, executor.max_model_len, num_pages * BLOCK_SIZE)
    token_ids = [place * place % executor.model.spec.vocab_size for place in range(length)]

    def logits(start: int, end: int, num_outputs: int) -> Tensor:
        return run_tokens(executor, token_ids[:end], start, num_outputs).view(torch.int32)

    sizes = [min(size, length) for size in batch_sizes(max_graph_tokens)]
    first = (length - sizes[-1]) // BLOCK_SIZE * BLOCK_SIZE
    for start in range(0, first, max_tokens):
        logits(start, min(start + max_tokens, first), 1)
    expected = logits(first, first + sizes[-1], sizes[-1])
    yield
    for size in sizes:
        count = size - (size > 2)  # with a row of padding
        if not torch.equal(logits(first, first + count, count), expected[:count]):
            raise StartupError(
                f"the self-check failed: the CUDA graph for {size} tokens does not give the logits of an eager step. "
                "Try --enforce-eager, and report the output of `farspan check`"
            )


def run_tokens(executor: Executor, token_ids: list[int], start: int, num_outputs: int) -> Tensor:
    """Run one step of a sequence that has the cache's first pages, from `start` on. Returns logits, on the host."""
    end, builder = len(token_ids), StepBuilder(blocks_for(executor.max_model_len))
    sequence = Sequence(array("i", token_ids), end, end + 1, b"", [])
    pages = list(range(blocks_for(end)))
    chunk = Chunk(sequence, 0, start, end, True, pages, 0, bounded_pages=pages)
    builder.add(chunk, start, token_ids[start:], num_outputs)
    logits = executor.run(builder.upload(executor.model.ops.device)).logits
    assert logits is not None
    return logits.cpu()
