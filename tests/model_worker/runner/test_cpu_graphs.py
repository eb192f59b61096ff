from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.cpu.runtime.graph import CpuGraph
from tests.support import invariance
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import answers, small_engine


@pytest.mark.parametrize(("name", "quantization"), [("m3_short", None), ("granitemoe", "mxfp8")])
def test_replays_give_the_bits_of_eager_steps_at_other_depths_and_in_another_thread(
    tmp_path, monkeypatch, name, quantization
):
    replays, replay = [], CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: replays.append(replay(graph)))
    settings = {"dtype": "bfloat16", "quantization": quantization, "enable_prefix_caching": False}
    folder, requests = write_config(tmp_path, CONFIGS[name]), invariance.workload([3, 125, 2300, 1, 380])
    expected = answers(small_engine(folder, enforce_eager=True, **settings).generate(requests))
    assert not replays

    engine = small_engine(folder, **settings)
    assert invariance.solo_answers(engine, requests) == expected  # captured at depth 3, with the smallest workspace
    assert len(replays) > 20
    with ThreadPoolExecutor(1) as other:
        assert other.submit(invariance.solo_answers, engine, requests).result() == expected
    assert answers(engine.generate(requests)) == answers(engine.generate(requests[::-1])) == expected


def test_a_torch_op_is_refused_since_a_replay_would_skip_it():
    ops, residual, weight = CpuOps(torch.float32), torch.ones(1, 32), torch.ones(32)
    graph = CpuGraph(lambda: ops.rms_norm(residual, weight, 0.0)[:, :2])
    assert graph().tolist() == [[1, 1]]
    residual.neg_()
    assert graph().tolist() == [[-1, -1]]
    with pytest.raises(RuntimeError, match=r"cannot replay the torch op aten\.add"):
        CpuGraph(lambda: ops.rms_norm(residual, weight, 0.0) + weight)()
