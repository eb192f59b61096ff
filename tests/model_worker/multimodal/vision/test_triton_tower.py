"""Whole towers on the Triton back end, against the reference. With no GPU they are interpreted."""

import pytest
import torch

from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.multimodal.vision import load_tower, tower_spec, tower_table
from tests.support.engines import relative_errors
from tests.support.vision_checkpoints import IDEFICS3, M3
from tests.support.vision_prompts import Picture, tile

pytestmark = pytest.mark.triton

CASES = {"m3": (M3, Picture(56, 84, frames=5)), "idefics3": (IDEFICS3, tile(0))}


def random_tower(folder, config, ops):
    model = model_spec(config)
    spec = tower_spec(folder, config, model)
    return load_tower(spec, ops, RandomWeights(tower_table(spec), ops.device).read)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-4), (16, 0.03)])
@pytest.mark.parametrize("name", CASES)
def test_a_tower_gives_what_the_reference_does(tmp_path, triton_device, name, bits, tolerance):
    from farspan.kernels.triton.backend import TritonOps

    (config, picture), narrow = CASES[name], torch.bfloat16 if triton_device.type == "cuda" else torch.float16
    dtype = torch.float32 if bits == 32 else narrow
    backends = TritonOps(triton_device, dtype), ReferenceOps(triton_device, dtype)
    got, want = (random_tower(tmp_path, config, ops).forward(picture.pixels) for ops in backends)
    assert got.dtype == torch.float32
    assert relative_errors(got, want).max() < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_tower_repeats_itself_and_never_waits_for_the_device(tmp_path, triton_device, name):
    from farspan.kernels.triton.backend import TritonOps

    config, picture = CASES[name]
    tower = random_tower(tmp_path, config, TritonOps(triton_device, torch.bfloat16))
    first = tower.forward(picture.pixels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = tower.forward(picture.pixels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
