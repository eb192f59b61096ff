"""The towers of MiniMax M3 and Idefics3, from a checkpoint's config files."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from farspan.checkpoint.files import read_json
from farspan.common.errors import StartupError
from farspan.kernels.interface.vision import MAX_HEAD_DIM, Gelu
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.multimodal.vision.spec import Projection, TowerSpec

_GELUS = {"gelu": Gelu.ERF, "gelu_pytorch_tanh": Gelu.TANH, "gelu_new": Gelu.TANH}


def tower_spec(folder: Path, config: dict[str, Any], model: ModelSpec) -> TowerSpec | None:
    """The tower that config.json describes, or None for a text model. Raises `StartupError`."""
    top = ConfigFile(config)
    if model.architecture not in _TOWERS or "vision_config" not in top:
        return None
    vision = top.section("vision_config")
    vision.require("num_channels", 3)
    vision.require("hidden_act", *_GELUS)
    spec = _TOWERS[model.architecture](top, vision, model.hidden_size)
    if spec.hidden_size % spec.num_heads or spec.hidden_size // spec.num_heads > MAX_HEAD_DIM:
        reason = f"it must cut the {spec.hidden_size} channels into heads of at most {MAX_HEAD_DIM}"
        vision.refuse("num_attention_heads", reason)
    return _with_statistics(spec, folder)


def _minimax_m3(top: ConfigFile, vision: ConfigFile, text_size: int) -> TowerSpec:
    """The published config nests the merge sizes, and the one that transformers saves nests theta."""
    top.require("projector_hidden_act", "gelu")
    merging, rope = vision.section("img_token_compression_config"), vision.section("rope_parameters")
    rope.require("rope_type", "axial", "default")
    merge_size = merging.integer("spatial_merge_size", vision.integer("spatial_merge_size", 2))
    patch_frames = merging.integer("temporal_patch_size", vision.integer("temporal_patch_size", 2))
    hidden_size, width = vision.integer("hidden_size", 1280), top.integer("projector_hidden_size", 6144)
    patch_size, segment = vision.integer("patch_size", 14), vision.integer("vision_segment_max_frames", 4)
    return TowerSpec(
        prefix="vision_tower.vision_model.",
        hidden_size=hidden_size,
        mlp_width=vision.integer("intermediate_size", 5120),
        num_layers=vision.integer("num_hidden_layers", 32),
        num_heads=vision.integer("num_attention_heads", 16),
        gelu=_GELUS[vision.get("hidden_act", "gelu")],
        norm_eps=vision.number("layer_norm_eps", 1e-5),
        patch_size=patch_size,
        merge_size=merge_size,
        max_patches=segment * 144**2,  # frames of 2,016 pixels a side, the vendor's largest
        projector=(
            Projection("multi_modal_projector.linear_1", hidden_size, width, Gelu.ERF),
            Projection("multi_modal_projector.linear_2", width, text_size),
            Projection("patch_merge_mlp.linear_1", text_size * merge_size**2, width, Gelu.ERF, merged=True),
            Projection("patch_merge_mlp.linear_2", width, text_size),
        ),
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        patch_frames=patch_frames,
        max_frames=segment * patch_frames,
        rope_theta=rope.number("rope_theta", vision.number("rope_theta", 10_000.0)),
        first_norm="pre_layrnorm",
    )


def _idefics3(top: ConfigFile, vision: ConfigFile, text_size: int) -> TowerSpec:
    hidden_size, merge_size = vision.integer("hidden_size", 1152), top.integer("scale_factor", 2)
    patch_size, tile_size = vision.integer("patch_size", 32), vision.integer("image_size", 224)
    side = tile_size // patch_size
    if side == 0 or side % merge_size:
        vision.refuse("image_size", f"its {side} patches a side cannot be merged {merge_size} at a time")
    name = "model.connector.modality_projection.proj"
    return TowerSpec(
        prefix="model.vision_model.",
        hidden_size=hidden_size,
        mlp_width=vision.integer("intermediate_size", 3072),
        num_layers=vision.integer("num_hidden_layers", 12),
        num_heads=vision.integer("num_attention_heads", 16),
        gelu=_GELUS[vision.get("hidden_act", "gelu_pytorch_tanh")],
        norm_eps=vision.number("layer_norm_eps", 1e-6),
        patch_size=patch_size,
        merge_size=merge_size,
        max_patches=side**2,
        projector=(Projection(name, hidden_size * merge_size**2, text_size, merged=True, has_bias=False),),
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        tile_size=tile_size,
        patch_bias=True,
        last_norm="post_layernorm",
    )


_TOWERS: dict[str, Callable[[ConfigFile, ConfigFile, int], TowerSpec]] = {
    "minimax_m3": _minimax_m3,
    "idefics3": _idefics3,
}


def _with_statistics(spec: TowerSpec, folder: Path) -> TowerSpec:
    """Take the pixels' mean and deviation from the image processor's settings, where the checkpoint has them."""
    path = folder / "processor_config.json"
    settings = read_json(path).get("image_processor") if path.exists() else None
    if not isinstance(settings, dict):
        path = folder / "preprocessor_config.json"
        settings = read_json(path) if path.exists() else {}
    if settings.get("do_normalize") is False:
        return replace(spec, mean=(0.0,) * 3, std=(1.0,) * 3)

    def colours(key: str, default: tuple[float, ...], above: float) -> tuple[float, ...]:
        given = default if settings.get(key) is None else settings[key]
        values = given if isinstance(given, list | tuple) else [given] * 3
        if len(values) != 3 or not all(type(value) in (int, float) and above < value < math.inf for value in values):
            raise StartupError(f"{path.name} must set {key} to three {'positive ' * (above == 0)}numbers")
        return tuple(map(float, values))

    return replace(spec, mean=colours("image_mean", spec.mean, -math.inf), std=colours("image_std", spec.std, 0))
