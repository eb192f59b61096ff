"""What one attention layer costs a token from 4K to 1M tokens of context, with MSA and with dense attention.

The layer is one KV group of MiniMax M3, which has four. Prints a table and writes a plot.

python -m benchmarks.cpu.msa_curve [--plot docs/img/msa_curve.svg] [--dtype float32] [--isa NAME] [--threads N]
"""

from dataclasses import dataclass
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure

from benchmarks.cpu.kernels import backend_parser
from benchmarks.cpu.workloads import M3_GROUP, Step, Work, random_cache
from benchmarks.harness.limits import Limits, measure_limits
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.specs import PAGE_SIZE, LayerCache

LENGTHS = [1 << power for power in range(12, 21)]
_PREFILL_QUERIES = 512
_DENSE_PAIRS = 1 << 25  # of query and key: past this, dense prefill is timed on fewer queries
_BUDGET_S = 0.5


@dataclass(frozen=True, slots=True)
class Cost:
    """Milliseconds per token."""

    measured: float
    limit: float

    def __str__(self) -> str:
        return f"{self.measured:.3g} | {self.limit / self.measured:.0%}"


def _cost(limits: Limits, queries: int, *parts: Work) -> Cost:
    measured = sum(part.seconds(_BUDGET_S) for part in parts)
    least = sum(limits.seconds(part.flop, part.bytes, part.pairs) for part in parts)
    return Cost(1e3 * measured / queries, 1e3 * least / queries)


def _measure(ops: CpuOps, limits: Limits, cache: LayerCache, length: int, queries: int) -> tuple[Cost, Cost]:
    """MSA's cost and dense attention's, for the last `queries` tokens."""
    sparse = Step(ops, M3_GROUP, length, queries, cache=cache)
    dense = Step(ops, M3_GROUP, length, min(queries, _DENSE_PAIRS // length), cache=cache)
    return (
        _cost(limits, queries, sparse.selection(), sparse.sparse_attention()),
        _cost(limits, dense.queries, dense.attention()),
    )


def _label(length: int) -> str:
    return f"{length >> 20}M" if length >= 1 << 20 else f"{length >> 10}K"


def _plot(curves: dict[str, list[tuple[Cost, Cost]]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (phase, costs) in zip(figure.subplots(1, 2, squeeze=False)[0], curves.items(), strict=True):
        for name, color, curve in zip(("MSA", "Dense"), ("C0", "C1"), zip(*costs, strict=True), strict=True):
            axes.loglog(LENGTHS, [cost.measured for cost in curve], ".-", color=color, label=name)
            axes.loglog(LENGTHS, [cost.limit for cost in curve], ":", color=color, label=f"{name} at the limit")
        axes.set_xticks(LENGTHS[::2], [_label(length) for length in LENGTHS[::2]])
        axes.minorticks_off()
        axes.set(title=phase, xlabel="Tokens of context", ylabel="ms a token")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(title, fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "farspan"}):
        figure.savefig(path)


def main() -> None:
    parser = backend_parser(__doc__)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[2] / "docs" / "img" / "msa_curve.svg")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ops = CpuOps(getattr(torch, options.dtype), options.isa, options.threads)
    limits = measure_limits(ops.dtype, options.isa, options.threads)
    title = f"One KV group of one M3 layer on {ops.name}, {options.dtype}: at most {limits}"
    cache = random_cache(ops, M3_GROUP, LENGTHS[-1] // PAGE_SIZE)

    print(f"{title}\n")
    print("| Phase | Context | MSA, ms a token | Share of its limit | Dense, ms a token | Share of its limit | Gain |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    curves: dict[str, list[tuple[Cost, Cost]]] = {"Prefill": [], "Decode": []}
    for (phase, costs), queries in zip(curves.items(), (_PREFILL_QUERIES, 1), strict=True):
        for length in LENGTHS:
            sparse, dense = _measure(ops, limits, cache, length, queries)
            costs.append((sparse, dense))
            gain = dense.measured / sparse.measured
            print(f"| {phase} | {_label(length)} | {sparse} | {dense} | {gain:.1f}x |", flush=True)
    _plot(curves, title, options.plot)


if __name__ == "__main__":
    main()
