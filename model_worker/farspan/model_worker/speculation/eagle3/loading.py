"""A draft checkpoint: checked against its target from the headers, then loaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import xxhash
from torch import Tensor

from farspan.checkpoint.files import check_revision, read_json, resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.model_worker.layers.base import Loader, TensorTable
from farspan.model_worker.layers.sharding import IndivisibleError, Shard
from farspan.model_worker.loading.shard_reader import ShardReader
from farspan.model_worker.loading.sources import open_weights, shard_paths
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.draft_model import DraftModel, LoadedTarget
from farspan.model_worker.speculation.eagle3.model import Eagle3Model
from farspan.model_worker.speculation.eagle3.spec import EMBEDDING, HEAD, LAYER, OFFSETS, check_not_dspark, draft_spec
from farspan.model_worker.speculation.model_drafter import ModelDrafter, SpeculativeExecutor

_UNUSED = ("t2d", OFFSETS, "verifier_norm.weight", "verifier_lm_head.weight")  # these serve training
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Eagle3:
    """The `Method` of an EAGLE3 checkpoint. Raises `StartupError` if that is damaged or does not fit `target`."""

    def __init__(
        self, name: str, target: CausalLM, aux_layers: tuple[int, ...] | None = None, revision: str | None = None
    ) -> None:
        self._name = name
        self._target = target
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        with self._naming_the_draft():
            check_revision(name, revision, '"revision"')
            check_not_dspark(read_json(resolve_checkpoint(name, weights=False, revision=revision) / "config.json"))
            folder = resolve_checkpoint(name, weights=True, revision=revision)
            if not (folder / "config.json").exists():
                raise StartupError("it has no config.json")
            self._config = read_json(folder / "config.json")
            self._spec = draft_spec(self._config, target.spec, aux_layers)
            self.aux_layers = self._spec.aux_layers
            self._check_tensors(folder)

    def tensors_in_target(self) -> TensorTable:
        return {}

    def build(self, shard: Shard) -> Eagle3Model | None:
        """A draft that the ranks do not divide is whole on the leader."""
        try:
            return Eagle3Model(
                self._spec, Shard(shard.rank, shard.size, context_parallel_size=shard.context_parallel_size)
            )
        except IndivisibleError:
            return Eagle3Model(self._spec) if shard.rank == 0 else None

    def load(self, model: DraftModel | None, target: LoadedTarget) -> None:
        if not isinstance(model, Eagle3Model):
            return
        spec, embedding, loader = self._spec, self._target.embedding, target.loader

        def read(name: str) -> Tensor:
            if name in self._places:
                return self._read_stored(name)
            borrowed = target.read_whole(embedding.name if name == EMBEDDING else embedding.head_name)
            return borrowed if name == EMBEDDING or target_ids is None else borrowed[target_ids]

        source, ops = SimpleNamespace(read=read, quantized={}), loader.ops
        with self._naming_the_draft(), ShardReader(source, model.tensors(), ops) as reader:
            target_ids = self._target_ids() if spec.draft_vocab_size < spec.vocab_size else None
            model.load(Loader(ops, reader.read, loader.collectives if model.shard.size > 1 else None))
        model.target_ids = None if target_ids is None else target_ids.to(ops.device)

    def identity(self) -> str:
        digest = xxhash.xxh3_128(json.dumps([self._config, self.aux_layers], sort_keys=True).encode())
        offsets = [OFFSETS] if self._spec.draft_vocab_size < self._spec.vocab_size else []
        for name in (*offsets, *Eagle3Model(self._spec).tensors()):
            if name in self._places:
                digest.update(self._read_stored(name).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def new_drafter(self, executor: SpeculativeExecutor, sampler: Sampler) -> ModelDrafter:
        return ModelDrafter(executor, sampler)

    def _read_stored(self, name: str) -> Tensor:
        path, stored = self._places[name]
        tensor: Tensor = open_weights(path).get_tensor(stored)
        return tensor

    @contextmanager
    def _naming_the_draft(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            raise StartupError(f"cannot use the draft {self._name}: {error}") from None

    def _check_tensors(self, folder: Path) -> None:
        spec, expected = self._spec, Eagle3Model(self._spec).tensor_shapes()
        if not any(folder.glob("*.safetensors")):
            raise StartupError("it has no safetensors file, and pickled weights are not read")
        for path in shard_paths(folder):
            file = open_weights(path)
            for stored in file.offset_keys():
                name = stored.removeprefix("model.").replace("midlayer.", LAYER)
                shape, dtype = tuple(file.get_slice(stored).get_shape()), file.get_slice(stored).get_dtype()
                if name not in expected and name not in _UNUSED and not name.endswith(".inv_freq"):
                    raise StartupError(f"config.json leaves no place for its tensor {stored!r}")
                if name in expected and shape != expected[name]:
                    raise StartupError(
                        f"tensor {stored} has shape {list(shape)}; config.json, with {len(spec.aux_layers)} aux "
                        f"hidden states of width {spec.target_hidden_size}, implies {list(expected[name])}"
                    )
                if name in expected and (dtype in _FLOAT_TYPES) == (name == OFFSETS):
                    raise StartupError(f"tensor {stored} cannot be {dtype}")
                self._places[name] = path, stored
        borrowed = {EMBEDDING, HEAD} if spec.hidden_size == self._target.spec.hidden_size else set()
        if missing := [name for name in expected if name not in self._places and name not in borrowed]:
            raise StartupError(f"it lacks tensor {missing[0]}")

    def _target_ids(self) -> Tensor:
        offsets = self._read_stored(OFFSETS)
        ids = torch.arange(len(offsets)) + offsets.long()
        if outside := ids[(ids < 0) | (ids >= self._spec.vocab_size)].tolist():
            raise StartupError(f"{OFFSETS} leads to token {outside[0]}; the model has {self._spec.vocab_size} tokens")
        return ids
