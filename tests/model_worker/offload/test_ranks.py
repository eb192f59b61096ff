"""Two real ranks, each with files of its own."""

import shutil

import pytest

from tests.support.checkpoints import CONFIGS, write_config
from tests.support.ranks import start_group
from tests.support.tiers import block_files, flip

pytestmark = pytest.mark.slow

BATCHES = [[1030, 7]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"])
    settings = {"load_format": "dummy", "enable_expert_parallel": True, "kv_cache_memory_bytes": 1 << 23}
    with start_group(2, tmp_path_factory.mktemp("ranks")) as group:
        yield lambda **tiers: group.run(folder, BATCHES, **settings, **tiers)


def test_the_ranks_restore_together_and_recover_from_either_ones_loss(run, tmp_path):
    expected = run()["batches"]

    def cached_tokens(share):
        result = run(kv_offload_dir=str(tmp_path), kv_resident_share=share)
        assert result["batches"] == expected
        return result["cached_tokens"][0]

    assert [cached_tokens(0.02), cached_tokens(1.0)] == [0, 1024]
    layouts = {path.parents[1] for path in block_files(tmp_path)}
    assert len(layouts) == 2
    for layout in layouts:
        files = sorted(layout.glob("*/*"))
        good = [path.read_bytes() for path in files]
        for path in files:
            flip(path, -100)  # which a paged worker finds only in the middle of a step
        assert cached_tokens(0.02) == 1024
        assert any(path.read_bytes() == data for path, data in zip(files, good, strict=True))
        shutil.rmtree(layout)
        assert [cached_tokens(1.0), cached_tokens(1.0)] == [0, 1024]


def test_the_ranks_page_from_host_memory(run):
    assert run(kv_offloading_size=0.05, kv_resident_share=0.02)["batches"] == run()["batches"]
