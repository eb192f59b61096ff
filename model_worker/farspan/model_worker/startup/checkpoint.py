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
from farspan.kernels.shapes import AllReduceShape, SamplerShape, Shape
from farspan.kernels.specs import PAGE_SIZE
from farspan.model_worker.config.speculative import OFF
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.base import TensorTable
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.loading.sources import RandomWeights, SafetensorsWeights, WeightSource
from farspan.model_worker.loading.tensor_table import mxfp8_names
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.multimodal.vision import TowerSpec, tower_shapes, tower_spec, tower_table
from farspan.model_worker.speculation.eagle3.model import DraftModel
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.memory import Footprint


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A checkpoint whose config has been read."""

    folder: Path
    config: dict[str, Any]
    model: CausalLM  # whole, and never loaded
    tower: TowerSpec | None
    speculation: Speculation | None

    def source(self, load_format: str, device: torch.device) -> WeightSource:
        others = tower_table(self.tower) if self.tower else {}
        if load_format == "dummy":
            return RandomWeights(self.model.tensors() | others, device)
        return SafetensorsWeights(self.folder, self.model, others)


def open_checkpoint(
    config: WorkerConfig, *, weights: bool, speculation: Callable[[CausalLM], Speculation] | None = None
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
    model = build_model(spec)
    return Checkpoint(folder, model_config, model, tower, speculation(model) if speculation else None)


@dataclass(frozen=True, slots=True)
class RankParts:
    """The parts of a checkpoint that one rank holds. With a single rank they are all of it."""

    shard: Shard
    model: CausalLM
    tower: TowerSpec | None  # whole on the leader, and on no other rank
    draft: DraftModel | None
    mxfp8: frozenset[str]  # the tensors that are kept as MXFP8
    resident_fraction: float  # of the sparse layers' keys and values

    def tensors(self) -> TensorTable:
        """The model's and the tower's."""
        return self.model.tensors() | (tower_table(self.tower) if self.tower else {})

    def shapes(self) -> Iterator[Shape]:
        yield from self.model.shapes(self.mxfp8)
        yield from self.draft.shapes() if self.draft else ()
        yield from tower_shapes(self.tower) if self.tower else ()
        if self.shard.size > 1:
            yield AllReduceShape(self.shard.size, self.model.spec.hidden_size)
        if self.shard.rank == 0:
            yield SamplerShape(self.model.spec.vocab_size)

    def footprint(self, sizes: WeightSizes, cache_value_bytes: int) -> Footprint:
        weights, working = sum(shape.weight_bytes(sizes) for shape in self.shapes()), 0
        if self.tower is not None:
            weights += self.tower.position_bytes
            working = self.tower.working_bytes(sizes.dtype.itemsize)
        caches = self.model.cache_specs() + (self.draft.cache_specs() if self.draft else [])
        value_bytes = PAGE_SIZE * cache_value_bytes
        sparse_bytes = sum(cache.sparse_values_per_token for cache in caches) * value_bytes
        offloaded = math.ceil(sparse_bytes * (1 - self.resident_fraction))
        page_bytes = sum(cache.values_per_token for cache in caches) * value_bytes - offloaded
        return Footprint(weights, page_bytes, self.model.spec.max_positions, working, offloaded)


def rank_parts(
    checkpoint: Checkpoint, config: WorkerConfig, rank: int = 0, scaled: Set[str] | None = None
) -> RankParts:
    """Refuses settings that do not divide the model.

    `scaled` names the tensors that are stored as MXFP8. Without it, they are taken to be those of M3's release.
    """
    whole, spec, quantize = checkpoint.model, checkpoint.model.spec, config.quantization == "mxfp8"
    shard = Shard(rank, config.tensor_parallel_size, config.enable_expert_parallel, quantize or spec.stored_as_mxfp8)
    model, table = build_model(spec, shard), whole.tensors()
    if config.kv_resident_share < 1 and not any(cache.sparse_values_per_token for cache in whole.cache_specs()):
        raise StartupError(f"--kv-resident-share is for sparse attention, which {spec.architecture} does not have")
    if scaled is None:
        scaled = table.keys() - {whole.embedding.name} if spec.stored_as_mxfp8 else set()
    tower = checkpoint.tower if rank == 0 else None
    draft = checkpoint.speculation.method.build(shard) if checkpoint.speculation else None
    return RankParts(shard, model, tower, draft, mxfp8_names(table, quantize, scaled), config.kv_resident_share)
