"""Vision towers: from the pixels of one item to the embeddings of its tokens."""

from farspan.model_worker.vision.architectures import tower_spec
from farspan.model_worker.vision.loader import load_tower
from farspan.model_worker.vision.spec import TowerSpec, tower_shapes, tower_table
from farspan.model_worker.vision.tower import Tower

__all__ = ["Tower", "TowerSpec", "load_tower", "tower_shapes", "tower_spec", "tower_table"]
