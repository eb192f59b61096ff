"""How a model is divided. A rank's share is a narrower model, with fewer heads and thinner MLPs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from farspan.common.errors import StartupError
from farspan.kernels.formats.mxfp8 import BLOCK
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec


@dataclass(frozen=True, slots=True)
class Layout:
    size: int = 1
    expert_parallel: bool = False  # a rank holds some experts whole, in place of a slice of each

    def check(self, spec: ModelSpec, mxfp8: bool) -> None:
        """Refuse a layout that does not divide the model, naming the sizes that do."""
        if self.expert_parallel and not any(isinstance(layer.mlp, MoeSpec) for layer in spec.layers):
            raise StartupError(f"--enable-expert-parallel needs experts, and this {spec.architecture} model has none")
        if obstacle := next(self._obstacles(spec, mxfp8), None):
            sizes = ", ".join(map(str, sizes_that_divide(spec, self.expert_parallel, mxfp8)))
            mode = " with --enable-expert-parallel" if self.expert_parallel else ""
            raise StartupError(f"--tensor-parallel-size {self.size} {obstacle}; the sizes that work{mode} are {sizes}")

    def share(self, spec: ModelSpec, rank: int) -> ModelSpec:
        """Every rank has as many rows of the vocabulary, so the last ranks' may reach past its end."""
        if self.size == 1:
            return spec
        layers = tuple(self._layer_share(layer, rank) for layer in spec.layers)
        return replace(spec, vocab_size=-(-spec.vocab_size // self.size), layers=layers)

    def _layer_share(self, layer: LayerSpec, rank: int) -> LayerSpec:
        whole, mlp = layer.attention, layer.mlp
        num_kv_heads = max(1, whole.num_kv_heads // self.size)
        attention = replace(whole, num_heads=whole.num_heads // self.size, num_kv_heads=num_kv_heads)
        if isinstance(mlp, MlpSpec):
            return LayerSpec(attention, MlpSpec(mlp.width // self.size))
        mlp = replace(mlp, shared_width=mlp.shared_width // self.size)
        if not self.expert_parallel:
            return LayerSpec(attention, replace(mlp, width=mlp.width // self.size))
        count, routing = mlp.num_routed // self.size, replace(mlp.routing, num_shared=0)
        return LayerSpec(attention, replace(mlp, routing=routing, held=range(rank * count, (rank + 1) * count)))

    def _obstacles(self, spec: ModelSpec, mxfp8: bool) -> Iterator[str]:
        for layer in dict.fromkeys(spec.layers):
            attention, mlp = layer.attention, layer.mlp
            if attention.num_heads % self.size:
                yield f"does not divide the {attention.num_heads} attention heads"
            if attention.num_kv_heads % self.size and self.size % attention.num_kv_heads:
                yield f"is neither a divisor nor a multiple of the {attention.num_kv_heads} KV heads"
            widths = {"attention's": attention.num_heads * attention.head_dim}
            if isinstance(mlp, MlpSpec):
                widths["the MLP's"] = mlp.width
            else:
                widths["the shared expert's"] = mlp.shared_width
                if not self.expert_parallel:
                    widths["an expert's"] = mlp.width
                elif mlp.num_routed % self.size:
                    yield f"does not divide the {mlp.num_routed} experts"
            for whose, width in widths.items():
                if width % self.size:
                    yield f"does not divide {whose} width of {width}"
                elif mxfp8 and width % BLOCK == 0 and width // self.size % BLOCK:
                    yield f"does not divide {whose} width of {width} into whole MXFP8 blocks of {BLOCK}"


def sizes_that_divide(spec: ModelSpec, expert_parallel: bool, mxfp8: bool) -> list[int]:
    sizes = range(1, spec.layers[0].attention.num_heads + 1)
    return [size for size in sizes if not any(Layout(size, expert_parallel)._obstacles(spec, mxfp8))]
