"""The vision towers on the CPU: SmolVLM's beside transformers, and the cost of M3's as an image grows.

python -m benchmarks.cpu.vision_tower [--only smolvlm|m3]

SmolVLM: both sides turn the same random tiles into embeddings, taking turns, on all cores. transformers runs in float32
on a batch of four. The figure is the median time a tile. `benchmarks.serving.media` times the whole first token.

M3: one layer at the published sizes, with random weights.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from farspan.checkpoint.files import read_json, resolve_checkpoint
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.interface.vision import Affine, Gelu
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.multimodal.vision import load_tower, tower_spec

SMOLVLM, TILES, TURNS = "HuggingFaceTB/SmolVLM-256M-Instruct", 4, 3
M3_HIDDEN, M3_HEADS, M3_PATCHES = 1280, 16, (256, 2304, 9216, 20_736)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare_smolvlm(ops: CpuOps) -> None:
    import transformers

    folder = resolve_checkpoint(SMOLVLM, weights=True)
    config = read_json(folder / "config.json")
    spec = tower_spec(folder, config, model_spec(config))
    assert spec is not None
    tower = load_tower(spec, ops, safe_open(folder / "model.safetensors", "pt").get_tensor)
    peer: Any = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).model
    tiles = np.random.default_rng(0).integers(256, size=(TILES, 1, 512, 512, 3), dtype=np.uint8)
    normalized = (torch.tensor(tiles[:, 0]) / 127.5 - 1).permute(0, 3, 1, 2).contiguous()

    @torch.inference_mode()
    def theirs(count: int = TILES) -> None:
        peer.connector(peer.vision_model(normalized[:count]).last_hidden_state)

    tower.warm_up()
    theirs(1)
    turns = [(seconds(lambda: [tower.forward(tile) for tile in tiles]), seconds(theirs)) for _ in range(TURNS)]
    ours, others = (statistics.median(times) / TILES for times in zip(*turns, strict=True))
    print(f"SmolVLM, a tile: Farspan {ours:.2f} s, transformers {others:.2f} s: {others / ours:.2f}x (target 1.3x)")


def measure_m3(ops: CpuOps) -> None:
    vision, hidden = ops.vision, M3_HIDDEN
    up, down = (
        Affine(ops.pack_linear(torch.randn(columns, depth) * depth**-0.5), torch.zeros(columns))
        for columns, depth in ((4 * hidden, hidden), (hidden, 4 * hidden))
    )

    def mlp(x: torch.Tensor) -> None:
        vision.affine(vision.affine(x, up, Gelu.ERF), down)

    for patches in M3_PATCHES:
        attend = partial(vision.attention, torch.randn(patches, 3 * hidden), M3_HEADS, torch.rand(patches, 78))
        cases: dict[str, tuple[Callable[[], object], int]] = {
            "MLP": (partial(mlp, torch.randn(patches, hidden)), 16 * patches * hidden**2),
            "attention": (attend, 4 * patches**2 * hidden),
        }
        figures = []
        for name, (function, flops) in cases.items():
            best = min(seconds(function) for _ in range(5 if flops < 1e11 else 1))
            figures.append(f"{name} {best:.3f} s, {flops / best / 1e9:.0f} GFLOP/s")
        print(f"M3, one layer, {patches:,} patches: {'; '.join(figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["smolvlm", "m3"])
    only, ops = parser.parse_args().only, CpuOps(torch.bfloat16)
    print(ops.name)
    if only != "m3":
        compare_smolvlm(ops)
    if only != "smolvlm":
        measure_m3(ops)


if __name__ == "__main__":
    main()
