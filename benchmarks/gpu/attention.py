"""One layer of M3's attention at a million tokens, against torch's fused dense attention."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.sizes import sized
from benchmarks.gpu.timing import Ceilings, Result, elapsed_s, random, replayed_s
from farspan.kernels.backend import load_backend
from farspan.kernels.interface import Ops
from farspan.kernels.specs import FP8, PAGE_SIZE, AttentionBatch, AttentionSpec, IndexerSpec

CONTEXT, DENSE_PROMPT, CHUNK = sized((2**20, 2**16, 8192), (256, 128, 128))
HEADS, KV_HEADS, DIM = sized((64, 4, 128), (2, 1, 64))
SPEC = AttentionSpec(HEADS, KV_HEADS, DIM, 64, DIM**-0.5, IndexerSpec(DIM, 16))
STREAMS = sized(8, 2)
_TORCH_KERNELS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)


class LongSequences:
    """Several full-length sequences of random keys on shuffled pages. Their selections have no locality."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        num_pages = STREAMS * CONTEXT // PAGE_SIZE
        self.cache = ops.new_cache(SPEC, num_pages)
        for pages in (self.cache.keys, self.cache.values, self.cache.index_keys):
            assert pages is not None
            for part in pages.chunk(STREAMS):
                part.copy_(random(*part.shape))
        self.tables = torch.randperm(num_pages, dtype=torch.int32, device=ops.device).view(STREAMS, -1)
        self.queries, self.index_queries = random(CHUNK, HEADS, DIM), random(CHUNK, KV_HEADS, DIM)

    def batch(self, streams: slice, query_len: int, length: int = CONTEXT) -> AttentionBatch:
        tables = self.tables[streams]
        starts = torch.arange(len(tables) + 1, dtype=torch.int32, device=tables.device) * query_len
        return AttentionBatch(starts, tables.new_full((len(tables),), length), tables, query_len, length)

    def each_alone(self, length: int = CONTEXT) -> list[AttentionBatch]:
        return [self.batch(slice(stream, stream + 1), 1, length) for stream in range(STREAMS)]

    def select(self, batch: AttentionBatch) -> Tensor:
        return self.ops.select_blocks(self.index_queries[: _rows(batch)], SPEC, batch, self.cache)

    def sparse(self, batch: AttentionBatch) -> Tensor:
        return self.ops.sparse_attention(self.queries[: _rows(batch)], self.select(batch), SPEC, batch, self.cache)

    def dense(self, batch: AttentionBatch) -> Tensor:
        return self.ops.attention(self.queries[: _rows(batch)], SPEC, batch, self.cache)


def _rows(batch: AttentionBatch) -> int:
    return len(batch.seq_lens) * batch.max_query_len


def _torch_attention(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _fastest_torch(forms: list[Tensor], k: Tensor, v: Tensor, causal: bool) -> tuple[float, SDPBackend]:
    """The best of torch's fused kernels over the query layouts in `forms`, skipping what torch cannot run."""
    timings = []
    for kernel in _TORCH_KERNELS:
        for q in forms:
            call = partial(_torch_attention, kernel, q, k, v, causal)
            try:
                with warnings.catch_warnings(action="ignore"):
                    call()
            except RuntimeError:
                continue
            timings.append((replayed_s([call] * 2), kernel))
    return min(timings, key=lambda timing: timing[0])


def decode(sequences: LongSequences, ceilings: Ceilings) -> Iterator[Result]:
    alone, together = sequences.each_alone(), [sequences.batch(slice(None), 1)] * 2
    for batches, streams in ((alone, 1), (together, STREAMS)):
        name = f"decode at 1M, batch {streams}"
        select_s = replayed_s([partial(sequences.select, batch) for batch in batches])
        rate = streams * CONTEXT * DIM * 2 / select_s
        detail = f"{select_s * 1e6:.0f} us with top-k, {rate / 1e12:.2f} TB/s"
        yield Result(f"Index scan, {name}", detail, 100 * rate / ceilings.bytes_per_s, "%", 80)

        k, v = (
            pages.view(STREAMS, KV_HEADS, CONTEXT, DIM)[:streams]
            for pages in (sequences.cache.keys, sequences.cache.values)
        )
        q = sequences.queries[:streams]
        torch_s, kernel = _fastest_torch([q[:, :, None], q.unflatten(1, (KV_HEADS, -1))], k, v, causal=False)
        for label, op, target in (("MSA", sequences.sparse, 7.6), ("Dense", sequences.dense, None)):
            ours_s = replayed_s([partial(op, batch) for batch in batches])
            detail = f"{ours_s * 1e6:.0f} us, torch {kernel.name} {torch_s * 1e6:.0f} us"
            yield Result(f"{label} {name}", detail, torch_s / ours_s, "x", target)


def prefill(sequences: LongSequences) -> Iterator[Result]:
    """Whole prompts, ours in chunks. Torch runs one of the four KV groups, which cost the same, and is charged four."""

    def one_group(length: int) -> list[Tensor]:
        return [random(1, heads, length, DIM) for heads in (HEADS // KV_HEADS, 1, 1)]

    def chunks(length: int) -> list[AttentionBatch]:
        return [sequences.batch(slice(1), CHUNK, end) for end in range(CHUNK, length + 1, CHUNK)]

    q, k, v = one_group(DENSE_PROMPT)
    group_s, kernel = _fastest_torch([q], k, v, causal=True)
    ours_s = replayed_s([partial(sequences.dense, batch) for batch in chunks(DENSE_PROMPT)]) * DENSE_PROMPT / CHUNK
    detail = f"{ours_s * 1e3:.0f} ms, torch {kernel.name} {KV_HEADS * group_s * 1e3:.0f} ms"
    yield Result("Dense prefill of 64K", detail, KV_HEADS * group_s / ours_s, "x", 1.0)

    batches = chunks(CONTEXT)
    sequences.sparse(batches[-1])
    ours_s = elapsed_s(lambda: sum(len(sequences.sparse(batch)) for batch in batches))
    q, k, v = one_group(CONTEXT)
    halves = q.chunk(2, dim=1)  # a whole group has 2^31 values, one more than 32-bit offsets reach
    torch_s = KV_HEADS * elapsed_s(lambda: [_torch_attention(kernel, half, k, v, causal=True) for half in halves])
    yield Result("MSA prefill of 1M", f"{ours_s:.2f} s, torch {kernel.name} {torch_s:.1f} s", torch_s / ours_s, "x", 14)


def fp8_cache(plain: LongSequences) -> Iterator[Result]:
    small = LongSequences(load_backend(plain.ops.device, plain.ops.dtype, FP8))
    for where, length, target in (("128K", CONTEXT // 8, 1.0), ("1M", CONTEXT, None)):
        steps = {
            "decode": plain.each_alone(length),
            "prefill chunk": [plain.batch(slice(1), min(CHUNK, length), length)],
        }
        for label, op, step in (
            ("MSA", LongSequences.sparse, "decode"),
            ("dense", LongSequences.dense, "decode"),
            ("MSA", LongSequences.sparse, "prefill chunk"),
        ):
            plain_s, small_s = (
                replayed_s([partial(op, cache, batch) for batch in steps[step]]) for cache in (plain, small)
            )
            detail = f"{small_s * 1e6:.0f} us, our BF16 {plain_s * 1e6:.0f} us"
            yield Result(f"fp8 cache, {label} {step} at {where}", detail, plain_s / small_s, "x", target)


def measure(ops: Ops, ceilings: Ceilings) -> Iterator[Result]:
    sequences = LongSequences(ops)
    yield from decode(sequences, ceilings)
    yield from prefill(sequences)
    yield from fp8_cache(sequences)
