"""What is known of a model before any weight is read, and the part of it that a rank holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from farspan.checkpoint.files import check_not_gguf, is_present, read_json, resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.kernels.interface import WeightSizes
from farspan.kernels.platforms import Platform
from farspan.kernels.shapes import FLOAT32_BYTES, AllReduceShape, SamplerShape, Shape
from farspan.kernels.specs import PAGE_SIZE, cdiv
from farspan.kv_store.cache_spec import CacheSpec, pool_stride
from farspan.model_worker.config.overrides import overridden, parse_overrides
from farspan.model_worker.config.speculative import OFF
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.base import Formats, TensorTable
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.loading.quantization.configs import read_quantization
from farspan.model_worker.loading.quantization.kept import KeptFormats, declared_formats
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.loading.sources import RandomWeights, SafetensorsWeights, WeightSource, has_weights
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.multimodal.vision import TowerSpec, tower_shapes, tower_spec, tower_table
from farspan.model_worker.speculation.draft_model import DraftModel
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.bounded_memory import BoundedFootprint
from farspan.model_worker.startup.memory import Footprint, step_limits


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A checkpoint whose config has been read."""

    folder: Path
    config: dict[str, Any]  # with --hf-overrides applied
    model: CausalLM  # whole, and never loaded
    tower: TowerSpec | None
    speculation: Speculation | None
    quantization: QuantizationConfig | None
    declared_formats: Formats

    @property
    def draft_tensors(self) -> TensorTable:
        """Those that the draft reads from this checkpoint."""
        return self.speculation.method.tensors_in_target() if self.speculation else {}

    def source(self, load_format: str, device: torch.device) -> WeightSource:
        others = tower_table(self.tower) if self.tower else self.draft_tensors
        if load_format == "dummy":
            return RandomWeights(self.model.tensors() | others, device, self.declared_formats)
        return SafetensorsWeights(self.folder, self.model, self.quantization, others)

    def known_formats(self, load_format: str) -> Formats:
        """Those in the files' headers if the weights are at hand, and otherwise those that the config declares."""
        if self.quantization is None or not has_weights(self.folder):
            return self.declared_formats
        return self.source(load_format, torch.device("cpu")).formats


def open_checkpoint(
    config: WorkerConfig, *, weights: bool, speculation: Callable[[CausalLM], Speculation] | None = None
) -> Checkpoint:
    """Weights are downloaded only once the config is accepted. `speculation` overrides the config's."""
    check_not_gguf(config.model)
    checkpoint = _read_checkpoint(
        resolve_checkpoint(config.model, weights=False, revision=config.revision), config, speculation
    )
    folder = resolve_checkpoint(config.model, weights=True, revision=config.revision) if weights else checkpoint.folder
    # It is another if the hub no longer has the weights of the commit whose config was cached.
    return checkpoint if folder == checkpoint.folder else _read_checkpoint(folder, config, speculation)


def _read_checkpoint(
    folder: Path, config: WorkerConfig, speculation: Callable[[CausalLM], Speculation] | None
) -> Checkpoint:
    if not is_present(folder / "config.json"):
        raise StartupError(f"{folder} has no config.json")
    overrides = parse_overrides(config.hf_overrides)
    model_config = overridden(read_json(folder / "config.json"), overrides)
    spec, quantization = model_spec(model_config, overrides), read_quantization(folder, model_config)
    tower = None if config.language_model_only else tower_spec(folder, model_config, spec)
    if speculation is None and config.speculative_config is not None and config.speculative_config != OFF:
        speculation = partial(Speculation.from_flag, config.speculative_config)
    model = build_model(spec)
    drafting, formats = speculation(model) if speculation else None, declared_formats(model, quantization)
    return Checkpoint(folder, model_config, model, tower, drafting, quantization, formats)


@dataclass(frozen=True, slots=True)
class RankParts:
    """The parts of a checkpoint that one rank holds. With a single rank they are all of it."""

    shard: Shard
    model: CausalLM
    tower: TowerSpec | None  # whole on the leader, and on no other rank
    draft: DraftModel | None
    kept: KeptFormats
    config: WorkerConfig
    max_drafts: int  # of a sequence in a step

    def tensors(self) -> TensorTable:
        """The model's and the tower's."""
        return self.model.tensors() | (tower_table(self.tower) if self.tower else {})

    def shapes(self) -> Iterator[Shape]:
        yield from self.model.shapes(self.kept.formats)
        yield from self.draft.shapes() if self.draft else ()
        yield from tower_shapes(self.tower) if self.tower else ()
        if self.shard.size > 1:
            yield AllReduceShape(self.shard.size, self.model.spec.hidden_size)
        if self.shard.rank == 0:
            yield SamplerShape(self.model.spec.vocab_size)

    def footprint(self, sizes: WeightSizes, cache_value_bytes: int, platform: Platform) -> Footprint:
        weights, working = sum(shape.weight_bytes(sizes) for shape in self.shapes()), 0
        if self.tower is not None:
            weights += self.tower.position_bytes
            working = self.tower.working_bytes(sizes.dtype.itemsize)
        specs = self.model.cache_specs() + (self.draft.cache_specs() if self.draft else [])
        caches = [spec for spec in specs if isinstance(spec, CacheSpec)]
        value_bytes = PAGE_SIZE * cache_value_bytes
        sparse_bytes = sum(cache.sparse_values_per_token for cache in caches) * value_bytes
        offloaded = math.ceil(sparse_bytes * (1 - self.config.kv_resident_share))
        page_bytes = sum(cdiv(cache.values_per_token * value_bytes, cache.stride) for cache in caches) - offloaded
        bounded = None
        if spec := self.model.bounded_spec:
            activation_bytes = sizes.dtype.itemsize if platform.has_own_memory else FLOAT32_BYTES
            size = spec.values_per_token * value_bytes + spec.state_bytes
            size += spec.values_per_draft * self.max_drafts * activation_bytes
            bounded = BoundedFootprint(spec, size, *step_limits(self.config, platform))
        return Footprint(
            weights, page_bytes, self.model.spec.max_positions, working, offloaded, bounded, pool_stride(specs)
        )


def rank_parts(checkpoint: Checkpoint, config: WorkerConfig, rank: int = 0, stored: Formats | None = None) -> RankParts:
    """Refuses settings that do not divide the model.

    `stored` has the formats that the files were found to have. Without it, they are those that the config declares.
    """
    whole, spec = checkpoint.model, checkpoint.model.spec
    method = checkpoint.quantization.method if checkpoint.quantization else None
    kept = KeptFormats.choose(
        whole, checkpoint.declared_formats if stored is None else stored, method, config.quantization
    )
    shard = Shard(
        rank,
        config.tensor_parallel_size,
        config.enable_expert_parallel,
        kept.alignment,
        config.decode_context_parallel_size,
    )
    model = build_model(spec, shard)
    kept.fit(model.tensors())
    is_sparse = any(isinstance(it, CacheSpec) and it.sparse_values_per_token for it in whole.cache_specs())
    if config.kv_resident_share < 1 and not is_sparse:
        raise StartupError(f"--kv-resident-share is for sparse attention, which {spec.architecture} does not have")
    tower = checkpoint.tower if rank == 0 else None
    draft = checkpoint.speculation.method.build(shard) if checkpoint.speculation else None
    max_drafts = checkpoint.speculation.config.num_speculative_tokens if checkpoint.speculation else 0
    return RankParts(shard, model, tower, draft, kept, config, max_drafts)
