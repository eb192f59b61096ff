"""Drafts on a GPU: their graphs, and the memory that is set aside for them."""

import pytest
import torch

from benchmarks.gpu.sizes import sized
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.engines import answers, random_tokens, seeded, small_engine

pytestmark = pytest.mark.gpu

FEW_TOKENS = {"max_tokens": 20, "logit_bias": {3: 100.0, 4: 100.0}, "temperature": 3.0}  # a random draft is often right


@pytest.mark.parametrize("layout", LAYOUTS)
def test_draft_and_verify_steps_replay_graphs_that_change_no_bit(tmp_path, layout):
    folder, settings = write_config(tmp_path / "model", CONFIGS["m3_short"]), {"device": "cuda", "dtype": "bfloat16"}
    save_draft(tmp_path / "draft", **LAYOUTS[layout])
    draft = eagle3(tmp_path / "draft", num_speculative_tokens=3)
    requests = [seeded(length, random_tokens(length), **FEW_TOKENS) for length in (120, 250, 505)]
    eager, graphs = (small_engine(folder, speculative_config=draft, enforce_eager=it, **settings) for it in (1, 0))
    eager_passes, executor = [], graphs.runner.executor
    for model in (executor.model, executor.draft_model):
        model.forward = lambda *args, forward=model.forward: eager_passes.append(args) or forward(*args)

    expected = answers(small_engine(folder, **settings).generate(requests))
    assert answers(eager.generate(requests)) == answers(graphs.generate(requests)) == expected
    assert graphs.speculation_counts == eager.speculation_counts and eager.speculation_counts.num_accepted_tokens
    assert min(len(batch.token_ids) for batch, *_ in eager_passes) > 100  # only prefills


@pytest.mark.whole_gpu
def test_a_step_full_of_draft_tokens_fits_beside_the_cache(tmp_path, monkeypatch):
    vocab_size, total = sized(200_064, 20_000), torch.cuda.mem_get_info()[1]
    folder = write_config(tmp_path, CONFIGS["qwen3"] | {"vocab_size": vocab_size})
    monkeypatch.setattr("farspan.kernels.platforms.CudaPlatform.spare_bytes", sized(512 << 20, 4 << 20))
    lookup = '{"method": "ngram", "adaptive": false}'
    settings = {"load_format": "dummy", "gpu_memory_utilization": 0.4, "max_num_seqs": sized(256, 32)}
    engine = start_engine(WorkerConfig(str(folder), "cuda", speculative_config=lookup, **settings), warm_up=False)
    torch.cuda.reset_peak_memory_stats()
    options = {"max_tokens": 60, "logit_bias": {7: 100.0}, "top_p": 0.9}
    outputs = engine.generate([seeded(seed, [7] * 20, **options) for seed in range(settings["max_num_seqs"])])
    assert min(output.num_accepted_tokens for output in outputs.values()) >= 48
    assert torch.cuda.max_memory_reserved() <= 0.4 * total
