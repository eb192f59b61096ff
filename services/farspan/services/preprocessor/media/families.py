"""The model families that read media."""

from collections.abc import Callable
from pathlib import Path

from farspan.checkpoint.files import read_json
from farspan.services.preprocessor.media.idefics3 import Idefics3Processor
from farspan.services.preprocessor.media.minimax_m3 import MiniMaxM3Processor
from farspan.services.preprocessor.media.processor import MediaProcessor, SizeRule

_BY_MODEL_TYPE: dict[str, Callable[[Path, SizeRule], MediaProcessor]] = {
    "idefics3": lambda folder, size_rule: Idefics3Processor(folder),
    "minimax_m3_vl": MiniMaxM3Processor,
}


def load_processor(folder: Path, size_rule: SizeRule = "vendor") -> MediaProcessor | None:
    """The checkpoint's media processor, or None for a text model."""
    family = _BY_MODEL_TYPE.get(str(read_json(folder / "config.json").get("model_type")))
    return family(folder, size_rule) if family else None
