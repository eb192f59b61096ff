"""A draft checkpoint: checked against its target from the headers, then loaded."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from farspan.checkpoint.files import check_revision, read_json, resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.kernels.interface import Ops
from farspan.kernels.shapes import AttentionShape, ExpertsShape, LinearShape, NormShape, Shape
from farspan.kernels.specs import Activation
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.loading.sources import open_weights, shard_paths
from farspan.model_worker.models.decoder import Attention, Mlp
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.eagle3.drafter import Eagle3Drafter
from farspan.model_worker.speculation.eagle3.model import DraftModel
from farspan.model_worker.speculation.eagle3.spec import EMBEDDING, HEAD, LAYER, OFFSETS, draft_spec

_UNUSED = ("t2d", OFFSETS, "verifier_norm.weight", "verifier_lm_head.weight")  # these serve training
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Eagle3:
    """Raises `StartupError` for a draft that is damaged or does not fit `target`."""

    def __init__(
        self, name: str, target: ModelSpec, taps: tuple[int, ...] | None = None, revision: str | None = None
    ) -> None:
        self._name = name
        self._target = target
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._model: DraftModel | None = None
        with self._blamed():
            check_revision(name, revision, '"revision"')
            folder = resolve_checkpoint(name, weights=True, revision=revision)
            if not (folder / "config.json").exists():
                raise StartupError("it has no config.json")
            self._config = read_json(folder / "config.json")
            self._spec = draft_spec(self._config, target, taps)
            self._check_tensors(folder)
        self.tapped_layers = self._spec.tapped_layers
        self.cached_values_per_token = self._spec.attention.cached_values_per_token

    def shapes(self) -> Iterator[Shape]:
        spec, tensors, hidden = self._spec, self._spec.tensor_shapes(), self._spec.hidden_size
        yield from (NormShape(*shape) for name, shape in tensors.items() if len(shape) == 1 and name != OFFSETS)
        yield from (LinearShape(spec.vocab_size, hidden, is_table=True), LinearShape(spec.draft_vocab_size, hidden))
        yield LinearShape(hidden, len(spec.tapped_layers) * spec.target_hidden_size)
        yield LinearShape(sum(spec.attention.projection_widths), 2 * hidden)
        yield AttentionShape(spec.attention, head_norms=False)
        yield LinearShape(hidden, spec.attention.num_heads * spec.attention.head_dim)
        yield ExpertsShape(1, hidden, spec.mlp_width, Activation())

    def load(self, ops: Ops, read_target: Callable[[str], Tensor]) -> None:
        with self._blamed():
            self._model = self._load(ops, read_target)

    def new_drafter(self, executor: Executor, sampler: Sampler, num_pages: int) -> Eagle3Drafter:
        assert self._model is not None
        return Eagle3Drafter(self._model, sampler, num_pages, executor.max_num_seqs, executor.max_model_len)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            raise StartupError(f"cannot use the draft {self._name}: {error}") from None

    def _check_tensors(self, folder: Path) -> None:
        spec, expected = self._spec, self._spec.tensor_shapes()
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
                        f"tensor {stored} has shape {list(shape)}; config.json, with {len(spec.tapped_layers)} taps of "
                        f"width {spec.target_hidden_size}, implies {list(expected[name])}"
                    )
                if name in expected and (dtype in _FLOAT_TYPES) == (name == OFFSETS):
                    raise StartupError(f"tensor {stored} cannot be {dtype}")
                self._places[name] = path, stored
        borrowed = {EMBEDDING, HEAD} if spec.hidden_size == self._target.hidden_size else set()
        if missing := [name for name in expected if name not in self._places and name not in borrowed]:
            raise StartupError(f"it lacks tensor {missing[0]}")

    def _load(self, ops: Ops, read_target: Callable[[str], Tensor]) -> DraftModel:
        spec, names = self._spec, self._target.names
        digest = xxhash.xxh3_128(json.dumps([self._config, spec.tapped_layers], sort_keys=True).encode())

        def read(name: str) -> Tensor:
            path, stored = self._places[name]
            tensor: Tensor = open_weights(path).get_tensor(stored)
            digest.update(tensor.view(torch.uint8).numpy().data)
            return tensor

        def matrix(name: str) -> Tensor:
            return read(f"{LAYER}{name}_proj.weight")

        def norm(name: str) -> Tensor:
            return read(f"{name}.weight").to(ops.device, torch.float32, copy=True)

        target_ids = self._target_ids(read(OFFSETS)) if spec.draft_vocab_size < spec.vocab_size else None
        if HEAD in self._places:
            head = read(HEAD)
        else:
            head = read_target(names.embedding if self._target.tied_embeddings else names.head)
            head = head if target_ids is None else head[target_ids]
        projection = ops.pack_linear(torch.cat([matrix(f"self_attn.{part}") for part in "qkv"]))
        mlp = ops.new_experts(1, spec.hidden_size, spec.mlp_width)
        ops.set_expert(mlp, 0, matrix("mlp.gate"), matrix("mlp.up"), matrix("mlp.down"))
        return DraftModel(
            ops=ops,
            spec=spec,
            rotary=Rotary(spec.rope, ops.device),
            embedding=ops.pack_linear(
                read(EMBEDDING) if EMBEDDING in self._places else read_target(names.embedding), ops.dtype
            ),
            tap_norms=tuple(norm(f"fc_norm.{tap}") for tap in range(len(spec.tapped_layers)) if spec.fc_norm),
            joint_norm=norm("input_norm") if spec.norm_before_fc else None,
            fc=ops.pack_linear(read("fc.weight")),
            embedding_norm=norm(f"{LAYER}input_layernorm"),
            state_norm=norm(f"{LAYER}hidden_norm"),
            attention=Attention(ops, spec.attention, projection, None, ops.pack_linear(matrix("self_attn.o"))),
            mlp_norm=norm(f"{LAYER}post_attention_layernorm"),
            mlp=Mlp(ops, mlp, Activation()),
            final_norm=norm("norm"),
            head=ops.pack_linear(head),
            target_ids=None if target_ids is None else target_ids.to(ops.device),
            identity=digest.hexdigest(),  # last, since the arguments above read tensors
        )

    def _target_ids(self, offsets: Tensor) -> Tensor:
        ids = torch.arange(len(offsets)) + offsets.long()
        if outside := ids[(ids < 0) | (ids >= self._spec.vocab_size)].tolist():
            raise StartupError(f"{OFFSETS} leads to token {outside[0]}; the model has {self._spec.vocab_size} tokens")
        return ids
