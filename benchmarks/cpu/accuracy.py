"""What each instruction set's BF16 arithmetic costs in accuracy: op by op, and over real models.

python -m benchmarks.cpu.accuracy [--isa NAME ...] [--model NAME ...]

An op's error is the root mean square of its distance from float64 on the same BF16 weights or cache, relative to that
of the result. `avx512-bf16-emulated` stands for all that round activations to BF16, GPUs included.

A model's figure is the mean KL(float32 || other) of the next-token distribution, over a few sections of Python's
reference manual. These models have too few heads to a group for attention in fixed point, so one row forces it.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.harness.divergence import SECTIONS, divergences, next_token_logprobs
from benchmarks.serving.granite import MODEL
from benchmarks.serving.m3_mini import TOKENIZER
from farspan.checkpoint.files import resolve_checkpoint
from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, TokenPlacement
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.startup.load_rank import check_rank, load_rank

_SPEC = AttentionSpec(16, 1, 128, 0, 128**-0.5)
_TOKENS = 8 * PAGE_SIZE


class _AlwaysFixedPoint(CpuOps):
    def attends_in_fixed_point(self, spec: AttentionSpec) -> bool:
        return True


def _distance(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def linear_error(ops: CpuOps, row_outliers: float = 1, weight_outliers: float = 1, deaf: bool = False) -> float:
    """One input in 256 is an outlier, and one weight. `deaf` weights shrink those inputs back to the others' size."""
    x, weight = torch.randn(64, 1024), torch.randn(256, 1024)
    x[:, ::256] *= row_outliers
    weight[:, ::256] /= row_outliers if deaf else 1
    weight = weight.where(torch.rand_like(weight) > 1 / 256, weight * weight_outliers).bfloat16()
    return _distance(ops.linear(x, ops.pack_linear(weight)), x.double() @ weight.double().T)


def attention_error(ops: CpuOps, sharpness: float = 1, key_outliers: float = 1, value_spread: float = 0) -> float:
    """Scores deviate by about `sharpness`, and the logarithms of the values' sizes by `value_spread`."""
    queries, (keys, values) = torch.randn(_TOKENS, 16, 128) * sharpness, torch.randn(2, _TOKENS, 128)
    keys[:, :2] *= key_outliers
    keys, values = keys.bfloat16(), (values * (torch.randn(_TOKENS, 1) * value_spread).exp()).bfloat16()
    pages, cache = torch.arange(_TOKENS // PAGE_SIZE, dtype=torch.int32), ops.new_cache(_SPEC, _TOKENS // PAGE_SIZE)
    placement = TokenPlacement(torch.arange(_TOKENS), torch.empty(_TOKENS, 0))
    ops.rope_and_cache(torch.cat([queries.flatten(1), keys, values], dim=1), _SPEC, None, placement, cache)
    batch = AttentionBatch(pages.new_tensor([0, 32]), pages.new_tensor([_TOKENS]), pages[None], 32, _TOKENS)
    scores = queries[-32:].double() @ keys.double().T * _SPEC.scale
    unseen = torch.arange(_TOKENS) > torch.arange(_TOKENS - 32, _TOKENS)[:, None, None]
    want = scores.masked_fill(unseen, -torch.inf).softmax(dim=2) @ values.double()
    return _distance(ops.attention(queries[-32:], _SPEC, batch, cache), want.flatten(1))


CASES: dict[str, Callable[[CpuOps], float]] = {
    "Linear": linear_error,
    "Linear, inputs with outliers of 1000x": partial(linear_error, row_outliers=1000),
    "The same, with weights that ignore them": partial(linear_error, row_outliers=1000, deaf=True),
    "Linear, weights with outliers of 50x": partial(linear_error, weight_outliers=50),
    "Attention, flat": partial(attention_error, sharpness=0.1),
    "Attention": attention_error,
    "Attention, sharp": partial(attention_error, sharpness=5),
    "Attention, keys with outliers of 30x": partial(attention_error, key_outliers=30),
    "Attention, values of many sizes": partial(attention_error, value_spread=2),
}


def report_ops(backends: dict[str, CpuOps]) -> None:
    print(f"| Error against float64 | {' | '.join(backends)} |\n|---|{'--:|' * len(backends)}")
    for name, case in CASES.items():
        errors = []
        for ops in backends.values():
            torch.manual_seed(0)
            errors.append(f"{case(ops):.1e}")
        print(f"| {name} | {' | '.join(errors)} |", flush=True)


def report_model(model: str, backends: dict[str, CpuOps], section_tokens: int) -> None:
    folder = resolve_checkpoint(model, weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [torch.tensor(tokenizer.encode(text).ids[:section_tokens]) for text in SECTIONS.values()]

    def predict(ops: CpuOps) -> Tensor:
        config = WorkerConfig(model, device="cpu", dtype=str(ops.dtype).removeprefix("torch."))
        decoder = load_rank(check_rank(config, ops, RankInfo(0, 1, 0, 1)), None).model
        return torch.cat([next_token_logprobs(decoder, text) for text in texts]).double().log_softmax(dim=1)

    exact = predict(CpuOps(torch.float32))
    print(f"\n| {model}, {len(exact):,} tokens | Mean KL, nats | Median KL | Same top token |\n|---|--:|--:|--:|")
    for name, ops in backends.items():
        other = predict(ops)
        divergence = divergences(exact, other)
        same = (exact.argmax(dim=1) == other.argmax(dim=1)).float().mean()
        print(f"| {name} | {divergence.mean():.2e} | {divergence.median():.2e} | {same:.1%} |", flush=True)


def main() -> None:
    available = available_instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isa", nargs="+", choices=available, default=[n for n in available if n != "portable"])
    parser.add_argument("--model", nargs="*", default=[TOKENIZER, MODEL])
    parser.add_argument("--section-tokens", type=int, default=256)
    args = parser.parse_args()
    backends = {name: CpuOps(torch.bfloat16, name) for name in args.isa}
    report_ops(backends)
    for name in [name for name, ops in backends.items() if ops.isa.bf16_product == "int16"]:
        backends[f"{name}, attention too"] = _AlwaysFixedPoint(torch.bfloat16, name)
    for model in args.model:
        report_model(model, backends, args.section_tokens)


if __name__ == "__main__":
    main()
