"""What is known of a model before any weight is read, and the part of it that a rank holds."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from farspan.checkpoint.files import is_present, read_json, resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.kernels.interface import WeightSizes
from farspan.kernels.shapes import SamplerShape, Shape
from farspan.kernels.specs import PAGE_SIZE
from farspan.model_worker.config.speculative import OFF
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.sharding import Layout
from farspan.model_worker.loading.shapes import decoder_shapes
from farspan.model_worker.loading.sources import RandomWeights, SafetensorsWeights, WeightSource
from farspan.model_worker.loading.tensor_table import Table, mxfp8_names, tensor_table
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.multimodal.vision import TowerSpec, tower_shapes, tower_spec, tower_table
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.memory import Footprint


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    spec: ModelSpec  # the whole model's
    tower: TowerSpec | None
    speculation: Speculation | None

    def source(self, load_format: str, device: torch.device) -> WeightSource:
        others = tower_table(self.tower) if self.tower else {}
        if load_format == "dummy":
            return RandomWeights(self.spec, device, others)
        return SafetensorsWeights(self.folder, self.spec, others)


def open_checkpoint(
    config: WorkerConfig, *, weights: bool, speculation: Callable[[ModelSpec], Speculation] | None = None
) -> Checkpoint:
    """`speculation` overrides the config's."""
    folder = resolve_checkpoint(config.model, weights=weights, revision=config.revision)
    if not is_present(folder / "config.json"):
        raise StartupError(f"{folder} has no config.json")
    model_config = read_json(folder / "config.json")
    spec = model_spec(model_config)
    tower = None if config.language_model_only else tower_spec(folder, model_config, spec)
    if speculation is None and config.speculative_config is not None and config.speculative_config != OFF:
        speculation = partial(Speculation.from_flag, config.speculative_config)
    return Checkpoint(folder, model_config, spec, tower, speculation(spec) if speculation else None)


@dataclass(frozen=True, slots=True)
class Share:
    """One rank's part of a model. With a single rank it is all of it."""

    rank: int
    layout: Layout
    spec: ModelSpec
    tower: TowerSpec | None  # whole on the leader, and on no other rank
    speculation: Speculation | None  # likewise
    table: Table  # the tower's tensors too
    whole_table: Table
    mxfp8: frozenset[str]  # the tensors that are kept as MXFP8
    resident_share: float = 1.0  # of the sparse layers' keys and values

    def shapes(self) -> Iterator[Shape]:
        yield from decoder_shapes(self.spec, self.mxfp8)
        yield from tower_shapes(self.tower) if self.tower else ()
        yield from self.speculation.method.shapes() if self.speculation else ()
        if self.rank == 0:
            yield SamplerShape(self.whole_table[self.spec.names.embedding].shape[0])

    def footprint(self, sizes: WeightSizes, cache_value_bytes: int) -> Footprint:
        weights, working = sum(shape.weight_bytes(sizes) for shape in self.shapes()), 0
        if self.tower is not None:
            weights += self.tower.position_bytes
            working = self.tower.working_bytes(sizes.dtype.itemsize)
        cached_values = self.spec.cached_values_per_token
        if self.speculation is not None:
            cached_values += self.speculation.method.cached_values_per_token
        sparse = [layer.attention for layer in self.spec.layers if layer.attention.indexer]
        sparse_bytes = sum(2 * it.num_kv_heads * it.head_dim for it in sparse) * PAGE_SIZE * cache_value_bytes
        offloaded = math.ceil(sparse_bytes * (1 - self.resident_share))
        page_bytes = cached_values * PAGE_SIZE * cache_value_bytes - offloaded
        return Footprint(weights, page_bytes, self.spec.max_positions, working, offloaded)


def share_of(checkpoint: Checkpoint, config: WorkerConfig, rank: int = 0, scaled: Set[str] | None = None) -> Share:
    """Refuses a layout that does not divide the model.

    `scaled` names the tensors that are stored as MXFP8. Without it, they are taken to be those of M3's release.
    """
    size, quantize, whole = config.tensor_parallel_size, config.quantization == "mxfp8", checkpoint.spec
    Layout(size, config.enable_expert_parallel).check(whole, quantize or whole.stored_as_mxfp8)
    if config.kv_resident_share < 1 and not any(layer.attention.indexer for layer in whole.layers):
        raise StartupError(f"--kv-resident-share is for sparse attention, which {whole.architecture} does not have")
    layout = Layout(size, config.enable_expert_parallel and size > 1)
    spec, whole_table = layout.share(whole, rank), tensor_table(whole)
    if scaled is None:
        scaled = whole_table.keys() - {whole.names.embedding} if whole.stored_as_mxfp8 else set()
    tower, speculation = (checkpoint.tower, checkpoint.speculation) if rank == 0 else (None, None)
    own = tower_table(tower) if tower else {}
    mxfp8 = mxfp8_names(whole_table, quantize, scaled)
    return Share(
        rank,
        layout,
        spec,
        tower,
        speculation,
        tensor_table(spec) | own,
        whole_table | own,
        mxfp8,
        config.kv_resident_share,
    )
