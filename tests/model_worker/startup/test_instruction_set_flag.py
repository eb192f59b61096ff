import pytest
import torch

from farspan.kernels.backend import load_backend
from farspan.kernels.specs import UnsupportedError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.startup.load_rank import rank_backend


def backend(name):
    return rank_backend(WorkerConfig("any", "cpu", cpu_instruction_set=name), RankInfo(0, 1, 0, 1))


def test_the_named_instruction_set_is_used():
    assert backend("portable").name.startswith("cpu (portable, ")


def test_an_unknown_one_is_refused_with_the_choices():
    with pytest.raises(UnsupportedError, match=r"'sse9'.*portable"):
        backend("sse9")


def test_a_gpu_has_none():
    with pytest.raises(UnsupportedError, match="is for the CPU"):
        load_backend(torch.device("cuda", 0), torch.bfloat16, isa="avx2")
