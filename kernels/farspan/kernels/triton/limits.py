"""The geometries that the GPU kernels can run."""

from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.specs import AttentionSpec, UnsupportedError

_MAX_HEAD_DIM, _MAX_SPARSE_HEAD_DIM = 512, 128
_MAX_TOP_K = 64
_STATE_DIMS = range(1, 257)
_CONV_WIDTHS = range(2, 9)


def check_attention(spec: AttentionSpec) -> None:
    widths = {"head_dim": (spec.head_dim, _MAX_SPARSE_HEAD_DIM if spec.indexer else _MAX_HEAD_DIM)}
    widths["value head_dim"] = spec.value_dim, spec.head_dim
    if spec.indexer:
        widths["index head_dim"] = spec.indexer.head_dim, _MAX_SPARSE_HEAD_DIM
        if spec.indexer.top_k > _MAX_TOP_K:
            raise UnsupportedError(f"the GPU kernels select up to {_MAX_TOP_K} blocks, not {spec.indexer.top_k}")
    for name, (size, most) in widths.items():
        if size not in range(16, most + 1, 16):
            raise UnsupportedError(f"the GPU kernels need a {name} that is a multiple of 16 up to {most}, not {size}")
    most = 64 if spec.head_dim <= 256 else 32  # a decode tile holds one token's whole group
    if spec.group_size > most:
        raise UnsupportedError(
            f"the GPU kernels take up to {most} query heads of {spec.head_dim} for each KV head, not {spec.group_size}"
        )


def check_delta_rule(spec: DeltaRuleSpec) -> None:
    for name, allowed in ("key_dim", _STATE_DIMS), ("value_dim", _STATE_DIMS), ("conv_width", _CONV_WIDTHS):
        if (size := getattr(spec, name)) not in allowed:
            raise UnsupportedError(f"the GPU kernels need a {name} from {allowed[0]} to {allowed[-1]}, not {size}")
    if spec.num_value_heads % spec.num_key_heads:
        raise UnsupportedError(
            f"the GPU kernels cannot share {spec.num_key_heads} key heads among {spec.num_value_heads} value heads"
        )
