import pytest

from tests.support.vision_checkpoints import IDEFICS3, M3, save_vision_checkpoint


@pytest.fixture(scope="package")
def m3(tmp_path_factory):
    """The folder, and the transformers model."""
    folder = tmp_path_factory.mktemp("m3")
    return folder, save_vision_checkpoint(folder, M3)


@pytest.fixture(scope="package")
def idefics3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    return folder, save_vision_checkpoint(folder, IDEFICS3)
