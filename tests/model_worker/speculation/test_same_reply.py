"""Whatever is drafted, the reply is the same bits."""

import json
import random
from dataclasses import replace

import pytest

from farspan.model_worker.engine.request import FinishReason
from tests.support import invariance
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.engines import answers, pad_as_cuda_graphs_do, random_tokens, seeded, small_engine

NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 6, "adaptive": False})
FEW_TOKENS = {3: 100.0, 4: 100.0, 5: 100.0}  # so that a random model repeats itself, and a random draft is often right


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"])


class Scripted:
    """Knows each reply, and gets a token wrong with the given chance."""

    def __init__(self, requests, expected, error_rate):
        self.whole = {tuple(it.prompt_ids): [*it.prompt_ids, *expected[it.id][0]] for it in requests}
        self.error_rate, self.rng = error_rate, random.Random(0)

    def propose(self, drafts):
        for draft in drafts:
            sequence = draft.chunk.sequence
            rest = iter(self.whole[tuple(sequence.token_ids[: sequence.num_prompt_tokens])][draft.chunk.end :])
            while draft.wants_more:
                draft.add(next(rest, 9) ^ (self.rng.random() < self.error_rate), 0)

    def observe(self, computed, taps):
        for entry in computed:
            whole = self.whole[tuple(entry.chunk.sequence.token_ids[: entry.chunk.sequence.num_prompt_tokens])]
            known = whole[entry.chunk.start + 1 :]
            assert entry.next_token_ids[: len(known)] == known[: len(entry.next_token_ids)]


def scripted_engine(folder, requests, expected, error_rate, **settings):
    engine = small_engine(folder, speculative_config=NGRAM, **settings)
    engine.runner.drafter = Scripted(requests, expected, error_rate)
    return engine


class Alternating:
    """A grammar, and its matcher: the tokens are odd and even by turns."""

    is_slow = False

    def __init__(self):
        self.count = 0

    def start(self, stop_token_ids):
        return Alternating()

    def accept(self, token_id):
        self.count += 1
        return True

    def fill(self, bits):
        bits.view("u4")[:] = 0x55555555 << self.count % 2


def mixed_requests(lengths=(1, 110, 120, 126, 127, 128, 250, 375, 500, 630)):
    """Each reply crosses a page's edge or ends early. The longer ones select among blocks."""
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
        {"stop_token_ids": tuple(range(0, 515, 9)), "min_tokens": 9},
        {"grammar": Alternating(), "presence_penalty": 0.5},
        {"top_k": 20, "temperature": 1.5},
    ]
    return [seeded(n, random_tokens(length, n), max_tokens=26, **kinds[n % 5]) for n, length in enumerate(lengths)]


@pytest.fixture(scope="module")
def case(folder):
    requests = mixed_requests()
    expected = answers(small_engine(folder).generate(requests))
    assert {ending for _, _, ending in expected.values()} == {FinishReason.STOP, FinishReason.LENGTH}
    return requests, expected


@pytest.mark.parametrize(("error_rate", "low", "high"), [(0, 0.9, 1), (0.25, 0.2, 0.7), (1, 0, 0)])
def test_drafts_that_are_accepted_partly_accepted_and_rejected(folder, case, error_rate, low, high):
    requests, expected = case
    engine = scripted_engine(folder, requests, expected, error_rate, max_num_batched_tokens=150)
    outputs = engine.generate(requests)
    assert answers(outputs) == expected
    counts = engine.speculation_counts
    assert low <= counts.num_accepted_tokens / counts.num_draft_tokens <= high
    assert sum(output.num_draft_tokens for output in outputs.values()) == counts.num_draft_tokens
    assert engine.scheduler.cache.pool.num_free == engine.scheduler.cache.pool.num_pages


def test_preemption_and_padded_steps_change_nothing(folder):
    requests = mixed_requests([120, 245, 118, 115, 125])
    expected = answers(small_engine(folder).generate(requests))
    engine = scripted_engine(folder, requests, expected, 0.2, num_pages=6)
    pad_as_cuda_graphs_do(engine, 48)
    assert answers(engine.generate(requests)) == expected
    assert engine.scheduler.num_preemptions > 0 and engine.speculation_counts.num_accepted_tokens > 0


@pytest.mark.parametrize("error_rate", [0, 0.3, 1])
@pytest.mark.parametrize("max_tokens", [7, 8, 9, 20])
def test_only_what_was_accepted_reaches_the_prefix_cache(folder, error_rate, max_tokens):
    first = seeded(1, random_tokens(504), max_tokens=max_tokens)
    plain = small_engine(folder)
    reply = answers(plain.generate([first]))
    second = seeded(2, first.prompt_ids + reply[1][0] + random_tokens(30, 1))
    expected = plain.generate([second])
    engine = scripted_engine(folder, [first, second], reply | answers(expected), error_rate)
    engine.generate([first])
    outputs = engine.generate([second])
    assert outputs[2].num_cached_tokens == expected[2].num_cached_tokens == (512 if max_tokens > 8 else 384)
    assert answers(outputs) == answers(expected)


def test_a_resumed_request_goes_on_as_it_would_have(folder, case):
    requests, expected = case
    resumed = [replace(it, generated_ids=expected[it.id][0][:5]) for it in requests]
    outputs = scripted_engine(folder, requests, expected, 0.2).generate(resumed)
    assert answers(outputs) == {key: (ids[5:], logprobs[5:], end) for key, (ids, logprobs, end) in expected.items()}


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("method", ["ngram", *LAYOUTS])
def test_each_method_greedy_and_seeded(folder, tmp_path, method, adaptive):
    config = json.dumps({"method": "ngram", "adaptive": adaptive})
    if method != "ngram":
        save_draft(tmp_path, **LAYOUTS[method])
        config = eagle3(tmp_path, adaptive=adaptive)
    requests = [
        seeded(n, random_tokens(length, n), max_tokens=60, logit_bias=FEW_TOKENS, temperature=(0, 1.0, 4.0)[n % 3])
        for n, length in enumerate([100, 1, 120, 380, 500, 630])
    ]
    engine = small_engine(folder, dtype="bfloat16", speculative_config=config, max_num_batched_tokens=200)
    engine.runner.drafter.round_cost = 0.0  # or no draft would pay beside so small a model
    outputs = invariance.solo_answers(engine, requests) if adaptive else answers(engine.generate(requests))
    assert outputs == answers(small_engine(folder, dtype="bfloat16").generate(requests))
    assert 0 < engine.speculation_counts.num_accepted_tokens < engine.speculation_counts.num_draft_tokens


def test_a_draft_draws_with_the_random_numbers_of_its_target(folder, tmp_path):
    """So hot that the logits hardly count: only the shared random numbers can make the two agree."""
    save_draft(tmp_path)
    engine = small_engine(folder, speculative_config=eagle3(tmp_path))
    (output,) = engine.generate([seeded(5, random_tokens(100), max_tokens=80, temperature=200.0)]).values()
    assert output.num_accepted_tokens > 0.8 * output.num_draft_tokens > 40
