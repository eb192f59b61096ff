"""The launches of the vision towers at their real sizes, on meta tensors, for the compile check."""

import torch

from farspan.kernels.interface.vision import Affine, Gelu, LayerNorm

PATCHES = 2304


def run_towers(ops):
    """Each form of each kernel once: M3's tower has heads of 80 and rotates them, and SmolVLM's has heads of 64."""
    vision = ops.vision

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    def affine(k, columns, gelu=None, dtype=None):
        layer = Affine(ops.pack_linear(empty(columns, k), dtype), empty(columns))
        return vision.affine(empty(PATCHES, k, dtype=ops.dtype), layer, gelu, dtype)

    hidden_states = vision.attention(empty(PATCHES, 3 * 1280, dtype=ops.dtype), 16, empty(PATCHES, 78))
    vision.layer_norm(affine(1176, 1280, dtype=torch.float32), LayerNorm(empty(1280), empty(1280), 1e-5), hidden_states)
    affine(1280, 5120, Gelu.ERF)
    vision.attention(empty(PATCHES, 3 * 768, dtype=ops.dtype), 12)
    affine(768, 768, Gelu.TANH)
