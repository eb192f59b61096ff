"""Vision towers: from the pixels of one item to the embeddings of its tokens."""

from farspan.model_worker.multimodal.vision.architectures import tower_spec
from farspan.model_worker.multimodal.vision.loader import load_tower
from farspan.model_worker.multimodal.vision.spec import TowerSpec, tower_shapes, tower_table
from farspan.model_worker.multimodal.vision.tower import Tower

__all__ = ["Tower", "TowerSpec", "load_tower", "tower_shapes", "tower_spec", "tower_table"]
