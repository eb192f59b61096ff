import threading

import pytest
import torch

from farspan.kernels.platforms import Platform
from farspan.model_worker.loading import read_ahead
from farspan.model_worker.loading.read_ahead import ReadAhead, to_device
from farspan.model_worker.loading.shard_reader import ShardReader
from tests.support import vision_checkpoints
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import small_engine

MIB = 1 << 20


def test_reads_run_together_within_a_window_and_any_may_be_taken_early():
    started, together = [], threading.Barrier(4, timeout=60)

    def prepare(name):
        started.append(name)
        return lambda: (together.wait() if name in "abcd" else None, name)[1]

    reads = ReadAhead(dict.fromkeys("abcdefgh", 100 * MIB), prepare)
    assert (reads.take("a"), started) == ("a", list("abcd"))
    assert (reads.take("h"), started) == ("h", list("abcdh"))
    assert [reads.take(name) for name in "bcdefg"] == list("bcdefg") and len(started) == 8
    reads.close()


def test_a_failed_read_is_raised_to_whoever_takes_it():
    reads = ReadAhead({"1": 1, "x": 1}, lambda name: lambda: int(name))
    assert reads.take("1") == 1
    with pytest.raises(ValueError, match="'x'"):
        reads.take("x")


@pytest.mark.parametrize("size", [1, 49, 50, 51, 1000])
def test_a_tensor_crosses_the_staging_buffer_whole(monkeypatch, size):
    class OwnMemory(Platform):
        has_own_memory = True

        def staging_buffer(self, shape):
            return torch.empty(shape, dtype=torch.uint8)

    monkeypatch.setattr(read_ahead, "_STAGING_BYTES", 100)
    monkeypatch.setattr(read_ahead, "_own", threading.local())
    tensor, seen = torch.randn(1, size).bfloat16(), bytearray()
    uploaded = to_device(tensor, OwnMemory(tensor.device), seen.extend)
    assert torch.equal(uploaded, tensor) and uploaded.data_ptr() != tensor.data_ptr()
    assert seen == tensor.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("config", [*CONFIGS.values(), vision_checkpoints.IDEFICS3], ids=[*CONFIGS, "idefics3"])
def test_every_model_reads_its_tensors_in_the_order_of_its_table(tmp_path, monkeypatch, config):
    names, read = [], ShardReader.read
    monkeypatch.setattr(ShardReader, "read", lambda self, name: names.append(name) or read(self, name))
    model = small_engine(write_config(tmp_path, config), language_model_only=True).runner.executor.model
    assert names == list(model.tensors())
