"""FP8 scales whose blocks restart at each KV head and run on from its keys into its values, as in MiMo-V2-Flash.

Such a checkpoint was quantized with each head's rows of `k_proj` and `v_proj` as one matrix, and then cut in two. The
first rows of a head's values have their scale in `k_proj`'s grid. That grid is taller than usual, which shows the case.
"""

import math
from collections.abc import Iterator, Mapping

from farspan.kernels.specs import AttentionSpec, cdiv
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.loading.quantization.stored import Header
from farspan.model_worker.loading.views import View
from farspan.model_worker.models.decoder import CausalLM


def regridded_scales(
    model: CausalLM, views: Mapping[str, View], quantization: QuantizationConfig | None
) -> Iterator[tuple[str, View]]:
    """Views of those layers' scales as ordinary grids, of shorter blocks."""
    if quantization is None or not model.architecture.has_head_blocks:
        return
    for number, layer in enumerate(model.spec.layers):
        names = [f"{model.architecture.body}.layers.{number}.self_attn.{it}_proj.weight_scale_inv" for it in "kv"]
        scheme = quantization.scheme_of(names[0].rpartition(".")[0])
        if scheme and scheme.block[0] and isinstance(layer.attention, AttentionSpec) and set(names) <= views.keys():
            keys, values = (views[name] for name in names)
            yield from zip(names, _regridded(keys, values, layer.attention, scheme.block), strict=False)


def _regridded(keys: View, values: View, spec: AttentionSpec, block: tuple[int, int]) -> Iterator[View]:
    heads, height, width = spec.num_kv_heads, *block
    key_blocks, value_blocks = cdiv(spec.head_dim, height), cdiv(spec.value_dim, height)
    dtype, columns = keys.header.dtype, keys.header.shape[1:]
    expected = [Header(dtype, (heads * count, *columns)) for count in (key_blocks, value_blocks)]
    if heads * key_blocks == cdiv(heads * spec.head_dim, height) or [keys.header, values.header] != expected:
        return

    def scale_row(head: int, row: int) -> int:
        """In the keys' grid with the values' below it."""
        if (own := row // height) < key_blocks:
            return head * key_blocks + own
        return heads * key_blocks + head * value_blocks + own - key_blocks

    step = math.gcd(height, spec.head_dim, spec.value_dim)
    for start, length in ((0, spec.head_dim), (spec.head_dim, spec.value_dim)):
        rows = [scale_row(head, row) for head in range(heads) for row in range(start, start + length, step)]
        yield View(keys.stored, Header(dtype, (len(rows), *columns), (step, width)), rows=rows, below=values.stored)
