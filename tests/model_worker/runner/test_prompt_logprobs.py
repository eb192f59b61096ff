"""A prompt's logprobs have the bits that its tokens got when they were generated, however the work is cut."""

from dataclasses import replace

import pytest
import torch

from farspan.model_worker.runner.executor import DeviceExecutor
from tests.support.checkpoints import CONFIGS, save_random_checkpoint
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import answers, pad_as_cuda_graphs_do, random_tokens, seeded, small_engine

START = random_tokens(100)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m3")
    return folder, save_random_checkpoint(folder, CONFIGS["m3_short"])


@pytest.fixture(scope="module")
def generated(model):
    """Enough tokens for sparse attention to select, and for several slices of the head."""
    return small_engine(model[0]).generate([seeded(0, START, max_tokens=450, temperature=1.5, top_p=0.9)])[0]


def scoring(generated, number=1):
    return seeded(number, START + generated.token_ids, max_tokens=2, num_prompt_logprobs=5)


def check(output, generated):
    assert len(output.prompt_logprobs) == len(START) + len(generated.token_ids) - 1
    assert [replace(it, rank=0) for it in output.prompt_logprobs[len(START) - 1 :]] == generated.logprobs


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [2048, 129, 128, 37, 7])
def test_chunks_batch_mates_and_the_prefix_cache_change_nothing(model, generated, budget, overlap):
    engine = small_engine(model[0], max_num_batched_tokens=budget, overlap=overlap)
    mates = [seeded(2, random_tokens(130, 2), max_tokens=40), seeded(3, [5], num_prompt_logprobs=0)]
    expected = answers(small_engine(model[0]).generate(mates))
    for _ in range(2):  # the second time, every block is cached
        outputs = engine.generate([mates[0], scoring(generated), mates[1]])
        check(outputs.pop(1), generated)
        assert answers(outputs) == expected and not outputs[3].prompt_logprobs


def test_graphs_speculation_and_preemption_change_nothing(model, generated, tmp_path):
    save_draft(tmp_path)
    padded = small_engine(model[0], max_num_batched_tokens=30)
    pad_as_cuda_graphs_do(padded, 32)
    for engine in (padded, small_engine(model[0], speculative_config=eagle3(tmp_path), max_num_batched_tokens=99)):
        check(engine.generate([seeded(2, [5], max_tokens=30), scoring(generated)])[1], generated)
    engine = small_engine(model[0], num_pages=6, max_num_batched_tokens=20)
    outputs = engine.generate([seeded(2, random_tokens(120, 2), max_tokens=50), scoring(generated)])
    assert outputs[1].num_preemptions
    check(outputs[1], generated)


@pytest.mark.parametrize("num_scored", [1, 255, 256, 549])
def test_a_resumed_request_gives_the_rest_and_reuses_the_blocks_before_it(model, generated, num_scored):
    engine = small_engine(model[0])
    whole = engine.generate([scoring(generated)])[1]
    rest = engine.generate([replace(scoring(generated), num_scored_tokens=num_scored)])[1]
    assert rest.prompt_logprobs == whole.prompt_logprobs[num_scored:] and rest.token_ids == whole.token_ids
    assert rest.num_cached_tokens == num_scored // 128 * 128


def test_they_match_transformers_and_the_head_runs_in_slices(model, generated, monkeypatch):
    sizes, logits = [], DeviceExecutor.logits
    monkeypatch.setattr(DeviceExecutor, "logits", lambda self, a, b: sizes.append(b - a) or logits(self, a, b))
    request = scoring(generated)
    scores = small_engine(model[0]).generate([request])[1].prompt_logprobs
    token_ids = torch.tensor(request.prompt_ids)
    with torch.no_grad():
        expected = model[1](token_ids[None]).logits[0, :-1].log_softmax(1)
    own = expected.gather(1, token_ids[1:, None])
    torch.testing.assert_close(torch.tensor([it.logprob for it in scores]), own[:, 0], rtol=0, atol=1e-3)
    assert (torch.tensor([it.rank for it in scores]) - (expected > own).sum(1) - 1).abs().float().mean() < 0.02
    assert sizes == [128] * 4 + [37]
