"""A decoder's ops with their sizes, as the loader packs them."""

from collections.abc import Iterator, Set

from farspan.kernels.shapes import AttentionShape, ExpertsShape, LinearShape, NormShape, RouterShape, Shape
from farspan.model_worker.loading.tensor_table import tensor_table
from farspan.model_worker.models.spec import MlpSpec, ModelSpec


def decoder_shapes(spec: ModelSpec, mxfp8: Set[str] = frozenset()) -> Iterator[Shape]:
    """`mxfp8` names the tensors that are kept in that format."""
    packs, hidden = {entry.pack for name, entry in tensor_table(spec).items() if name in mxfp8}, spec.hidden_size
    yield LinearShape(spec.vocab_size, hidden, "vocabulary" in packs, is_table=True)
    for number, layer in enumerate(spec.layers):
        attention, mlp, prefix = layer.attention, layer.mlp, spec.names.layer.format(number)
        yield from (NormShape(hidden), NormShape(hidden), AttentionShape(attention, spec.head_norms))
        yield LinearShape(sum(attention.projection_widths), hidden, prefix + "projection" in packs)
        yield LinearShape(hidden, attention.num_heads * attention.head_dim, prefix + "output" in packs)
        stacks = [(1, mlp.width)]
        if not isinstance(mlp, MlpSpec):
            yield RouterShape(mlp.num_routed, hidden, mlp.routing, spec.names.router_bias is not None)
            stacks = [(mlp.num_stored, mlp.width), *([(1, mlp.shared_width)] if mlp.held and mlp.shared_width else [])]
        for count, width in stacks:
            yield ExpertsShape(count, hidden, width, spec.activation, prefix + "mlp" in packs)
    yield NormShape(hidden)
    if not spec.tied_embeddings:
        yield LinearShape(spec.vocab_size, hidden)
