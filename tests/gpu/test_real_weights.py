"""A trained model's logprobs on the GPU, in BF16, against the CPU's. `make gpu-check` may name the model."""

import os
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import small_model
from benchmarks.gpu.check import MODEL_VARIABLE
from benchmarks.gpu.sizes import sized
from farspan.model_worker.startup.graph_check import run_tokens
from tests.support.engines import small_engine

pytestmark = pytest.mark.gpu

LONGEST, CHUNK, DECODES = sized((2600, 700, 24), (140, 100, 2))  # 2,600 tokens are enough for M3 to select blocks


@pytest.fixture
def folder(tmp_path):
    if MODEL_VARIABLE in os.environ:
        return Path(os.environ[MODEL_VARIABLE])
    loss = small_model.train(tmp_path, torch.device("cuda", 0), *sized((800, 16), (2, 1)))
    assert loss < sized(2.0, 7.0)  # an untrained model has more than 5.5
    return tmp_path


def encode(folder, text):
    if not (folder / "tokenizer.json").exists():
        return list(text.encode())
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def logprobs(folder, device, token_ids):
    """At every position: from prefill in chunks, and the last ones from decode steps, which replay graphs."""
    settings = {"dtype": "bfloat16", "max_num_seqs": 2, "language_model_only": True}
    executor = small_engine(folder, device=device, num_pages=24, **settings).runner.executor
    length = min(len(token_ids), executor.max_model_len)
    starts = [*range(0, length - DECODES, CHUNK), *range(length - DECODES, length)]
    spans = zip(starts, [*starts[1:], length], strict=True)
    return torch.cat([run_tokens(executor, token_ids[:end], at, end - at).log_softmax(1) for at, end in spans])


def test_the_gpus_logprobs_are_the_cpus(folder):
    token_ids = encode(folder, small_model.repository_text()[:20_000])[:LONGEST]
    ours, expected = logprobs(folder, "cuda", token_ids), logprobs(folder, "cpu", token_ids)
    divergences = (expected.exp() * (expected - ours)).sum(dim=1)
    agreement = (ours.argmax(dim=1) == expected.argmax(dim=1)).float().mean()
    report = f"KL divergence {divergences.mean():.1e}, worst {divergences.max():.1e}; top-1 agreement {agreement:.1%}"
    print(report)
    # Rounding flips a close choice of expert or block at a few positions, so the worst may be far from the mean.
    assert divergences.mean() < 0.01 and divergences[-DECODES:].median() < 0.01 and divergences.max() < 2, report
    assert agreement > 0.9, report
