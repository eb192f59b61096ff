"""The least time in which this machine could serve a BF16 model, against which a server's figures are shares.

Each op takes the longer of two times: its products at the measured peak of the instructions that it uses, and its
weights or cache at the measured bandwidth. Nothing else takes any time, and a prompt is one step. Only work that
Farspan does is counted: past its first projection, the last layer runs for the outputs alone. Tokens are taken to
choose their experts evenly and independently.
"""

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness.limits import Limits, measure_limits
from farspan.checkpoint.files import resolve_checkpoint
from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.gemm.description import Gemm
from farspan.kernels.cpu.gemm.select import exact_gemm
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec
from farspan.model_worker.layers.moe import MoeSpec
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.models.spec import MlpSpec, ModelSpec

_VALUE_BYTES = 2


@dataclass(frozen=True, slots=True)
class Bound:
    spec: ModelSpec
    ops: CpuOps
    limits: Limits

    def prefill_s(self, tokens: int, streams: int = 1) -> float:
        return self._step_s(range(tokens), streams)

    def decode_s(self, depth: int, steps: int, streams: int = 1) -> float:
        return sum(self._step_s(range(position, position + 1), streams) for position in range(depth, depth + steps))

    def _step_s(self, positions: range, streams: int) -> float:
        spec, hidden = self.spec, self.spec.hidden_size
        head_in_pairs = in_pairs(exact_gemm(self.ops.isa, self.ops.dtype)) or not spec.tied_embeddings
        seconds = self._product_s(streams, hidden * spec.vocab_size, pairs=head_in_pairs)
        for number, layer in enumerate(spec.layers, start=1):
            attention, queries = layer.attention, positions[-1:] if number == len(spec.layers) else positions
            seconds += self._product_s(streams * len(positions), hidden * sum(attention.projection_widths))
            seconds += streams * self._attention_s(attention, queries)
            seconds += self._product_s(streams * len(queries), attention.num_heads * attention.head_dim * hidden)
            seconds += self._mlp_s(layer.mlp, streams * len(queries))
        return seconds

    def _product_s(self, rows: int, weights: int, matrices: float = 1, pairs: bool = True) -> float:
        return self.limits.seconds(2 * rows * weights, matrices * weights * _VALUE_BYTES, pairs)

    def _mlp_s(self, mlp: MlpSpec | MoeSpec, tokens: int) -> float:
        hidden = self.spec.hidden_size
        if isinstance(mlp, MlpSpec):
            return self._product_s(tokens, 3 * hidden * mlp.width)
        top_k, shared, routed = mlp.routing.top_k, mlp.routing.num_shared, mlp.num_routed
        chosen = routed * (1 - (1 - top_k / routed) ** tokens) + shared
        router_s = self.limits.seconds(2 * tokens * hidden * routed, 4 * hidden * routed)
        return router_s + self._product_s(tokens * (top_k + shared), 3 * hidden * mlp.width, chosen)

    def _attention_s(self, spec: AttentionSpec, positions: range) -> float:
        seen, seconds = [position + 1 for position in positions], 0.0
        if (indexer := spec.indexer) is not None:
            unscored = indexer.local_blocks + indexer.initial_blocks
            blocks = [position // PAGE_SIZE + 1 for position in positions]
            scored = [(count - unscored) * PAGE_SIZE * indexer.head_dim for count in blocks if count > indexer.top_k]
            flop, size = 2 * spec.num_kv_heads * sum(scored), max(scored, default=0) * _VALUE_BYTES
            seconds = self.limits.seconds(flop, size, in_pairs(self.ops.index_format(spec).keys))
            seen = [min(at, (indexer.top_k - 1) * PAGE_SIZE + at % PAGE_SIZE) + 1 for at in positions]
        flop, size = 4 * spec.num_heads * spec.head_dim * sum(seen), 2 * spec.num_kv_heads * spec.head_dim * max(seen)
        return seconds + self.limits.seconds(flop, size * _VALUE_BYTES, in_pairs(self.ops.page_format(spec).keys))


def in_pairs(gemm: Gemm) -> bool:
    """Whether it multiplies 16-bit values."""
    return gemm.rows.value_bytes == 2


def model_folder(model: str) -> Path:
    return resolve_checkpoint(model, weights=False)


def measure_bound(model: str, isa: str) -> Bound:
    spec = model_spec(json.loads((model_folder(model) / "config.json").read_text()))
    return Bound(spec, CpuOps(torch.bfloat16, isa), measure_limits(torch.bfloat16, isa))


def add_farspan_arguments(parser: argparse.ArgumentParser) -> None:
    available = available_instruction_sets()
    parser.add_argument(
        "--isa", nargs="+", choices=available, default=available[:1], help="a row for each; the first meets the peers"
    )
    parser.add_argument(
        "--farspan-flags", default="", metavar="FLAGS", help="they may change the work, so no shares are printed"
    )


def farspan_flags(args: argparse.Namespace, isa: str) -> list[str]:
    return ["--device=cpu", f"--cpu-instruction-set={isa}", *shlex.split(args.farspan_flags)]


def shares_row(bound: Bound, rates: Sequence[float], most: Sequence[float]) -> str:
    shares = " | ".join(f"{rate / limit:.0%}" for rate, limit in zip(rates, most, strict=True))
    return f"| Percent of the limit ({bound.limits}) | {shares} |"
