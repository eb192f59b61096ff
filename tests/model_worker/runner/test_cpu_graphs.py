from concurrent.futures import ThreadPoolExecutor

import pytest

from farspan.kernels.cpu.runtime.replay import Tape
from tests.support import invariance
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import answers, small_engine


@pytest.mark.parametrize(("name", "quantization"), [("m3_short", None), ("granitemoe", "mxfp8")])
def test_replays_give_the_bits_of_eager_steps_at_other_depths_and_in_another_thread(
    tmp_path, monkeypatch, name, quantization
):
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: replays.append(replay(tape)))
    settings = {"dtype": "bfloat16", "quantization": quantization, "enable_prefix_caching": False}
    folder, requests = write_config(tmp_path, CONFIGS[name]), invariance.workload([3, 125, 2300, 1, 380])
    expected = answers(small_engine(folder, enforce_eager=True, **settings).generate(requests))
    assert not replays

    engine = small_engine(folder, **settings)
    assert invariance.solo_answers(engine, requests) == expected  # recorded at depth 3, with the smallest workspace
    assert len(replays) > 20
    with ThreadPoolExecutor(1) as other:
        assert other.submit(invariance.solo_answers, engine, requests).result() == expected
    assert answers(engine.generate(requests)) == answers(engine.generate(requests[::-1])) == expected
