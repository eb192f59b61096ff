import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from farspan.model_worker.sampling import Sampler, SamplingParams
from tests.support.sampling import BACKENDS, device_of, make_batch, ops_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under Triton's interpreter

INF = math.inf
GREEDY = SamplingParams(temperature=0)
MIXED = [
    replace(GREEDY, num_logprobs=20),
    SamplingParams(seed=1, num_logprobs=0),
    SamplingParams(seed=2**64 - 1, temperature=0.6, top_p=0.9, num_logprobs=3),
    SamplingParams(seed=-5, temperature=1.7, top_k=50, min_p=0.02, logit_bias={7: 30.0}),
    SamplingParams(seed=4, top_p=0.8, repetition_penalty=1.3, frequency_penalty=0.5, num_logprobs=1),
    SamplingParams(seed=5, temperature=3.0, min_tokens=4, stop_token_ids=(1, 2), presence_penalty=-1.0),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def sample_once(backend, logits, requests, prompt=(0,), output=()):
    logits = torch.as_tensor(logits, dtype=torch.float32).to(device_of(backend))
    sampler = Sampler(logits.shape[1], ops_of(backend))
    states = [sampler.start(params, prompt, output) for params in requests]
    before = logits.clone()
    result = sampler.sample(logits, states, [len(prompt) + len(output)] * len(states))
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    return result


def generate(backend, row, requests, steps, prompt=(0,), output=()):
    """Each request's tokens, when the model gives the same logits at every step."""
    logits = torch.tensor([row] * len(requests), dtype=torch.float32, device=device_of(backend))
    sampler = Sampler(len(row), ops_of(backend))
    states = [sampler.start(params, prompt, output) for params in requests]
    positions = range(len(prompt) + len(output), len(prompt) + len(output) + steps)
    return torch.stack([sampler.sample(logits, states, [at] * len(states)).token_ids for at in positions], 1).tolist()


def row_of(result, index, params):
    """All that a request is told, as exact Python values."""
    row = [result.token_ids[index].item(), result.failed[index].item()]
    if params.num_logprobs is not None:
        top = (result.top_token_ids, result.top_logprobs)
        row += [result.logprobs[index].item(), *(part[index, : params.num_logprobs].tolist() for part in top)]
    return row


def test_params_import_no_torch():
    code = "import sys; from farspan.model_worker.sampling import SamplingParams; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_zero_and_vanishing_temperatures_take_the_first_best_token(backend):
    row = torch.zeros(5000).index_fill(0, torch.tensor([2050, 2051, 4999]), 30.0)
    requests = [SamplingParams(temperature=t, top_p=0.9, seed=3) for t in (0, 5e-324, 1e-40, 9e-6)]
    assert sample_once(backend, row.repeat(4, 1), requests).token_ids.tolist() == [2050] * 4


def test_extreme_settings_still_draw_a_sensible_token(backend):
    requests = [
        SamplingParams(temperature=1e-5, top_p=0.5),
        SamplingParams(temperature=1e308, top_k=1),
        SamplingParams(temperature=1e308, min_p=1.0),
        SamplingParams(top_k=10**30, top_p=5e-324),
        SamplingParams(repetition_penalty=5e-324),
        SamplingParams(temperature=0, repetition_penalty=1e308),
    ]
    result = sample_once(backend, [[-INF, 50, 50.01, -40, 7]] * 6, requests, prompt=(0, 2, 3))
    assert result.token_ids.tolist() == [2, 2, 2, 2, 2, 1]
    assert not result.failed.any()


def test_a_row_without_a_distribution_fails_alone(backend):
    logits, _ = make_batch(7, 4099, seed=0)
    healthy = sample_once(backend, logits[6:], MIXED[2:3])
    logits[0, 4098] = logits[1, 5] = math.nan
    logits[2, 77] = logits[3, 2048] = INF
    logits[4:6] = -INF
    result = sample_once(backend, logits, [MIXED[0], MIXED[4]] * 3 + MIXED[2:3])
    assert result.failed.tolist() == [True] * 6 + [False]
    assert result.token_ids[:6].tolist() == [0] * 6
    assert result.logprobs.isfinite().all() and result.top_logprobs.isfinite().all()
    assert row_of(result, 6, MIXED[2]) == row_of(healthy, 0, MIXED[2])


def test_a_row_gives_the_same_bits_alone_and_in_any_batch(backend):
    logits, _ = make_batch(len(MIXED), 8193, seed=0)
    together = sample_once(backend, logits.flip(0), MIXED[::-1])
    for index, params in enumerate(MIXED):
        alone = sample_once(backend, logits[index : index + 1], [params])
        assert row_of(alone, 0, params) == row_of(together, len(MIXED) - 1 - index, params)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_kernels_draw_what_the_reference_draws(backend):
    copies = 1 if backend == "triton" and not torch.cuda.is_available() else 12
    requests = [replace(params, seed=params.seed + 10 * copy) for copy in range(copies) for params in MIXED]
    logits, _ = make_batch(len(requests), 8193, seed=2)
    ours, reference = (sample_once(name, logits, requests, range(500), [3, 3, 9]) for name in (backend, "reference"))
    for name in ("token_ids", "failed", "logprobs", "top_token_ids", "top_logprobs"):
        torch.testing.assert_close(getattr(ours, name).cpu(), getattr(reference, name))


def test_logprobs_are_the_raw_distribution_in_order_and_finite(backend):
    logits, _ = make_batch(3, 20_001, seed=4)
    logits[1, 3:] = -INF
    logits[2] = 1.5
    params = SamplingParams(temperature=0.5, top_k=2, logit_bias={2: 100.0}, repetition_penalty=2.0, num_logprobs=5)
    result = sample_once(backend, logits, [params] * 3, prompt=range(100))
    expected = logits.double().log_softmax(1).clamp(min=-9999).float()
    order = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
    assert result.top_token_ids.tolist() == order.tolist()
    torch.testing.assert_close(result.top_logprobs.cpu(), expected.gather(1, order))
    torch.testing.assert_close(result.logprobs.cpu(), expected.gather(1, result.token_ids.cpu()[:, None])[:, 0])


def test_top_logprobs_stop_at_the_vocabulary(backend):
    result = sample_once(backend, [[0, 2, 1]], [replace(GREEDY, num_logprobs=20)])
    assert result.top_token_ids.tolist() == [[1, 2, 0]]


def test_penalties_follow_the_tokens_drawn(backend):
    requests = [
        GREEDY,
        replace(GREEDY, repetition_penalty=2.0),  # token 0 is in the prompt, so it starts halved
        replace(GREEDY, presence_penalty=2.0),
        replace(GREEDY, frequency_penalty=0.7),
    ]
    assert generate(backend, [4, 3, 2.5, -1], requests, 5) == [
        [0, 0, 0, 0, 0],
        [1, 2, 0, 0, 0],
        [0, 1, 2, 0, 0],
        [0, 0, 1, 0, 2],
    ]
    assert generate(backend, [-1, -1.5, -3], requests[1:2], 2) == [[1, 0]]


def test_bias_and_min_tokens(backend):
    requests = [
        replace(GREEDY, logit_bias={0: -100.0, 2: 1.5}),
        replace(GREEDY, min_tokens=2, stop_token_ids=(0, 0)),
        replace(GREEDY, min_tokens=3, stop_token_ids=(0, 1), logit_bias={1: 100.0}),
        replace(GREEDY, stop_token_ids=(0,)),
    ]
    tokens = generate(backend, [3, 2, 1], requests, 4, prompt=(2, 2))
    assert tokens == [[2, 2, 2, 2], [1, 1, 0, 0], [2, 2, 2, 1], [0, 0, 0, 0]]
    every_token = replace(GREEDY, min_tokens=1, stop_token_ids=(0, 1, 2))
    assert sample_once(backend, [[3, 2, 1]], [every_token]).failed.all()


def test_a_resumed_request_goes_on_with_the_same_tokens(backend):
    params = SamplingParams(
        seed=9, top_p=0.95, repetition_penalty=1.5, frequency_penalty=1.0, min_tokens=6, stop_token_ids=(3,)
    )
    row = [2.0, 1.5, 1.0, 6.0, 0.5, 0.0, 1.2]
    [whole] = generate(backend, row, [params], 8)
    assert 3 not in whole[:6] and 3 in whole[6:]
    assert generate(backend, row, [params], 4, output=whole[:4]) == [whole[4:]]


def test_dropped_states_give_their_history_back_and_live_ones_keep_theirs():
    sampler = Sampler(3, ops_of("cpu"))
    params, logits = replace(GREEDY, presence_penalty=2.0), torch.tensor([[3.0, 2.0, 0.0]] * 2)
    kept = sampler.start(params, [], [0])
    for _ in range(50):
        assert sampler.sample(logits, [kept, sampler.start(params, [2])], [1, 1]).token_ids[1] == 0
    assert len(sampler._history.counts) == 4
    assert sampler._history.counts[1].sum() == 2 * 51


def test_no_rows():
    assert Sampler(3, ops_of("cpu")).sample(torch.empty(0, 3), [], []).token_ids.shape == (0,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", math.nan),
        ("temperature", -1.0),
        ("top_k", -1),
        ("top_p", 0.0),
        ("top_p", 1.5),
        ("min_p", math.nan),
        ("repetition_penalty", 0.0),
        ("presence_penalty", INF),
        ("frequency_penalty", -2.5),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {10: 1.0}),
        ("stop_token_ids", (-1,)),
        ("min_tokens", -1),
        ("num_logprobs", 21),
    ],
)
def test_bad_settings_are_refused_by_field(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        Sampler(10, ops_of("cpu")).start(SamplingParams(**{name: value}), [0])


@pytest.mark.gpu
def test_sampling_never_waits_for_the_gpu_and_full_batches_change_nothing():
    requests = [replace(MIXED[row % len(MIXED)], seed=row) for row in range(128)]
    logits = make_batch(128, 200_064, seed=0)[0].cuda()
    sampler = Sampler(200_064, ops_of("triton"))
    sampler.warm_up(128)
    torch.cuda.set_sync_debug_mode("error")
    try:
        together = sampler.sample(logits, [sampler.start(params, [0]) for params in requests], [1] * 128)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for row, params in enumerate(requests):
        alone = sampler.sample(logits[row : row + 1], [sampler.start(params, [0])], [1])
        assert row_of(alone, 0, params) == row_of(together, row, params)
